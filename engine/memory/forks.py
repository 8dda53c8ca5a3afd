"""Keeps files out of forked children, such as DataLoader workers."""

import io
import os
import threading
import weakref
from typing import TypeVar

F = TypeVar("F", bound=io.IOBase)

_files: weakref.WeakSet[io.IOBase] = weakref.WeakSet()

postponed = threading.RLock()
"""Held from opening a file until `not_inherited` knows of it; a fork in another thread waits."""


def not_inherited(file: F) -> F:
    """A child would keep a pipe from ending, a lock held, and a deleted file's memory in use."""
    _files.add(file)
    return file


def _drop_all() -> None:
    # Replaced and not closed, so that the numbers cannot come to mean another file.
    nothing = os.open(os.devnull, os.O_RDWR)
    for file in _files:
        if not file.closed:
            os.dup2(nothing, file.fileno(), inheritable=False)
    os.close(nothing)
    postponed.release()


os.register_at_fork(before=postponed.acquire, after_in_parent=postponed.release, after_in_child=_drop_all)
