"""A Checkpointer's end of its mover: starts it, keeps it running, and waits on its reports."""

import io
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from tierctl.engine import forks
from tierctl.engine.mover_messages import Orders, Report, encode
from tierctl.engine.run import log
from tierctl.errors import SaveFailed, Timeout
from tierctl.policies.schema import Policy
from tierctl.policies.units import format_duration

_MOST_RESTARTS = 3


class MoverLink:
    def __init__(self, policy: Policy) -> None:
        self.report = Report()
        self.sealed: set[tuple[str, str]] = set()
        """The (checkpoint, tier) of every copy that the mover has seen."""
        self._policy = policy
        self._orders = Orders()
        self._changed = threading.Condition()
        self._process: subprocess.Popen[bytes] | None = None
        self._deaths = 0
        self._is_unsent = False
        self.is_stopped = False

    def order(self, *, afresh: bool = False, **changes: Any) -> int:
        """Change the orders, starting the mover if none runs. Returns their serial number."""
        with self._changed:
            serial, attempt = self._orders.serial + 1, self._orders.attempt + afresh
            self._orders = replace(self._orders, serial=serial, attempt=attempt, **changes)
            if self._process is None and not self.is_stopped:
                self._deaths = 0
                self._start()
            self._send()
            return serial

    def wait(self, done: Callable[[Report], bool], what: str, timeout: float | None) -> Report:
        """For at most `timeout`; without one, for as long as the mover keeps getting somewhere."""
        patience = self._policy.save.timeout if timeout is None else timeout
        deadline, progress = time.monotonic() + patience, self.report.progress
        with self._changed:
            while not done(self.report):
                if self._process is None:
                    raise SaveFailed(
                        f"the mover keeps dying while waiting for {what}; stderr has its last words"
                    )
                if timeout is None and self.report.progress != progress:
                    deadline, progress = time.monotonic() + patience, self.report.progress
                if (left := deadline - time.monotonic()) <= 0:
                    raise Timeout(self._stuck(what, patience, timeout is None))
                self._changed.wait(min(left, 1))
            return self.report

    def stop(self, patience: float) -> None:
        """A mover that has work left goes on with it, and then exits by itself."""
        with self._changed:
            self.is_stopped = True
            process = self._process
            if process and process.stdin:
                process.stdin.close()
            self._changed.wait_for(lambda: self._process is None, patience)

    def _stuck(self, what: str, patience: float, stalled: bool) -> str:
        tiers = sorted({f'"{tier}"' for _, tier, _ in self.report.pending})
        cause = "; ".join(self.report.failures) or (f"still copying to {', '.join(tiers)}" if tiers else "")
        wait = f"gave up waiting for {what} after {format_duration(patience)}"
        return wait + (" without progress" if stalled else "") + (f": {cause}" if cause else "")

    def _start(self) -> None:
        try:
            with forks.postponed:  # Popen itself would wait for a DataLoader worker that got its pipes.
                process = _launch()
                orders, reports = (
                    forks.not_inherited(cast(io.FileIO, pipe)) for pipe in (process.stdin, process.stdout)
                )
        except OSError as error:
            log.warning("the mover could not be started: %s", error)
            return
        with suppress(BrokenPipeError):
            orders.write(json.dumps(self._policy.as_data()).encode() + b"\n")
        os.set_blocking(orders.fileno(), False)  # A stopped mover must not stop training.
        self._process, self.report = process, Report()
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

    def _send(self) -> None:
        """A full pipe takes nothing. The orders are then sent again when the mover next reports."""
        if self._process and self._process.stdin and not self.is_stopped:
            with suppress(BrokenPipeError):
                self._is_unsent = not self._process.stdin.write(encode(self._orders))

    def _listen(self, process: "subprocess.Popen[bytes]", reports: io.FileIO) -> None:
        with io.BufferedReader(reports) as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    self._receive(Report(**json.loads(line)))
        status = process.wait()
        with self._changed:
            if process.stdin:
                process.stdin.close()
            self._process, self._deaths = None, self._deaths + 1
            if not self.is_stopped and self._deaths <= _MOST_RESTARTS:
                log.warning("the mover ended with status %d, and is started again", status)
                self._start()
                self._send()
            self._changed.notify_all()

    def _receive(self, report: Report) -> None:
        for warning in report.warnings:
            log.warning("%s", warning)
        with self._changed:
            self.report = report
            self.sealed.update((id, tier) for id, tier in report.sealed)
            if self._is_unsent:
                self._send()
            if report.settled:
                self._deaths = 0
            self._changed.notify_all()


def _launch() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-m", "tierctl.engine.mover_process", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        start_new_session=True,  # torchrun ends a worker's whole process group.
    )
