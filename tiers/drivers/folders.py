"""Lists, syncs and removes the folders of a file system, with as few system calls as possible."""

import errno
import os
import re
import stat
from contextlib import suppress
from functools import partial

from tierctl.tiers.driver import Entry
from tierctl.tiers.drivers.nfs import retry_stale
from tierctl.tiers.util.log import ignoring

_DELETED_BUT_OPEN = re.compile(r"\.nfs[0-9A-Fa-f]+")
_MAX_REMEMBERED = 4096


def entries_of(path: str) -> list[Entry]:
    with os.scandir(path) as entries:
        return [Entry(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]


def is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(retry_stale(partial(os.stat, path), path).st_mode)
    except OSError:
        return False


def nearest_folder(path: str) -> str:
    """The path itself if it is a folder, or else its closest ancestor that exists."""
    while path != os.path.dirname(path) and not is_folder(path):
        path = os.path.dirname(path)
    return path


def remove_if_empty(path: str, *, retry_missing: bool) -> None:
    """Remove a folder and those below it, except the ones that contain files."""
    with suppress(FileNotFoundError):
        if retry_stale(partial(_remove_folder, path), path, retry_missing=retry_missing):
            return
        entries = retry_stale(partial(entries_of, path), path)
        names = [entry.name for entry in entries if not entry.is_folder]
        if names and all(map(_DELETED_BUT_OPEN.fullmatch, names)):
            raise OSError(errno.EBUSY, "a deleted file is still open on an NFS client")
        for entry in entries:
            if entry.is_folder:
                remove_if_empty(os.path.join(path, entry.name), retry_missing=retry_missing)
        if not names:
            retry_stale(partial(_remove_folder, path), path)


def _remove_folder(path: str) -> bool:
    """Remove an empty folder. Returns False if it is not empty."""
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def sync_folder(path: str) -> None:
    """Fsync a folder, which makes its entries durable."""
    retry_stale(partial(_sync, path), path)


class SyncedNames:
    """Makes `top` and the folders below it durable, by syncing each one's parent once.

    An existing folder may not be durable: its creator may not have synced it yet, or may have been killed.
    """

    def __init__(self, top: str) -> None:
        self._top = top
        self._synced: set[str] = set()

    def sync_down_to(self, folder: str) -> None:
        while len(folder) >= max(2, len(self._top)):
            if folder not in self._synced:
                self.sync(folder)
            folder = os.path.dirname(folder)

    def sync(self, folder: str) -> None:
        with ignoring(PermissionError, doing="syncing a folder that can be entered but not read"):
            sync_folder(os.path.dirname(folder))
        if len(self._synced) >= _MAX_REMEMBERED:
            self._synced.clear()
        self._synced.add(folder)

    def forget(self, folder: str) -> None:
        self._synced.discard(folder)


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have nothing to sync here.
            raise
    finally:
        os.close(fd)
