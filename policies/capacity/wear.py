"""How fast a run uses up a drive. A wear of 1 is the drive's rated life."""

import statistics
from collections.abc import Iterable
from datetime import datetime
from itertools import pairwise


def typical_gap(times: Iterable[datetime]) -> float | None:
    """In seconds. The median, so that a pause between two jobs does not count."""
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(sorted(set(times)))]
    return statistics.median(gaps) if gaps else None


def wear_per_second(wear: float, written: int, rate: float) -> float | None:
    """If each byte costs what the drive's own bytes have cost it so far. None before its first percent."""
    return rate * wear / written if wear and written else None


def projected_wear(wear: float, per_second: float, seconds: float) -> float:
    return wear + per_second * max(0, seconds)


def life_left(wear: float, per_second: float) -> float | None:
    """In seconds; None if nothing wears the drive."""
    return max(0, 1 - wear) / per_second if per_second else None
