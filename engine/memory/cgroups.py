"""The memory limit of this process's job, at which it is killed however large its tmpfs claims to be."""

import math
from contextlib import suppress
from pathlib import Path, PurePosixPath

_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By the controller's name, which is empty in version 2."""


def memory_limit(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The lowest from its own group up. Slurm sets it on a parent, and a container sees only the top."""
    limits = [math.inf]
    with suppress(OSError):
        for _, controller, path in (line.split(":", 2) for line in membership.read_text().splitlines()):
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents) if controller in _FILES else ():
                with suppress(OSError, ValueError):
                    limits.append(int((root / controller / folder / _FILES[controller]).read_text()))
    return min(limits)
