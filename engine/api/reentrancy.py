"""Serializes the calls of a Checkpointer, and refuses those that could deadlock."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tierctl.errors import Refused, UsageError


class ReentrancyGuard:
    """Refuses calls from a forked child, and nested calls, such as one that a signal handler makes."""

    def __init__(self) -> None:
        self.is_closed = False
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._method_of_thread: dict[int, str] = {}

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    @contextmanager
    def entering(self, method: str) -> Iterator[None]:
        """Wraps a call that may run concurrently with other threads' calls, and after `close`."""
        if self.is_forked:
            raise UsageError(f"{method} was called in a forked process; open a Checkpointer there")
        thread = threading.get_ident()
        if outer := self._method_of_thread.get(thread):
            advice = (
                "leave its block first" if outer == "save_dir" else "a signal handler should only set a flag"
            )
            raise Refused(f"{method} was called during {outer}; {advice}")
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
