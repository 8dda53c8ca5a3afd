"""The plans in golden/, which are doctests. Nothing rewrites them: a changed deletion needs a reader.

A line of a plan gives a copy's fate, step, generation and sequence, local time and reason. A copy
"waits" where it is wanted but has no room.
"""

import doctest
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.world import GB, Job, World
from tierctl.errors import Corrupt, NewerFormat
from tierctl.policies.lineage import Lineage

GOLDEN = sorted((Path(__file__).parent / "golden").glob("*.txt"))


@contextmanager
def machine_in(zone):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            yield
    finally:
        time.tzset()


NAMES = {"GB": GB} | {it.__name__: it for it in (World, Job, Lineage, Corrupt, NewerFormat, machine_in)}


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_the_planner_decides_as_the_golden_plans_say(path):
    result = doctest.testfile(str(path), module_relative=False, globs=NAMES, optionflags=doctest.REPORT_UDIFF)
    assert result.attempted and not result.failed
