"""Lists, syncs and removes folders, each with as few system calls as it takes."""

import errno
import os
import re
import stat
from contextlib import suppress
from functools import partial

from tierctl.tiers.driver import Entry
from tierctl.tiers.drivers.nfs import insist

_OPEN_ON_NFS = re.compile(r"\.nfs[0-9A-Fa-f]+")
_MOST_REMEMBERED = 4096


def entries_of(path: str) -> list[Entry]:
    with os.scandir(path) as entries:
        return [Entry(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]


def is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(insist(partial(os.stat, path), path).st_mode)
    except OSError:
        return False


def nearest_folder(path: str) -> str:
    while path != os.path.dirname(path) and not is_folder(path):
        path = os.path.dirname(path)
    return path


def remove_if_empty(path: str, *, doubt_missing: bool) -> None:
    """Folders that hold only folders count as empty."""
    with suppress(FileNotFoundError):
        if insist(partial(remove_folder, path), path, doubt_missing=doubt_missing):
            return
        entries = insist(partial(entries_of, path), path)
        names = [entry.name for entry in entries if not entry.is_folder]
        if names and all(map(_OPEN_ON_NFS.fullmatch, names)):
            raise OSError(errno.EBUSY, "a deleted file is still open on an NFS client")
        for entry in entries:
            if entry.is_folder:
                remove_if_empty(os.path.join(path, entry.name), doubt_missing=doubt_missing)
        if not names:
            insist(partial(remove_folder, path), path)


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


class SyncedNames:
    """Syncs the names of the folders from `top` down, each once.

    That a folder exists is not enough: whoever made it may not have synced it yet, or been killed.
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
        with suppress(PermissionError):  # A folder that may be entered but not read cannot be synced.
            sync_folder(os.path.dirname(folder))
        if len(self._synced) >= _MOST_REMEMBERED:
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
