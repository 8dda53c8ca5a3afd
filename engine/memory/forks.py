"""Keeps files out of forked children, such as DataLoader workers."""

import io
import os
import threading
import weakref
from typing import TypeVar

F = TypeVar("F", bound=io.IOBase)

_files: weakref.WeakSet[io.IOBase] = weakref.WeakSet()

postponed = threading.RLock()
"""Hold this lock from opening a file until calling `not_inherited`. A fork in another thread then waits."""


def not_inherited(file: F) -> F:
    """Detaches `file` in every forked child. A child's copy would keep a pipe, a lock or memory in use."""
    _files.add(file)
    return file


def _detach_all() -> None:
    """Redirects the descriptors to /dev/null. Closing them would let other files reuse their numbers."""
    devnull = os.open(os.devnull, os.O_RDWR)
    for file in _files:
        if not file.closed:
            os.dup2(devnull, file.fileno(), inheritable=False)
    os.close(devnull)
    postponed.release()


os.register_at_fork(before=postponed.acquire, after_in_parent=postponed.release, after_in_child=_detach_all)
