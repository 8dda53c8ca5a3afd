"""Reads this process's cgroup memory limit. A job is killed at that limit, however large its tmpfs is."""

import math
from contextlib import suppress
from pathlib import Path, PurePosixPath

_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""The file that holds the limit, by the controller's name. The name is empty in cgroup version 2."""


def memory_limit(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The lowest limit of this process's cgroup and its ancestors, in bytes.

    Slurm sets the limit on a parent group, and a container sees only the top group.
    """
    limits = [math.inf]
    with suppress(OSError):
        for _, controller, path in (line.split(":", 2) for line in membership.read_text().splitlines()):
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents) if controller in _FILES else ():
                with suppress(OSError, ValueError):
                    limits.append(int((root / controller / folder / _FILES[controller]).read_text()))
    return min(limits)
