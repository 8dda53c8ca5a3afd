"""Works around the caches of an NFS client: stale file handles, and cached "not found" results."""

import errno
import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from tierctl.tiers.util.log import ignoring, log

T = TypeVar("T")

STALE_ATTEMPTS = 4


def retry_stale(call: Callable[[], T], path: str, *, retry_missing: bool = False) -> T:
    """Run a call on `path`, and retry it after ESTALE.

    With `retry_missing`, it also retries once after "not found", which may have come from the cache.
    """
    for _ in range(STALE_ATTEMPTS):
        try:
            return call()
        except OSError as error:
            if error.errno == errno.ENOENT and retry_missing:
                retry_missing = False
            elif error.errno == errno.ESTALE:
                log.debug("retrying after a stale file handle: %s", path)
            else:
                raise
        revalidate(os.path.dirname(path))
    return call()


def fresh_stat(path: str) -> os.stat_result:
    """Like `os.stat`, but it opens the file first, since only that makes NFS fetch its attributes again."""
    with ignoring(PermissionError, doing="refreshing a file's attributes"):
        os.close(retry_stale(partial(os.open, path, os.O_RDONLY | os.O_NONBLOCK), path, retry_missing=True))
    return retry_stale(partial(os.stat, path), path)


def revalidate(folder: str) -> None:
    """Make the client drop a folder's cached names if it has changed. Opening the folder does that."""
    if not _opens(folder) and (parent := os.path.dirname(folder)) != folder:
        revalidate(parent)
        _opens(folder)


def _opens(folder: str) -> bool:
    """Open and close a folder. Returns False if that failed in a way that a parent's cache could cause."""
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESTALE)
    return True
