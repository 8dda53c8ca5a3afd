"""Starts the mover's process, restarts it if it dies, and carries the messages over its pipes."""

import io
import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from tierctl.engine.memory import forks
from tierctl.engine.mover.protocol import Message, MoverRequest, MoverSetup, MoverStatus, decode, encode
from tierctl.engine.storage.journal import MAX_BACKLOG, Event, OnEvent
from tierctl.errors import SaveFailed, Timeout
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import format_duration
from tierctl.tiers.util.log import LogRelay, log

_MAX_RESTARTS = 3
_KEEPS_DYING = "the mover keeps dying; see stderr"
_REMEMBERED_CHECKPOINTS = 10_000
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; import gc; gc.disable(); "
    "from tierctl.engine.mover.daemon import main; main()"
)
"""The mover takes the trainer's `sys.path`, so that it imports no stray file from the working directory.

Its imports are faster without garbage collection, which `main` turns on again.
"""


class MoverProcess:
    """The transport of a `MoverClient`. The first request starts the process. All methods are thread-safe."""

    def __init__(self, policy: Policy, setup: MoverSetup, on_event: OnEvent) -> None:
        """`on_event` gets the mover's events, and those that are sent to it. It must not block."""
        self.request = MoverRequest()
        """The last request that was sent."""
        self.status = MoverStatus()
        """The last status that arrived before `stop`."""
        self.is_stopped = False
        self.popen: subprocess.Popen[bytes] | None = None
        """None while no mover is running."""
        self._policy = policy
        self._setup = setup
        self._on_event = on_event
        self._unsent_events: deque[Event] = deque(maxlen=MAX_BACKLOG)
        self._changed = threading.Condition()
        self._log_relay = LogRelay()
        self._deaths = 0
        self._unsent = bytearray()
        self._sealed: dict[str, frozenset[str]] = {}

    def tiers_with(self, checkpoint: str) -> frozenset[str]:
        """The tiers on which the mover has seen the checkpoint sealed."""
        return self._sealed.get(checkpoint, frozenset())

    def record(self, event: Event) -> None:
        """Sends an event to the journal. It starts no mover, so it may have to wait for the first request."""
        with self._changed:
            self._queue(event)
            if self.popen:
                self.send()

    def send(self, event: Event | None = None, *, retry: bool = False, **changes: Any) -> int:
        """Sends the last request with these fields changed, and returns its serial number. Never blocks."""
        with self._changed:
            if event:
                self._queue(event)
            changes |= {"serial": self.request.serial + 1, "attempt": self.request.attempt + retry}
            self.request = MoverRequest(**dict(self.request) | changes)
            if self.popen is None and not self.is_stopped:
                self._deaths = 0
                self._start()
            self._write_request()
            return self.request.serial

    def notify(self, message: Message) -> None:
        """Sends a message that may be lost. It starts no mover, and is dropped while the pipe is full."""
        with self._changed:
            if not self._unsent:
                self._write(encode(message))

    def wait(self, is_done: Callable[[MoverStatus], bool], what: str, timeout: float | None) -> MoverStatus:
        """Waits for a status that satisfies `is_done`, which is called at least once a second.

        Raises Timeout after `timeout`, or without one, after the policy's `save.timeout` without progress.
        """
        limit = self._policy.save.timeout if timeout is None else timeout
        began, progress = time.monotonic(), self.status.progress
        with self._changed:
            while not is_done(self.status):
                if self.popen is None:
                    why = "the Checkpointer was closed" if self.is_stopped else _KEEPS_DYING
                    raise SaveFailed(f"gave up waiting for {what}: {why}")
                if timeout is None and self.status.progress != progress:
                    began, progress = time.monotonic(), self.status.progress
                if (left := began + limit - time.monotonic()) <= 0:
                    waited = format_duration(limit) + (" without progress" if timeout is None else "")
                    raise Timeout(self.status.explain(f"gave up waiting for {what} after {waited}"))
                self._changed.wait(min(left, 1))
            return self.status

    def stop(self, timeout: float) -> None:
        """Waits up to `timeout` for the mover to exit. If it has work left, it continues and exits later."""
        with self._changed:
            self.is_stopped = True
            if self.popen and self.popen.stdin:
                self.popen.stdin.close()
            self._changed.wait_for(lambda: self.popen is None, timeout)

    def _start(self) -> None:
        popen = None
        try:
            with forks.postponed:  # Popen would wait for a DataLoader worker that had inherited its pipes.
                popen = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(os.getpid()), *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                    pass_fds=self._setup.listener[:1] if self._setup.listener else (),
                    start_new_session=True,  # torchrun kills a worker's whole process group.
                )
                stdin = forks.not_inherited(cast(io.FileIO, popen.stdin))
                forks.not_inherited(cast(io.FileIO, popen.stdout))
            with suppress(BrokenPipeError):
                stdin.write(json.dumps(self._policy.as_data()).encode() + b"\n" + encode(self._setup))
            os.set_blocking(stdin.fileno(), False)  # A suspended mover must not stop training.
            threading.Thread(target=self._read, args=(popen,), name="tierctl-mover", daemon=True).start()
        except (OSError, RuntimeError) as error:  # No thread starts at Python's shutdown, or without memory.
            log.warning("the mover could not be started: %s", error)
            if popen:
                popen.kill()
                popen.communicate()
        else:
            self.popen, self.status, self._unsent = popen, MoverStatus(), bytearray()

    def _queue(self, event: Event) -> None:
        self._on_event(event)
        self._unsent_events.append(event)

    def _write_request(self) -> None:
        self._write(encode(self.request.model_copy(update={"events": list(self._unsent_events)})))
        self._unsent_events.clear()

    def _write(self, message: bytes = b"") -> None:
        """Writes as much as the pipe takes. The rest follows when the next status arrives."""
        if self.popen and self.popen.stdin and not self.is_stopped:
            self._unsent += message
            with suppress(BrokenPipeError):
                del self._unsent[: self.popen.stdin.write(self._unsent) or 0]

    def _read(self, popen: "subprocess.Popen[bytes]") -> None:
        """Receives one mover's statuses on a thread of its own, and restarts the mover if it dies."""
        with io.BufferedReader(cast(io.FileIO, popen.stdout)) as lines:
            for line in lines:
                # Python's start-up can print too, for example from sitecustomize.
                if line.startswith(b'{"serial"') and line.endswith(b"\n"):
                    self._receive(decode(MoverStatus, line))
        code = popen.wait()
        with self._changed:
            if popen.stdin:
                popen.stdin.close()
            self.popen = None
            self._deaths += 1
            if not self.is_stopped:
                self._queue(Event(action="move", error=f"the mover ended with status {code}"))
            if not self.is_stopped and self._deaths <= _MAX_RESTARTS:
                log.warning("the mover ended with status %d, and is started again", code)
                self._start()
                self._write_request()
            self._changed.notify_all()

    def _receive(self, status: MoverStatus) -> None:
        for event in status.events:
            self._on_event(event)
        # The mover sends every level, so the logger's level at this moment decides what is shown.
        shown = [(level, text) for level, text in status.logs if log.isEnabledFor(level)]
        self._log_relay.submit(*(partial(log.log, level, "%s", text) for level, text in shown))
        with self._changed:
            if self.is_stopped:
                return
            self.status = status
            for checkpoint, tier in status.sealed:
                self._sealed[checkpoint] = self.tiers_with(checkpoint) | {tier}
            while len(self._sealed) > _REMEMBERED_CHECKPOINTS:
                del self._sealed[next(iter(self._sealed))]
            if self._unsent:
                self._write()
            if status.is_drained(0):
                self._deaths = 0
            self._changed.notify_all()
