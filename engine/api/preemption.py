"""Handles the signal with which a scheduler announces that it is about to kill the job."""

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

_WAIT_AFTER_SIGNAL = 5.0

_installed: list["Preemption"] = []
_forking = threading.local()


class Listener:
    """The callbacks of a `Preemption`, which calls them on a thread of its own."""

    def on_signal(self) -> None:
        """Called at the first signal."""

    def on_half_time(self) -> None:
        """Called when half of the grace period has passed."""

    def may_end(self, *, repeated: bool) -> bool:
        """Returns whether to end the process.

        It is called when the grace period ends, and then with `repeated=True` at each later signal.
        """
        return repeated


class Preemption:
    """Handles the signals of `save.on_signal`, and times the grace period, until it is closed."""

    def __init__(self, settings: Save, listener: Listener) -> None:
        self.since: float | None = None
        """When this rank got the signal or learnt of it from another, in monotonic seconds."""
        self._grace = grace_of(settings)
        self._listener = listener
        self._previous_handlers: dict[int, Any] = {}
        self._received: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """Gets True for each signal, and False from `close`."""
        self._is_ending = self._is_closed = False
        self._protection = ExitStack()
        numbers = [signal.Signals[name] for name in dict.fromkeys(settings.on_signal)]
        self.signal: int = numbers[0] if numbers else signal.SIGTERM
        """The signal received. On a rank that only learnt of one from another, it is the policy's first."""
        if not numbers:
            return
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("with save.on_signal, open the Checkpointer on the main thread")
        self._protection.enter_context(dataloader_workers.protected_from(numbers))
        _hook_forks()
        for number in numbers:
            self._previous_handlers[number] = signal.signal(number, self._handle)
        _installed.append(self)
        spawn(self._watch)

    @property
    def has_signal(self) -> bool:
        return self.since is not None

    @property
    def grace_left(self) -> float:
        return self._grace if self.since is None else max(0.0, self.since + self._grace - time.monotonic())

    def start_grace(self) -> None:
        """Starts the grace period, unless it is running already."""
        self.since = time.monotonic() if self.since is None else self.since

    def wait_unless_signalled(self, wait: Callable[[float], None]) -> None:
        """Calls `wait(timeout)` until it succeeds, but for only a few more seconds after a signal.

        This is for a rank that has failed. A launcher sends the signal when another rank has died, and
        restarts nothing until this rank has exited.
        """
        began = time.monotonic()
        while self.since is None:
            with suppress(Timeout):
                return wait(0.1)
        deadline = max(began, self.since) + _WAIT_AFTER_SIGNAL
        return wait(max(0.0, min(self.grace_left, deadline - time.monotonic())))

    def close(self) -> None:
        self._is_closed = True
        self._received.put(False)
        self._protection.close()
        self._uninstall()

    def _uninstall(self) -> None:
        with suppress(ValueError):  # Not the main thread. `_handle` then stays, and passes signals on.
            for number, previous in self._previous_handlers.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if previous is None else previous)
            _installed.remove(self)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """The signal handler. It only records the signal, since it may have interrupted any code."""
        previous = self._previous_handlers[number]
        is_active = not (self._is_closed or self._is_ending)
        if is_active:
            self.signal = number
            self.start_grace()
            self._received.put(True)
        # Python's default handler for Ctrl-C would end the loop before it could save.
        if callable(previous) and not (is_active and previous is signal.default_int_handler):
            previous(number, frame)
        elif not is_active and previous != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _watch(self) -> None:
        """Calls the listener. Signals in the grace period count as one: Slurm and torchrun may both send."""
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
        """Waits for the deadline, discarding further signals. Returns False early if `close` is called."""
        with suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0 and self._received.get(timeout=left):
                pass
        return not self._is_closed

    def _end(self, *, repeated: bool) -> None:
        """Ends the process, if the signal would have done so without a Checkpointer."""
        is_fatal = self._previous_handlers[self.signal] in (None, signal.SIG_DFL, signal.default_int_handler)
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
    """Restores the previous signal handlers in each forked child.

    The signals are blocked until then, since Python drops a signal that reaches a child right after the
    fork. That can happen with `Process.terminate`.
    """

    def block() -> None:
        numbers = {number for each in _installed for number in each._previous_handlers}
        _forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.blocked)

    def uninstall_in_child() -> None:
        for preemption in _installed[::-1]:
            preemption._is_closed = True
            preemption._uninstall()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=uninstall_in_child)
