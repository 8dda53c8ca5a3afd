"""Checks who owns a tier's files, and sets who may read them."""

import os
import stat
from contextlib import suppress

from tierctl._native import is_own_path
from tierctl.errors import Denied

_ADVICE = "give each user a path that shares no folder with another's, like /dev/shm/tierctl-${USER}"


def match_folder_permissions(descriptor: int, folder: os.stat_result) -> None:
    """Set a file's group and mode to those that a new file would get in `folder`.

    This is for files that other code created. The mode is derived from the folder's mode, which reflects
    the umask, since Python cannot read the umask without changing it.
    """
    status = os.fstat(descriptor)
    if status.st_gid != folder.st_gid:
        os.fchown(descriptor, -1, folder.st_gid)
    mode = folder.st_mode & (0o777 if status.st_mode & stat.S_IXUSR else 0o666)
    if stat.S_IMODE(status.st_mode) != mode:
        os.fchmod(descriptor, mode)


def require_own(root: str, name: str) -> None:
    """Raise Denied if another user owns an existing folder, link or file on the path from `root` to `name`.

    That user could control what a restore reads. The superuser is trusted. An ancestor of `root` is checked
    only if it is below a world-writable folder such as /dev/shm. The other ancestors belong to the system,
    and inside a container they may appear to have any owner.
    """
    if not is_own_path(os.fsencode(path := os.path.join(root, name))):
        with suppress(FileNotFoundError):
            _check_path(path, root)


def _check_path(path: str, root: str | None) -> None:
    current, must_check = os.sep, False
    for piece in filter(None, path.split(os.sep)):
        parent, current = current, os.path.join(current, piece)
        must_check |= current == root
        try:
            status = os.lstat(current)
        except PermissionError:
            raise Denied(f"{parent} is not accessible to this user; {_ADVICE}") from None
        if must_check:
            _require_owner(current, status)
        if stat.S_ISLNK(status.st_mode):
            status = os.stat(current)  # Raises for a symlink loop, so the recursion below ends.
            target = os.path.join(parent, os.readlink(current))
            _check_path(target, target.rstrip(os.sep) if must_check else None)
        must_check |= bool(status.st_mode & stat.S_IWOTH)


def _require_owner(current: str, status: os.stat_result) -> None:
    if status.st_uid not in (os.geteuid(), 0):
        what = "is a link that belongs" if stat.S_ISLNK(status.st_mode) else "belongs"
        raise Denied(f"{current} {what} to another user (uid {status.st_uid}); {_ADVICE}")
