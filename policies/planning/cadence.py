"""Decides when a save is due, and computes the interval of `every: auto`."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

from tierctl.policies.config.schema import Policy, Save, TierPolicy
from tierctl.policies.config.units import Interval

RECENT_SAVES = 5


def daly(cost: float, mtbf: float) -> float:
    """Daly's first-order optimum: the interval that minimises the time spent on saves plus lost work."""
    return math.sqrt(2 * cost * mtbf)


def observed_mtbf(seconds: float, failures: int) -> float | None:
    return seconds / failures if failures else None


def typical(stalls: Sequence[float]) -> float | None:
    """The median stall, so that a job's first save, which may allocate memory, does not skew the result."""
    return statistics.median_low(stalls) if stalls else None


def auto_interval(save: Save, cost: float | None, drain: float = 0) -> float:
    """The interval of `every: auto`, in seconds. Until `cost` is known, it is the shortest allowed.

    `drain` is the time that a save takes to reach the `pacing_tiers`.
    """
    best = daly(cost, save.mtbf) if cost and save.mtbf else 0
    return min(max(best, drain, save.min_interval), save.max_interval)


def pacing_tiers(policy: Policy) -> list[TierPolicy]:
    """The tiers that take every checkpoint, and so fall behind if saves come faster than they write."""
    unthinned = (tier for tier in policy.tiers if tier.promote == "auto" and not tier.every)
    return [tier for tier in unthinned if any(rule.keeps_recent for rule in tier.keep_rules)]


def interval_of(every: Interval, step: int, time: datetime, zone: tzinfo) -> float:
    """Numbers the interval of a tier's `every` in which a checkpoint was saved."""
    if every.seconds is None:
        return step // (every.steps or 1)
    # Intervals of an hour or less ignore daylight saving, which would merge two of them.
    offset = time.astimezone(zone).utcoffset() or timedelta()
    shift = offset.total_seconds() if every.seconds > 3600 else offset.total_seconds() % 3600
    return (time.timestamp() + shift) // every.seconds


@dataclass
class Cadence:
    """Tracks whether a save is due. A save stays due until `reset`. Times are monotonic seconds."""

    every: Interval
    since_time: float
    since_step: int | None = None

    def is_due(self, step: int, now: float) -> bool:
        if self.every.seconds is not None:
            return now - self.since_time >= self.every.seconds
        if self.since_step is None or step < self.since_step:
            self.since_step = max(0, step - 1)
        steps = self.every.steps or 1
        return step // steps > self.since_step // steps

    def reset(self, step: int | None, now: float) -> None:
        self.since_step, self.since_time = step, now
