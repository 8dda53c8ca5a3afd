"""Lists, syncs and removes folders, each with as few system calls as it takes."""

import errno
import os
import stat
from functools import partial

from tierctl.tiers.driver import Entry
from tierctl.tiers.drivers.nfs import insist


def entries_of(path: str) -> list[Entry]:
    with os.scandir(path) as entries:
        return [Entry(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]


def is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(insist(partial(os.stat, path), path).st_mode)
    except OSError:
        return False


def remove_folder(path: str) -> bool:
    """False if something lies in it."""
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def sync_folder(path: str) -> None:
    insist(partial(_sync, path), path)


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have nothing to sync here.
            raise
    finally:
        os.close(fd)
