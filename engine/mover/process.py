"""A Checkpointer's end of its mover: starts it, keeps it running, and waits on its reports."""

import io
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from tierctl.engine.memory import forks
from tierctl.engine.mover.protocol import MoverRequest, MoverStatus, encode
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import Run
from tierctl.errors import Replaced, SaveFailed, Timeout
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import format_duration
from tierctl.tiers.util.log import log

_MOST_RESTARTS = 3
_REMEMBERED_ARRIVALS = 10_000


class MoverLink:
    def __init__(self, policy: Policy) -> None:
        self.report = MoverStatus()
        self.is_stopped = False
        self.listener: socket.socket | None = None
        """For each mover to inherit."""
        self._policy = policy
        self._orders = MoverRequest()
        self._changed = threading.Condition()
        self._process: subprocess.Popen[bytes] | None = None
        self._deaths = 0
        self._unsent = bytearray()
        self._arrivals: dict[str, set[str]] = {}

    @property
    def is_done(self) -> bool:
        """Whether the mover has said that it can do no more about its last orders."""
        return self.report.is_settled(self._orders.serial)

    def is_copying_to(self, tiers: Container[str]) -> bool:
        """A copy whose last try failed does not count."""
        report = self.report
        is_pending = any(tier in tiers and not failure for _, tier, failure in report.pending)
        return self._process is not None and (report.serial < self._orders.serial or is_pending)

    def arrivals(self, checkpoint: str) -> set[str]:
        """The tiers on which the mover has seen it sealed."""
        with self._changed:
            return set(self._arrivals.get(checkpoint, ()))

    def prepare(self, **changes: Any) -> None:
        """Change the orders before there is a mover, and without starting one."""
        self._orders = replace(self._orders, **changes)

    def order(self, event: Event | None = None, *, afresh: bool = False, **changes: Any) -> int:
        """Change the orders, starting the mover if none runs. Returns their serial number."""
        news = event.model_dump(mode="json") if event else None
        with self._changed:
            serial, attempt = self._orders.serial + 1, self._orders.attempt + afresh
            self._orders = replace(self._orders, serial=serial, attempt=attempt, **changes)
            if self._process is None and not self.is_stopped:
                self._deaths = 0
                self._start()
            self._send(encode(replace(self._orders, event=news)))
            return serial

    def wait(self, done: Callable[[MoverStatus], bool], what: str, timeout: float | None) -> MoverStatus:
        """For at most `timeout`; without one, for as long as the mover keeps getting somewhere."""
        limit = self._policy.save.timeout if timeout is None else timeout
        deadline, progress = time.monotonic() + limit, self.report.progress
        with self._changed:
            while not done(self.report):
                if self._process is None:
                    why = (
                        "the Checkpointer was closed"
                        if self.is_stopped
                        else "the mover keeps dying; see stderr"
                    )
                    raise SaveFailed(f"gave up waiting for {what}: {why}")
                if timeout is None and self.report.progress != progress:
                    deadline, progress = time.monotonic() + limit, self.report.progress
                if (left := deadline - time.monotonic()) <= 0:
                    raise Timeout(self._stuck(what, limit, timeout is None))
                self._changed.wait(min(left, 1))
            return self.report

    def stop(self, timeout: float) -> None:
        """A mover that has work left goes on with it, and then exits by itself."""
        with self._changed:
            self.is_stopped = True
            process = self._process
            if process and process.stdin:
                process.stdin.close()
            self._changed.wait_for(lambda: self._process is None, timeout)

    def _stuck(self, what: str, timeout: float, stalled: bool) -> str:
        tiers = sorted({f'"{tier}"' for _, tier, _ in self.report.pending})
        cause = "; ".join(self.report.failures) or (f"still copying to {', '.join(tiers)}" if tiers else "")
        wait = f"gave up waiting for {what} after {format_duration(timeout)}"
        return wait + (" without progress" if stalled else "") + (f": {cause}" if cause else "")

    def _start(self) -> None:
        try:
            with forks.postponed:  # Popen itself would wait for a DataLoader worker that got its pipes.
                process = _launch([self.listener.fileno()] if self.listener else [])
                orders, reports = (
                    forks.not_inherited(cast(io.FileIO, pipe)) for pipe in (process.stdin, process.stdout)
                )
        except OSError as error:
            log.warning("the mover could not be started: %s", error)
            return
        with suppress(BrokenPipeError):
            orders.write(json.dumps(self._policy.as_data()).encode() + b"\n")
        os.set_blocking(orders.fileno(), False)  # A stopped mover must not stop training.
        self._process, self.report, self._unsent = process, MoverStatus(), bytearray()
        listener = threading.Thread(
            target=self._listen, args=(process, reports), name="tierctl-mover", daemon=True
        )
        try:
            listener.start()
        except RuntimeError as error:  # Python is shutting down, or no address space is left for a stack.
            log.warning("the mover could not be started: %s", error)
            self._process = None
            process.kill()
            process.communicate()

    def _send(self, message: bytes = b"") -> None:
        """What a full pipe does not take is sent when the mover next reports."""
        if self._process and self._process.stdin and not self.is_stopped:
            self._unsent += message
            with suppress(BrokenPipeError):
                del self._unsent[: self._process.stdin.write(self._unsent) or 0]

    def _listen(self, process: "subprocess.Popen[bytes]", reports: io.FileIO) -> None:
        with io.BufferedReader(reports) as lines:
            for line in lines:
                # Python's start-up can print too, as a site's customisation may.
                if line.startswith(b'{"serial"') and line.endswith(b"\n"):
                    self._receive(MoverStatus(**json.loads(line)))
        status = process.wait()
        with self._changed:
            if process.stdin:
                process.stdin.close()
            self._process, self._deaths = None, self._deaths + 1
            if not self.is_stopped and self._deaths <= _MOST_RESTARTS:
                log.warning("the mover ended with status %d, and is started again", status)
                self._start()
                self._send(encode(self._orders))
            self._changed.notify_all()

    def _receive(self, report: MoverStatus) -> None:
        for warning in report.warnings:
            log.warning("%s", warning)
        with self._changed:
            self.report = report
            for checkpoint, tier in report.sealed:
                self._arrivals.setdefault(checkpoint, set()).add(tier)
            while len(self._arrivals) > _REMEMBERED_ARRIVALS:
                del self._arrivals[next(iter(self._arrivals))]
            if self._unsent:
                self._send()
            if report.is_settled(0):
                self._deaths = 0
            self._changed.notify_all()


def _launch(descriptors: list[int]) -> "subprocess.Popen[bytes]":
    """The mover imports what the trainer would, and so nothing that merely lies in the working directory."""
    program = "import sys; sys.path[:] = sys.argv[2:]; from tierctl.engine.mover.daemon import main; main()"
    return subprocess.Popen(
        [sys.executable, "-c", program, str(os.getpid()), *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        pass_fds=descriptors,
        start_new_session=True,  # torchrun ends a worker's whole process group.
    )


def replaced(run: Run, by: str = "another job or a rollback") -> Replaced:
    return Replaced(
        f'{by} has taken over the run "{run.policy.run}", so this job\'s checkpoints no longer '
        "count; stop it, or call restore to go on from the run's latest checkpoint"
    )
