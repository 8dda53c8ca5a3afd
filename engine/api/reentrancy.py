"""Refuses the calls that could deadlock: from a forked child, or from a signal handler during another."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tierctl.errors import Refused, UsageError


class ReentrancyGuard:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._inside: dict[int, str] = {}
        """The call that each thread is in."""

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    @contextmanager
    def entering(self, method: str) -> Iterator[None]:
        if self.is_forked:
            raise UsageError(f"{method} was called in a forked process; open a Checkpointer there")
        thread = threading.get_ident()
        if outer := self._inside.get(thread):
            advice = (
                "leave its block first" if outer == "save_dir" else "a signal handler should only set a flag"
            )
            raise Refused(f"{method} was called during {outer}; {advice}")
        try:
            self._inside[thread] = method
            yield
        finally:
            self._inside.pop(thread, None)
