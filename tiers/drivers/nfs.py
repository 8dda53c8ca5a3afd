"""Sees past what an NFS client remembers: names that were missing, and handles that went stale."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")

STALE_ATTEMPTS = 4


def insist(call: Callable[[], T], path: str, *, doubt_missing: bool = False) -> T:
    """Repeats a call on `path` after ESTALE and, once, after a "not found" that may be a cached one."""
    for _ in range(STALE_ATTEMPTS):
        try:
            return call()
        except OSError as error:
            if error.errno == errno.ENOENT and doubt_missing:
                doubt_missing = False
            elif error.errno != errno.ESTALE:
                raise
        revalidate(os.path.dirname(path))
    return call()


def fresh_stat(path: str) -> os.stat_result:
    with suppress(PermissionError):  # Only opening a file makes NFS fetch its attributes anew.
        os.close(insist(partial(os.open, path, os.O_RDONLY | os.O_NONBLOCK), path, doubt_missing=True))
    return insist(partial(os.stat, path), path)


def revalidate(folder: str) -> None:
    """Opening a folder asks the server whether it changed, and if so the client forgets its names."""
    if not _opens(folder) and (parent := os.path.dirname(folder)) != folder:
        revalidate(parent)
        _opens(folder)


def _opens(folder: str) -> bool:
    """False if the cause may lie in what is remembered of the folders above."""
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESTALE)
    return True
