"""Two nodes, a shared file system and a bucket, and the processes that run on them."""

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


class BucketProxy(Proxy):
    """Counts the requests to the bucket. While `forwarding` is clear, it holds them back."""

    def __init__(self, target):
        super().__init__(target)
        self.requests = 0
        self.is_uploading = False
        self.forwarding = threading.Event()
        self.forwarding.set()
        self.on_request = self._count_and_hold

    def _count_and_hold(self, exchange):
        self.requests += 1
        self.is_uploading = exchange.puts("uploadId=")
        self.seen.clear()
        self.forwarding.wait()


class Cluster:
    """Starts, signals and ends the training jobs and the commands, as a batch scheduler would."""

    def __init__(self, site, s3, proxy, steps, has_components):
        self.has_components = has_components
        self.site, self.s3, self.proxy, self.steps = site, s3, proxy, steps
        self.folder = site.folder / "jobs"
        self.mount = site.folder / "mount"
        self.bucket = s3.tier()
        self.job = None
        self.jobs = 0
        self.allowed_step = 0
        self.commands, self.finished_commands = {}, []
        self._events = defaultdict(list)
        self.folder.mkdir()
        site.root("lustre").mkdir()
        self.mount.symlink_to(site.root("lustre"))
        self._write_policy()
        self._calls = [site.fault(tier, "note") for tier in ("nvme", "lustre")]
        self.allow_steps_until(0)

    def _write_policy(self):
        disk, last = {"faulty": True, "timeout": f"{TIER_TIMEOUT}s"}, {"last": LAST}
        rules = {"milestones": {"step": MILESTONE}, "best": {"metric": "score", "mode": "min"}}
        archive = {"promote": "nightly", "compress": "zstd", "keep": last, "timeout": disk["timeout"]}
        save = {"every": f"{SAVE_EVERY} steps", "snapshot": "lazy", "on_signal": "SIGTERM"}
        save["timeout"] = f"{5 * TIER_TIMEOUT}s"
        weights = {}
        if self.has_components:
            save["incremental"], weights = True, {"keep_weights": {"last": 2 * LAST}}
        node_policy(
            self.site,
            save,
            host={},
            nvme=disk | {"replicas": 2, "keep": last},
            lustre=disk | weights | {"path": str(self.mount / "ckpt"), "keep": last | rules},
            archive=self.bucket | archive | weights | {"endpoint_url": self.proxy.endpoint},
        )

    # The job

    def allow_steps_until(self, step):
        """Lets the ranks train up to that step."""
        self.allowed_step = step
        (draft := self.folder / "draft").write_text(str(step))
        draft.rename(self.folder / "allowed")

    def start_job(self):
        self.jobs += 1
        (self.folder / f"{self.jobs}.log").touch()  # It may be killed before it gets that far.
        program = "from soak.trainer import train; train(policy, folder, job, steps)"
        self.job = Job(self.site, RANKS, program, folder=str(self.folder), job=self.jobs, steps=self.steps)

    def end_job(self):
        """Kills all ranks, as a batch scheduler does when one has ended. The movers keep running."""
        if job := self.job:
            self.signal_job(signal.SIGKILL)
            self.job = None
            job.__exit__()

    def signal_job(self, number):
        """Signals the ranks and their DataLoader workers. Returns whether any of them was still running."""
        was_left = False
        for process in self.job.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
                was_left = True
        return was_left

    def set_flag(self, flag):
        """Creates the file that tells the current job to "diverge", or that it is "preempted"."""
        (self.folder / f"{self.jobs}.{flag}").touch()

    def has_flag(self, flag):
        return (self.folder / f"{self.jobs}.{flag}").exists()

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
        """Returns what a rank has recorded so far, by default in the current job."""
        path, known = self.folder / f"{job or self.jobs}-{rank}.events", self._events[job or self.jobs, rank]
        with suppress(FileNotFoundError):
            known += map(json.loads, path.read_text().split("\n")[len(known) : -1])
        return known

    @property
    def step(self):
        return max((event.get("step") or event.get("restored", 0) for event in self.events()), default=0)

    # The commands and the other processes

    def command(self, *arguments, node="login"):
        arguments = ["-c", str(self.site.policy_file), *map(str, arguments)]
        return Command(arguments, self.site.folder, os.environ | {"TIERCTL_NODE": node})

    def start_in_background(self, *arguments, node="login"):
        """Starts a command, unless the same command is still running on that node."""
        self.collect_commands()
        if (key := (node, *arguments)) not in self.commands:
            self.commands[key] = self.command(*arguments, node=node)

    def collect_commands(self):
        """Collects the results of the commands that have ended. Returns whether all have."""
        for key in [key for key, command in self.commands.items() if command.process.poll() is not None]:
            self.finished_commands.append(self.commands.pop(key).result())
        return not self.commands

    @property
    def activity(self):
        """A number that grows with each call to a tier below memory."""
        return sum(calls.count for calls in self._calls) + self.proxy.requests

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
        """Suspends every process during the block, so that a scan sees a single moment."""
        stopped = set()

        def all_are_stopped():
            were_all_stopped = True
            for process in self.processes():
                with suppress(psutil.Error):
                    if process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                        were_all_stopped = False
                        stopped.add(process)
                        process.suspend()
            return were_all_stopped

        try:
            wait_for(all_are_stopped, "the processes to stop")
            yield
        finally:
            for process in stopped:
                with suppress(psutil.Error):
                    process.resume()
