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


def parse_mounts(table: str) -> list[Mount]:
    """From the text of /proc/mounts. A later mount on a path hides the earlier."""
    mounts = {}
    for line in table.splitlines():
        device, escaped, kind = line.split(" ")[:3]
        path = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
        mounts[path] = Mount(device, path, kind)
    return list(mounts.values())


def mounts() -> list[Mount]:
    with open("/proc/mounts", errors="surrogateescape") as table:
        return parse_mounts(table.read())


def mount_of(path: str) -> Mount:
    real = os.path.realpath(path)
    above = [mount for mount in mounts() if os.path.commonpath([mount.path, real]) == mount.path]
    return max(above, key=lambda mount: len(mount.path), default=Mount("", "/", "unknown"))
