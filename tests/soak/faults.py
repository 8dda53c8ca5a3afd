"""The faults that the soak injects."""

import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from soak.cluster import NODES
from soak.trainer import SAVE_EVERY
from support.proxy import override_exchanges
from support.waiting import wait_for


@dataclass
class Outage:
    """A fault that lasts for several rounds."""

    kind: str
    tier: str
    node: str | None
    undo: Callable
    rounds_left: int

    def hides(self, location):
        """Whether a restore may miss copies there. An outage on one node can hide the tier on both."""
        return self.kind != "full" and location.tier == self.tier


class Faults:
    """Has one method for each kind of fault, to be called while all processes are suspended.

    Each method returns a description of what it did, or None if it found no target.
    """

    def __init__(self, cluster, scanner, random):
        self.outages = []
        self._cluster, self._scanner, self._random = cluster, scanner, random
        self.rounds_diverged = 0
        """How many more rounds a diverged job trains before the runner ends it."""
        self.kinds = [
            *(self.kill_rank, self.kill_mover, self.kill_command, self.wipe_node),
            *(self.flip_byte, self.flip_byte, self.full_disk, self.tier_gone, self.tier_hung),
            *(self.diverge, self.restart_in_outage, self.preempt),
        ]

    def end_round(self):
        """Ends the outages whose time is over."""
        self.rounds_diverged -= 1
        for outage in self.outages:
            outage.rounds_left -= 1
            if not outage.rounds_left:
                outage.undo()
        self.outages = [outage for outage in self.outages if outage.rounds_left]

    def kill_rank(self):
        job = self._cluster.job
        if job and set(self._cluster.statuses) == {None}:
            rank = self._random.randrange(len(job.processes))
            job.processes[rank].kill()
            job.processes[rank].join()
            return f"rank {rank}"
        return None

    def kill_mover(self):
        if movers := self._cluster.movers():
            mover, node = self._random.choice(list(movers.items()))
            mover.kill()
            return f"on {node}"
        return None

    def kill_command(self):
        running = [key for key, command in self._cluster.commands.items() if command.process.poll() is None]
        if running:
            archiving = [key for key in running if "archive" in key and self._cluster.proxy.is_uploading]
            key = self._random.choice(archiving or running)
            self._cluster.commands[key].process.kill()
            return " ".join(map(str, key)) + " in an upload" * bool(archiving)
        return None

    def diverge(self):
        """Makes the job train with NaN weights until it is restarted."""
        if not self._cluster.is_training or self._cluster.has_flag("diverge"):
            return None
        self._cluster.set_flag("diverge")
        self.rounds_diverged = self._random.randint(1, 4)
        return f"for at most {self.rounds_diverged} rounds"

    def preempt(self):
        if not self._cluster.is_training or self._cluster.has_flag("preempted"):
            return None
        self._cluster.set_flag("preempted")
        self._cluster.signal_job(signal.SIGTERM)
        return "with SIGTERM to the ranks and their workers"

    def restart_in_outage(self):
        """Takes the shared tier down and ends the job, which restarts on the same nodes or on new ones."""
        outage = self._cluster.job and self._random.choice([self.tier_gone, self.tier_hung])("lustre")
        if not outage:
            return None
        self._cluster.end_job()
        replaced = self._random.sample(NODES, self._random.randint(0, len(NODES)))
        for node in replaced:
            self.wipe_node(node)
        return f"{outage}, with {len(replaced)} new nodes"

    def wipe_node(self, node=None):
        """Kills a node's processes and empties its tiers."""
        node = node or self._random.choice(NODES)

        def is_dead():
            left = [process for process, where in self._cluster.processes().items() if where == node]
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
            return not left

        wait_for(is_dead, "the node to die")
        for tier in ("host", "nvme"):
            shutil.rmtree(self._cluster.site.root(tier) / node, ignore_errors=True)
        return node

    def flip_byte(self):
        """Damages one file of a recent copy.

        The first checkpoint is spared, so that the run is never left with nothing. So is one that is being
        deleted, because damage after the deletion's last check cannot be told from damage after the deletion.
        """
        tier = self._random.choice(["host", "nvme", "lustre", "archive"])
        copies = [c for c in self._scanner.scan() if c.location.tier == tier and c.step > SAVE_EVERY]
        copies = [copy for copy in copies if copy.id not in self._scanner.being_deleted]
        if not copies:
            return None
        copy = self._random.choice(sorted(copies, key=lambda copy: copy.step)[-4:])
        is_deleting = bool(self._scanner.being_deleted)  # Any deletion may rely on a base.
        name = self._random.choice([n for n in copy.files if not (is_deleting and n.startswith("base-"))])
        return f"{name} on {copy.location}" if self._scanner.flip(copy, name, self._random) else None

    def full_disk(self):
        """Makes a tier refuse new files, or accept only empty ones as a disk without free blocks does."""
        on = self._random.choice(["write", "block"])
        refuse = override_exchanges(
            lambda e: e.method == "PUT" and e.body, refusal=(507, "XMinioStorageFull")
        )
        return self._outage(
            "full", lambda *at: self._inject("Full", on, *at), lambda: self._intercept(refuse)
        )

    def tier_gone(self, tier=None):
        def on_disk(tier, node):
            return self._unmount() if tier == "lustre" else self._inject("Unreachable", "*", tier, node)

        return self._outage("gone", on_disk, self._reset_connections, tier)

    def tier_hung(self, tier=None):
        return self._outage("hung", lambda *at: self._inject("hang", "*", *at), self._hold_requests, tier)

    def _outage(self, kind, on_disk, on_bucket, tier=None):
        tier = tier or self._random.choice(["nvme", "lustre", "archive"])
        rounds = self._random.randint(1, 3)
        node = self._random.choice(NODES) if tier == "nvme" else None
        if any((outage.tier, outage.node) == (tier, node) for outage in self.outages):
            return None
        undo = on_bucket() if tier == "archive" else on_disk(tier, node)
        self.outages.append(Outage(kind, tier, node, undo, rounds))
        return f"{tier}{f' of {node}' if node else ''}, for {rounds} rounds"

    # Each of the following returns a function that undoes it.

    def _inject(self, effect, on, tier, node):
        return self._cluster.site.fault(tier, effect, on, node=node or "*").clear

    def _unmount(self):
        mount = self._cluster.mount
        target = mount.readlink()
        mount.unlink()
        return lambda: mount.symlink_to(target)

    def _intercept(self, handler):
        proxy = self._cluster.proxy
        before, proxy.on_request = proxy.on_request, handler

        def undo():
            proxy.on_request = before

        return undo

    def _reset_connections(self):
        proxy = self._cluster.proxy
        before, proxy.resets = proxy.resets, lambda exchange: True
        return lambda: setattr(proxy, "resets", before)

    def _hold_requests(self):
        self._cluster.proxy.forwarding.clear()
        return self._cluster.proxy.forwarding.set
