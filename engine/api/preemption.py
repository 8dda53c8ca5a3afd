"""Notes the signal by which a scheduler says that the job is about to be killed."""

import functools
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

from tierctl.engine.api import dataloader_workers
from tierctl.engine.api.torchrun import grace_of
from tierctl.errors import Timeout, UsageError
from tierctl.policies.config.schema import Save
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn

_LAST_WAIT = 5.0

_installed: list["Preemption"] = []
_forking = threading.local()


class Listener:
    """What a Preemption tells and asks of its owner. It calls these on a thread of its own."""

    def on_signal(self) -> None:
        """The first signal has come."""

    def on_half_time(self) -> None:
        """Half of the grace has passed."""

    def may_end(self, *, repeated: bool) -> bool:
        """Whether to end the process, now that the grace is over; `repeated` if a later signal has come."""
        return repeated


class Preemption:
    """Handles the signals of `save.on_signal` until it is closed."""

    def __init__(self, settings: Save, listener: Listener) -> None:
        self.since: float | None = None
        """When the signal came, or word of it; in monotonic seconds."""
        self._grace = grace_of(settings)
        self._listener = listener
        self._earlier: dict[int, Any] = {}
        self._received: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """True for each signal, and False once it is closed."""
        self._is_ending = self._is_closed = False
        self._protection = ExitStack()
        numbers = [signal.Signals[name] for name in dict.fromkeys(settings.on_signal)]
        self.signal: int = numbers[0] if numbers else signal.SIGTERM
        """The one that came; on a rank that only had word of one, the policy's first."""
        if not numbers:
            return
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("with save.on_signal, open the Checkpointer on the main thread")
        self._protection.enter_context(dataloader_workers.protected_from(numbers))
        _hook_forks()
        for number in numbers:
            self._earlier[number] = signal.signal(number, self._handle)
        _installed.append(self)
        spawn(self._watch)

    @property
    def grace_left(self) -> float:
        return self._grace if self.since is None else max(0.0, self.since + self._grace - time.monotonic())

    def note(self) -> None:
        self.since = time.monotonic() if self.since is None else self.since

    def wait_for(self, wait: Callable[[float], None]) -> None:
        """For a rank that has failed: once a signal comes, it waits for the others only briefly.

        A launcher sends one when another rank has died, and restarts nothing before this one has gone.
        """
        began = time.monotonic()
        while self.since is None:
            with suppress(Timeout):
                return wait(0.1)
        return wait(max(0.0, min(self.grace_left, max(began, self.since) + _LAST_WAIT - time.monotonic())))

    def close(self) -> None:
        self._is_closed = True
        self._received.put(False)
        self._protection.close()
        self._uninstall()

    def _uninstall(self) -> None:
        with suppress(ValueError):  # Only the main thread can; the handler then passes signals on.
            for number, earlier in self._earlier.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
            _installed.remove(self)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """It only takes notes, since it may have interrupted anything."""
        earlier, is_ours = self._earlier[number], not (self._is_closed or self._is_ending)
        if is_ours:
            self.signal = number
            self.note()
            self._received.put(True)
        # Python's own for Ctrl-C would end the loop before it could save.
        if callable(earlier) and not (is_ours and earlier is signal.default_int_handler):
            earlier(number, frame)
        elif not is_ours and earlier != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _watch(self) -> None:
        """Signals within the grace count as one: a rank may get both Slurm's and torchrun's."""
        if not self._received.get():
            return
        self._listener.on_signal()
        assert self.since is not None
        if not self._stays_open_until(self.since + self._grace / 2):
            return
        self._listener.on_half_time()
        if not self._stays_open_until(self.since + self._grace):
            return
        self._end(repeated=False)
        while self._received.get():
            self._end(repeated=True)

    def _stays_open_until(self, deadline: float) -> bool:
        with suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0 and self._received.get(timeout=left):
                pass
        return not self._is_closed

    def _end(self, *, repeated: bool) -> None:
        """Lets the signal do what it would have done without a Checkpointer, if that is fatal."""
        is_fatal = self._earlier[self.signal] in (None, signal.SIG_DFL, signal.default_int_handler)
        if is_fatal and self._listener.may_end(repeated=repeated) and not self._is_closed:
            log.warning(
                "the job has not ended within save.grace of %s, which now ends it; for a save at the signal, "
                "call ckpt.due(step) at every step",
                signal.Signals(self.signal).name,
            )
            self._is_ending = True
            signal.pthread_kill(threading.main_thread().ident or 0, self.signal)


@functools.cache
def _hook_forks() -> None:
    """A forked child gets the earlier handlers back. Until then the signals are blocked, since Python
    forgets those that reach a child in its first moment, such as that of `Process.terminate`."""

    def block() -> None:
        numbers = {number for preemption in _installed for number in preemption._earlier}
        _forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.blocked)

    def leave_to_parent() -> None:
        for preemption in _installed[::-1]:
            preemption._is_closed = True
            preemption._uninstall()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=leave_to_parent)
