"""Finds the NVMe drives under a folder, through partitions, md RAID and the device mapper."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tierctl.tiers.drivers.folders import nearest_folder
from tierctl.tiers.drivers.mounts import mount_of
from tierctl.tiers.util.log import ignoring

_NVME = re.compile(r"nvme[0-9]+n[0-9]+")


def drives_under(folder: str) -> dict[str, float]:
    """Map each drive's name in /dev to the bytes that it writes for each byte written to the folder.

    The folder need not exist yet. On a dead file system the call may never return.
    """
    shares: dict[str, float] = defaultdict(float)
    with ignoring(OSError, doing=f"finding the drives under {folder}"):
        for name, share in _drives(_block_device(folder), 1):
            shares[name] += share
    return dict(shares)


def _block_device(folder: str) -> Path:
    """The sysfs folder of the block device that holds `folder`."""
    nearest = nearest_folder(folder)
    device = _sysfs_device(os.stat(nearest).st_dev)
    if not device.exists():  # On btrfs, st_dev is not the number of a real device.
        source = mount_of(nearest).device
        device = _sysfs_device(os.stat(source).st_rdev) if source.startswith("/dev/") else device
    return device


def _sysfs_device(number: int) -> Path:
    sysfs = os.environ.get("TIERCTL_SYSFS") or "/sys"
    return Path(sysfs, "dev", "block", f"{os.major(number)}:{os.minor(number)}")


def _drives(link: Path, share: float) -> Iterator[tuple[str, float]]:
    device = link.resolve()
    if (device / "partition").exists():
        device = device.parent
    if _NVME.fullmatch(device.name):
        yield device.name, share
        return
    members = sorted(device.glob("slaves/*"))
    level = device / "md" / "level"
    data_members = _data_members(level.read_text().strip() if level.exists() else "", len(members))
    for member in members:
        yield from _drives(member, share / max(1, data_members))


def _data_members(level: str, members: int) -> float:
    """The number of a RAID array's members that hold data, not parity or mirrors, given full-stripe writes.

    sysfs does not show the layout of a mapped device, so its members get equal shares.
    """
    parity = {"raid4": 1, "raid5": 1, "raid6": 2}.get(level, 0)
    return {"raid1": 1, "raid10": members / 2}.get(level, members - parity)
