"""Who owns a tier's files, and who may read them."""

import os
import stat
from contextlib import suppress

from tierctl.errors import Denied

_ADVICE = "give each user a path that shares no folder with another's, like /dev/shm/tierctl-${USER}"


def conform(descriptor: int, folder: os.stat_result) -> None:
    """Give a file that other code made the group and mode that a new one would get in that folder.

    The folder's mode shows the umask, which Python can read only by changing it.
    """
    found = os.fstat(descriptor)
    if found.st_gid != folder.st_gid:
        os.fchown(descriptor, -1, folder.st_gid)
    mode = folder.st_mode & (0o777 if found.st_mode & stat.S_IXUSR else 0o666)
    if stat.S_IMODE(found.st_mode) != mode:
        os.fchmod(descriptor, mode)


def require_own(root: str, name: str) -> None:
    """Each folder, link and file from `root` to `name`, as far as they exist, must be ours or root's.

    Their owner decides what a restore reads. Above `root` this holds below a folder in which anyone can
    create a name, as in /dev/shm. The rest is the system's, and in a container may seem to be anybody's.
    """
    with suppress(FileNotFoundError):
        _walk(os.path.join(root, name), root)


def _walk(path: str, root: str | None) -> None:
    place, is_exposed = os.sep, False
    for piece in filter(None, path.split(os.sep)):
        above, place = place, os.path.join(place, piece)
        is_exposed |= place == root
        try:
            found = os.lstat(place)
        except PermissionError:
            raise Denied(f"{above} is closed to this user; {_ADVICE}") from None
        if is_exposed:
            _require_owner(place, found)
        if stat.S_ISLNK(found.st_mode):
            found = os.stat(place)  # Raises for a loop, which the next line would follow for ever.
            target = os.path.join(above, os.readlink(place))
            _walk(target, target.rstrip(os.sep) if is_exposed else None)
        is_exposed |= bool(found.st_mode & stat.S_IWOTH)


def _require_owner(place: str, found: os.stat_result) -> None:
    if found.st_uid not in (os.geteuid(), 0):
        what = "is a link that belongs" if stat.S_ISLNK(found.st_mode) else "belongs"
        raise Denied(f"{place} {what} to another user (uid {found.st_uid}); {_ADVICE}")
