"""Finds out which of several archive tasks this process is, and which files it writes."""

import heapq
import re
from collections.abc import Mapping
from typing import NamedTuple

from tierctl._native import crc32c
from tierctl.errors import UsageError

_MAX_TASKS = 10**6
_PER_FILE_COST = 1 << 18
"""The bytes that could be sent in the time of one request. Counting them spreads small files too."""
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Slurm's step ids from here on mean a batch script or an interactive shell."""


class Task(NamedTuple):
    """One of the processes that share an archive job. `number` counts from 0."""

    number: int = 0
    of: int = 1

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"

    @classmethod
    def parse(cls, text: str, origin: str = "--task") -> "Task":
        match = re.fullmatch(r"([0-9]{1,7})/([0-9]{1,7})", text.strip())
        if not match or not int(match[1]) < int(match[2]) <= _MAX_TASKS:
            raise UsageError(f"{origin}: {text!r} is not a task; of four, they are 0/4, 1/4, 2/4 and 3/4")
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def under_slurm(cls, environment: Mapping[str, str]) -> "Task":
        """This process's task if srun started it, or else the single task 0/1.

        A batch script also has SLURM_PROCID=0 and its allocation's SLURM_NTASKS, but runs alone.
        """
        number, step = environment.get("SLURM_PROCID"), environment.get("SLURM_STEP_ID", "")
        count = environment.get("SLURM_STEP_NUM_TASKS")
        if not count and (number != "0" or (step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP)):
            count = environment.get("SLURM_NTASKS")
        if not (number and count) or "SLURM_PTY_PORT" in environment:  # With --pty, one task has a shell.
            return cls()
        return cls.parse(f"{number}/{count}", "SLURM_PROCID and the count of Slurm's tasks")

    def portion(self, checkpoint: str, sizes: Mapping[str, int]) -> set[str]:
        """The names of the files that this task writes. Every task computes the same division.

        Files are assigned largest first, each to the task with the fewest bytes so far. The order of the
        tasks depends on the checkpoint, so that one task does not get the largest file of every checkpoint.
        """
        own_slot = (self.number + crc32c(checkpoint.encode())) % self.of
        loads = [(0, slot) for slot in range(min(self.of, len(sizes)))]
        names = set()
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            load, slot = loads[0]
            heapq.heapreplace(loads, (load + sizes[name] + _PER_FILE_COST, slot))
            if slot == own_slot:
                names.add(name)
        return names
