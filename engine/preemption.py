"""Notes the signal by which a scheduler says that the job is about to be killed."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from tierctl.errors import Timeout, UsageError
from tierctl.policies.schema import Save
from tierctl.tiers.threads import spawn

_LAST_WAIT = 5.0


class Preemption:
    def __init__(self, settings: Save, announce: Callable[[], None]) -> None:
        """`announce` is called on a thread of its own, since a handler may have interrupted anything."""
        self.since: float | None = None
        """When the signal came, or word of it; in monotonic seconds."""
        self._grace = settings.grace
        self._pid = os.getpid()
        self._earlier: dict[int, Any] = {}
        self._news: queue.SimpleQueue[bool] = queue.SimpleQueue()
        if not settings.on_signal:
            return
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("with save.on_signal, open the Checkpointer on the main thread")
        for number in (signal.Signals[name] for name in dict.fromkeys(settings.on_signal)):
            self._earlier[number] = signal.signal(number, self._handle)
        spawn(lambda: announce() if self._news.get() else None)

    @property
    def grace_left(self) -> float:
        return self._grace if self.since is None else max(0.0, self.since + self._grace - time.monotonic())

    def note(self) -> None:
        self.since = time.monotonic() if self.since is None else self.since

    def outwait(self, wait: Callable[[float], None]) -> None:
        """For a rank that has failed: once a signal comes, it waits for the others only briefly.

        A launcher sends one when another rank has died, and restarts nothing before this one has gone.
        """
        began = time.monotonic()
        while self.since is None:
            with suppress(Timeout):
                return wait(0.1)
        return wait(max(0.0, min(self.grace_left, max(began, self.since) + _LAST_WAIT - time.monotonic())))

    def close(self) -> None:
        self._news.put(False)
        for number, earlier in self._earlier.items():
            with suppress(ValueError):  # Only the main thread can; the handler then passes signals on.
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
        self._pid = 0

    def _handle(self, number: int, frame: FrameType | None) -> None:
        earlier, is_ours = self._earlier[number], os.getpid() == self._pid
        if is_ours:
            self.note()
            self._news.put(True)
        # Python's own for Ctrl-C would end the loop before it could save.
        if callable(earlier) and not (is_ours and earlier is signal.default_int_handler):
            earlier(number, frame)
        elif not is_ours and earlier != signal.SIG_IGN:  # A forked worker, which must still die of it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
