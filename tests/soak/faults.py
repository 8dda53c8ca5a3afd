"""The faults. Each strikes while all stands still, and says what it did, or None if it found no target."""

import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from soak.cluster import NODES
from soak.trainer import SAVE_EVERY
from support.proxy import spoil
from support.waiting import wait_for


@dataclass
class Outage:
    """A fault that lasts."""

    kind: str
    tier: str
    node: str | None
    lift: Callable
    rounds_left: int

    def hides(self, place):
        """A restore that cannot list one node's tier may miss what that tier has on the other."""
        return self.kind != "full" and place.tier == self.tier


class Faults:
    def __init__(self, cluster, census, random):
        self.outages = []
        self._cluster, self._census, self._random = cluster, census, random
        self.rounds_diverged = 0
        """How much longer a diverged job may train before somebody notices."""
        self.kinds = [
            *(self.kill_rank, self.kill_mover, self.kill_command, self.wipe_node),
            *(self.flip_byte, self.flip_byte, self.full_disk, self.tier_gone, self.tier_hung),
            *(self.diverge, self.restart_in_outage, self.preempt),
        ]

    def end_round(self):
        self.rounds_diverged -= 1
        for outage in self.outages:
            outage.rounds_left -= 1
            if not outage.rounds_left:
                outage.lift()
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
            archiving = [key for key in running if "archive" in key and self._cluster.gate.is_uploading]
            key = self._random.choice(archiving or running)
            self._cluster.commands[key].process.kill()
            return " ".join(map(str, key)) + " in an upload" * bool(archiving)
        return None

    def diverge(self):
        """The job trains on with NaN weights until it is restarted."""
        if not self._cluster.is_training or self._cluster.has_order("diverge"):
            return None
        self._cluster.order("diverge")
        self.rounds_diverged = self._random.randint(1, 4)
        return f"for at most {self.rounds_diverged} rounds"

    def preempt(self):
        if not self._cluster.is_training or self._cluster.has_order("preempted"):
            return None
        self._cluster.order("preempted")
        self._cluster.signal_job(signal.SIGTERM)
        return "with SIGTERM to the ranks and their workers"

    def restart_in_outage(self):
        """The shared tier goes, and the job comes back on its own nodes or on new ones."""
        if not self._cluster.job or not (
            what := self._random.choice([self.tier_gone, self.tier_hung])("lustre")
        ):
            return None
        self._cluster.end_job()
        replaced = self._random.sample(NODES, self._random.randint(0, len(NODES)))
        for node in replaced:
            self.wipe_node(node)
        return f"{what}, with {len(replaced)} new nodes"

    def wipe_node(self, node=None):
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
        """Spares the first checkpoint, so that the run cannot be left with nothing; and one with a deletion
        under way, since a flip after its last check is the same as a flip after the deletion."""
        tier = self._random.choice(["host", "nvme", "lustre", "archive"])
        copies = [c for c in self._census.take() if c.place.tier == tier and c.step > SAVE_EVERY]
        copies = [copy for copy in copies if copy.id not in self._census.being_deleted]
        if not copies:
            return None
        copy = self._random.choice(sorted(copies, key=lambda copy: copy.step)[-4:])
        name = self._random.choice(copy.files)
        return f"{copy.id}/{name} on {copy.place}" if self._census.flip(copy, name, self._random) else None

    def full_disk(self):
        """Either nothing can be created, or only empty files, as on a disk without free blocks."""
        on = self._random.choice(["write", "block"])
        refuse = spoil(lambda e: e.method == "PUT" and e.body, refusal=(507, "XMinioStorageFull"))
        return self._outage("full", lambda *at: self._inject("Full", on, *at), lambda: self._meddle(refuse))

    def tier_gone(self, tier=None):
        def on_disk(tier, node):
            return self._unmount() if tier == "lustre" else self._inject("Unreachable", "*", tier, node)

        return self._outage("gone", on_disk, self._reset_connections, tier)

    def tier_hung(self, tier=None):
        return self._outage("hung", lambda *at: self._inject("hang", "*", *at), self._close_gate, tier)

    def _outage(self, kind, on_disk, on_bucket, tier=None):
        tier, rounds = tier or self._random.choice(["nvme", "lustre", "archive"]), self._random.randint(1, 3)
        node = self._random.choice(NODES) if tier == "nvme" else None
        if any((outage.tier, outage.node) == (tier, node) for outage in self.outages):
            return None
        lift = on_bucket() if tier == "archive" else on_disk(tier, node)
        self.outages.append(Outage(kind, tier, node, lift, rounds))
        return f"{tier}{f' of {node}' if node else ''}, for {rounds} rounds"

    # Each of these returns what undoes it.

    def _inject(self, effect, on, tier, node):
        return self._cluster.site.fault(tier, effect, on, node=node or "*").clear

    def _unmount(self):
        mount = self._cluster.mount
        target = mount.readlink()
        mount.unlink()
        return lambda: mount.symlink_to(target)

    def _meddle(self, meddle):
        gate = self._cluster.gate
        before, gate.meddle = gate.meddle, meddle
        return lambda: setattr(gate, "meddle", before)

    def _reset_connections(self):
        gate = self._cluster.gate
        before, gate.resets = gate.resets, lambda exchange: True
        return lambda: setattr(gate, "resets", before)

    def _close_gate(self):
        self._cluster.gate.is_open.clear()
        return self._cluster.gate.is_open.set
