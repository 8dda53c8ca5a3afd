"""What is mounted on this machine."""

import os
import re
from typing import NamedTuple

MEMORY_TYPES = frozenset({"tmpfs", "ramfs"})
DISK_TYPES = frozenset({"ext4", "ext3", "xfs", "btrfs", "zfs", "f2fs"})
NETWORK_TYPES = frozenset({"lustre", "nfs", "nfs4", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "cifs"})


class Mount(NamedTuple):
    device: str
    path: str
    type: str


def unescape(field: str) -> str:
    """A path as /proc/mounts and fstab write it, with octal codes for blanks."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def parse_mounts(table: str) -> list[Mount]:
    """From the text of /proc/mounts. A later mount on a path hides the earlier."""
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
    """True for the folder itself too."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def mount_above(real: str) -> Mount:
    """For a path without links. It does not touch the file system."""
    above = [mount for mount in mounts() if is_under(real, mount.path)]
    return max(above, key=lambda mount: len(mount.path), default=Mount("", "/", "unknown"))


def mount_of(path: str) -> Mount:
    return mount_above(os.path.realpath(path))
