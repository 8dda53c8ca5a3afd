"""When a save is due."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tierctl.policies.config.schema import Policy, Save, TierPolicy
from tierctl.policies.config.units import Interval

RECENT_SAVES = 5


def daly(cost: float, mtbf: float) -> float:
    """The interval at which saving and redoing lost work take the least time together, to first order."""
    return math.sqrt(2 * cost * mtbf)


def observed_mtbf(seconds: float, failures: int) -> float | None:
    return seconds / failures if failures else None


def typical(stalls: Sequence[float]) -> float | None:
    """So that a job's first save, which may have to get its memory, soon stops counting."""
    return statistics.median_low(stalls) if stalls else None


def auto_interval(save: Save, cost: float | None, drain: float = 0) -> float:
    """Until a save has shown its cost, the shortest that is allowed."""
    best = daly(cost, save.mtbf) if cost and save.mtbf else 0
    return min(max(best, drain, save.min_interval), save.max_interval)


def pacing_tiers(policy: Policy) -> list[TierPolicy]:
    """Those that take every checkpoint, and so fall behind if saves come faster than they write."""
    return [
        tier
        for tier in policy.tiers
        if tier.promote == "auto"
        and not tier.every
        and (not tier.rules or tier.rules.last or tier.rules.within)
    ]


@dataclass
class Cadence:
    """A save that is due stays due until it is made. Times are monotonic seconds."""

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
