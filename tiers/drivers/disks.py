"""Finds the NVMe drives under a folder, through partitions, md RAID and the device mapper."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tierctl.tiers.drivers.mounts import mount_of

_NVME = re.compile(r"nvme[0-9]+n[0-9]+")


def drives_under(folder: str) -> dict[str, float]:
    """Each one's name below /dev, and the bytes that it takes for a byte written to the folder.

    The folder need not exist yet. On a dead file system the call may never return.
    """
    shares: dict[str, float] = defaultdict(float)
    with suppress(OSError):
        for name, share in _drives(_block_device(folder), 1):
            shares[name] += share
    return dict(shares)


def _block_device(folder: str) -> Path:
    """Its folder in sysfs."""
    nearest = next(path for path in (Path(folder), *Path(folder).parents) if os.path.exists(path))
    device = _numbered(nearest.stat().st_dev)
    if not device.exists():  # btrfs gives its files a number that no device has.
        source = mount_of(str(nearest)).device
        device = _numbered(os.stat(source).st_rdev) if source.startswith("/dev/") else device
    return device


def _numbered(number: int) -> Path:
    sysfs = os.environ.get("TIERCTL_SYSFS") or "/sys"
    return Path(sysfs, "dev", "block", f"{os.major(number)}:{os.minor(number)}")


def _drives(link: Path, share: float) -> Iterator[tuple[str, float]]:
    device = link.resolve()
    if (device / "partition").exists():
        device = device.parent
    if _NVME.fullmatch(device.name):
        yield device.name, share
        return
    members, level = sorted(device.glob("slaves/*")), device / "md" / "level"
    for member in members:
        part = _share_of_member(level.read_text().strip() if level.exists() else None, len(members))
        yield from _drives(member, share * part)


def _share_of_member(level: str | None, members: int) -> float:
    """With whole stripes. sysfs does not tell a mapped device's layout, so its members count alike."""
    data = {
        "raid1": 1,
        "raid10": members / 2,
        "raid4": members - 1,
        "raid5": members - 1,
        "raid6": members - 2,
    }
    return 1 / max(1, data.get(level or "", members))
