"""The memory limit of a process is the lowest of its cgroups."""

import math

import pytest

from tierctl.engine.memory.cgroups import memory_limit


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/slurm/job/task", {"slurm/job/task/memory.max": "max", "slurm/job/memory.max": "5"}, 5),
        ("0::/hidden", {"memory.max": "7"}, 7),
        ("3:cpu:/\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "9"}, 9),
        ("0::/", {}, math.inf),
    ],
)
def test_the_lowest_limit_above_the_process_counts(tmp_path, membership, files, limit):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path / "membership", tmp_path) == limit
