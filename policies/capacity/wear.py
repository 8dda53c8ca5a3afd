"""Estimates how fast a run wears out a drive. A wear of 1 is the drive's rated life."""

import statistics
from collections.abc import Iterable
from datetime import datetime
from itertools import pairwise


def typical_gap(times: Iterable[datetime]) -> float | None:
    """The median of the seconds between these times, so that a pause between two jobs does not count."""
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(sorted(set(times)))]
    return statistics.median(gaps) if gaps else None


def wear_per_second(wear: float, written: int, rate: float) -> float | None:
    """Extrapolates from the wear that the `written` bytes caused. None until the drive shows some."""
    return rate * wear / written if wear and written else None


def projected_wear(wear: float, per_second: float, seconds: float) -> float:
    return wear + per_second * max(0, seconds)


def life_left(wear: float, per_second: float) -> float | None:
    """The seconds until the drive is worn out, or None if nothing wears it."""
    return max(0, 1 - wear) / per_second if per_second else None
