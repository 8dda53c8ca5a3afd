"""Reads the table of this machine's mounted file systems."""

import os
import re
from typing import NamedTuple

MEMORY_TYPES = frozenset({"tmpfs", "ramfs"})
DISK_TYPES = frozenset({"ext4", "ext3", "xfs", "btrfs", "zfs", "f2fs"})
NETWORK_TYPES = frozenset({"lustre", "nfs", "nfs4", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "cifs"})


class Mount(NamedTuple):
    """One line of /proc/mounts."""

    device: str
    path: str
    type: str


def unescape(field: str) -> str:
    """Decode a path from /proc/mounts or fstab, which have octal codes for spaces."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def parse_mounts(table: str) -> list[Mount]:
    """Parse the text of /proc/mounts. A later mount on a path hides an earlier one."""
    mounts = {}
    for line in table.splitlines():
        device, escaped, kind = line.split(" ")[:3]
        path = unescape(escaped)
        mounts[path] = Mount(device, path, kind)
    return list(mounts.values())


def mounts() -> list[Mount]:
    with open("/proc/mounts", errors="surrogateescape") as table:
        return parse_mounts(table.read())


def is_under(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or is inside it."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def mount_above(real: str) -> Mount:
    """The mount that contains `real`, a path whose symlinks are resolved. It does not access the path."""
    above = [mount for mount in mounts() if is_under(real, mount.path)]
    return max(above, key=lambda mount: len(mount.path), default=Mount("", "/", "unknown"))


def mount_of(path: str) -> Mount:
    """The mount that contains `path`, after following its links."""
    return mount_above(os.path.realpath(path))
