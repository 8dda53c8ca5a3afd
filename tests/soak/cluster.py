"""Two nodes, a shared file system and a bucket, with a scheduler for the job and the commands."""

import json
import os
import signal
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress

import psutil

from soak.trainer import SAVE_EVERY
from support.forking import Command
from support.proxy import Proxy
from support.ranks import Job, node_policy
from support.waiting import wait_for

NODES, RANKS = "ab", "aabb"
TIER_TIMEOUT = 4
MILESTONE = 40
LAST = 2


class Gate(Proxy):
    """All requests to the bucket pass it. While `is_open` is clear they wait, and then arrive late."""

    def __init__(self, target):
        super().__init__(target)
        self.is_open, self.requests, self.is_uploading = threading.Event(), 0, False
        self.is_open.set()
        self.meddle = self._admit

    def _admit(self, exchange):
        self.requests += 1
        self.is_uploading = exchange.puts("uploadId=")
        self.seen.clear()
        self.is_open.wait()


class Cluster:
    def __init__(self, site, s3, gate, steps):
        self.site, self.s3, self.gate, self.steps = site, s3, gate, steps
        self.folder = site.folder / "jobs"
        self.mount = site.folder / "mount"
        self.bucket = s3.tier()
        self.job, self.jobs, self.allowed = None, 0, 0
        self.commands, self.finished_commands = {}, []
        self._events = defaultdict(list)
        self.folder.mkdir()
        site.root("lustre").mkdir()
        self.mount.symlink_to(site.root("lustre"))
        self._write_policy()
        self._calls = [site.fault(tier, "note") for tier in ("nvme", "lustre")]
        self.allow(0)

    def _write_policy(self):
        disk, last = {"faulty": True, "timeout": f"{TIER_TIMEOUT}s"}, {"last": LAST}
        rules = {"milestones": {"step": MILESTONE}, "best": {"metric": "score", "mode": "min"}}
        archive = {"promote": "nightly", "compress": "zstd", "keep": last, "timeout": disk["timeout"]}
        save = {"every": f"{SAVE_EVERY} steps", "snapshot": "lazy", "on_signal": "SIGTERM"}
        save["timeout"] = f"{5 * TIER_TIMEOUT}s"
        node_policy(
            self.site,
            save,
            host={},
            nvme=disk | {"replicas": 2, "keep": last},
            lustre=disk | {"path": str(self.mount / "ckpt"), "keep": last | rules},
            archive=self.bucket | archive | {"endpoint_url": self.gate.endpoint},
        )

    # The job

    def allow(self, step):
        self.allowed = step
        (draft := self.folder / "draft").write_text(str(step))
        draft.rename(self.folder / "allowed")

    def start_job(self):
        self.jobs += 1
        (self.folder / f"{self.jobs}.log").touch()  # It may be killed before it gets that far.
        program = "from soak.trainer import train; train(policy, folder, job, steps)"
        self.job = Job(self.site, RANKS, program, folder=str(self.folder), job=self.jobs, steps=self.steps)

    def end_job(self):
        """As a scheduler does once one rank has ended. The movers are left to themselves."""
        if job := self.job:
            self.signal_job(signal.SIGKILL)
            self.job = None
            job.__exit__()

    def signal_job(self, number):
        """Signals the ranks with their DataLoader workers, and returns whether any of them was left."""
        was_left = False
        for process in self.job.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
                was_left = True
        return was_left

    def order(self, what):
        """Tells this job to "diverge", or that it is "preempted"."""
        (self.folder / f"{self.jobs}.{what}").touch()

    def has_order(self, what):
        return (self.folder / f"{self.jobs}.{what}").exists()

    @property
    def is_training(self):
        """Whether every rank has restored, and none has ended."""
        has_restored = all(
            "restored" in event for r in range(len(RANKS)) for event in self.events(rank=r)[:1] or [{}]
        )
        return bool(self.job) and set(self.statuses) == {None} and has_restored

    @property
    def statuses(self):
        return [process.exitcode for process in self.job.processes]

    def events(self, job=None, rank=0):
        path, known = self.folder / f"{job or self.jobs}-{rank}.events", self._events[job or self.jobs, rank]
        with suppress(FileNotFoundError):
            known += map(json.loads, path.read_text().split("\n")[len(known) : -1])
        return known

    @property
    def step(self):
        return max((event.get("step") or event.get("restored", 0) for event in self.events()), default=0)

    # What runs beside it

    def command(self, *arguments, node="login"):
        arguments = ["-c", str(self.site.policy_file), *map(str, arguments)]
        return Command(arguments, self.site.folder, os.environ | {"TIERCTL_NODE": node})

    def run_beside(self, *arguments, node="login"):
        """Unless the same still runs."""
        self.collect_commands()
        if (key := (node, *arguments)) not in self.commands:
            self.commands[key] = self.command(*arguments, node=node)

    def collect_commands(self):
        for key in [key for key, command in self.commands.items() if command.process.poll() is not None]:
            self.finished_commands.append(self.commands.pop(key).result())
        return not self.commands

    @property
    def activity(self):
        """Grows with each call to a tier below memory."""
        return sum(calls.count for calls in self._calls) + self.gate.requests

    def processes(self):
        """Maps each running rank, mover and command to its node."""
        found = self._marked_processes()
        # Ranks fork from a server that is not marked, and /proc shows that server's environment for them.
        for process, node in zip(self.job.processes, RANKS, strict=True) if self.job else ():
            with suppress(psutil.Error):
                if process.is_alive():
                    found[psutil.Process(process.pid)] = node
        return found

    def movers(self):
        """Maps each running mover to its node."""
        commands = {command.process.pid for command in self.commands.values()}
        return {
            process: node for process, node in self._marked_processes().items() if process.pid not in commands
        }

    def _marked_processes(self):
        found = {}
        for process in self.site.processes():
            with suppress(psutil.Error, KeyError):
                found[process] = process.environ()["TIERCTL_NODE"]
        return found

    @contextmanager
    def paused(self):
        """Nothing moves inside the block, so that one look sees one moment."""
        stopped = set()

        def all_stand_still():
            is_still = True
            for process in self.processes():
                with suppress(psutil.Error):
                    if process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                        is_still = False
                        stopped.add(process)
                        process.suspend()
            return is_still

        try:
            wait_for(all_stand_still, "the processes to stop")
            yield
        finally:
            for process in stopped:
                with suppress(psutil.Error):
                    process.resume()
