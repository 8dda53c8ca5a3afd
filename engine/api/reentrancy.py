"""Serializes the calls of a Checkpointer, and refuses those that could deadlock."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tierctl.errors import Refused, UsageError

CALLBACK = "on_event"
_ADVICE = {"save_dir": "leave its block first", CALLBACK: "the callback should set a flag for the loop"}


class ReentrancyGuard:
    """Refuses calls from a forked child, and nested calls, as from a signal handler or `on_event`."""

    def __init__(self) -> None:
        self.is_closed = False
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._method_of_thread: dict[int, str] = {}

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def is_in_callback(self) -> bool:
        """Whether this thread is running `on_event`."""
        return self._method_of_thread.get(threading.get_ident()) == CALLBACK

    def refuse_in_callback(self, method: str) -> None:
        """For a call that may be nested in any other, but that every rank must make."""
        if self.is_in_callback:
            raise _nested(method, CALLBACK)

    @contextmanager
    def entering(self, method: str) -> Iterator[None]:
        """Wraps a call that may run concurrently with other threads' calls, and after `close`."""
        if self.is_forked:
            raise UsageError(f"{method} was called in a forked process; open a Checkpointer there")
        thread = threading.get_ident()
        if outer := self._method_of_thread.get(thread):
            raise _nested(method, outer)
        try:
            self._method_of_thread[thread] = method
            yield
        finally:
            self._method_of_thread.pop(thread, None)

    @contextmanager
    def exclusive(self, method: str) -> Iterator[None]:
        """Wraps a call that needs exclusive use of the Checkpointer. Raises if that is closed."""
        with self.entering(method), self._lock:
            if self.is_closed:
                raise UsageError(f"{method} was called after close")
            yield


def _nested(method: str, outer: str) -> Refused:
    advice = _ADVICE.get(outer, "a signal handler should only set a flag")
    return Refused(f"{method} was called during {outer}; {advice}")
