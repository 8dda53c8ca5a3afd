"""The keep rules. Each picks from a pool of checkpoints, and a tier keeps the union of the picks.

The same rule tells what a tier keeps, from its own copies, and what it takes, from those and what
it is offered. So that nothing is fetched only to be deleted, a pick must also be the pick of any
smaller pool that contains it.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from typing import ClassVar, Protocol

from tierctl.policies.schema import Best, Keep
from tierctl.policies.units import Interval, spell_duration
from tierctl.tiers.manifest import Manifest
from tierctl.tiers.marks import Marks

Pick = tuple[Manifest, str]
"""A checkpoint, and the reason to keep it."""


@dataclass(frozen=True)
class Pool:
    checkpoints: Sequence[Manifest]
    """Oldest first."""
    own: Container[str]
    """Those that the tier has already."""
    live: Container[str]
    marks: Marks
    zone: tzinfo
    now: datetime

    def value(self, checkpoint: Manifest, metric: str) -> float | None:
        return checkpoint.step if metric == "step" else self.marks.metrics(checkpoint).get(metric)


class Rule(Protocol):
    passes_every: ClassVar[bool]
    """Whether the rule picks from all checkpoints, whatever the tier's `every`."""

    def pick(self, pool: Pool) -> Iterable[Pick]: ...


@dataclass(frozen=True)
class Everything:
    passes_every: ClassVar[bool] = False

    def pick(self, pool: Pool) -> Iterator[Pick]:
        return ((checkpoint, "no keep rule") for checkpoint in pool.checkpoints)


@dataclass(frozen=True)
class Last:
    passes_every: ClassVar[bool] = False
    count: int

    def pick(self, pool: Pool) -> Iterator[Pick]:
        live = [checkpoint for checkpoint in pool.checkpoints if checkpoint.id in pool.live]
        return ((checkpoint, f"last {self.count}") for checkpoint in live[-self.count :])


_PERIODS: dict[str, Callable[[datetime], tuple[float, str]]] = {
    # The hour that comes twice when the clocks go back is two periods.
    "hourly": lambda t: (
        t.replace(minute=0, second=0, microsecond=0).timestamp(),
        f"{t.date()} {t.hour:02}h",
    ),
    "daily": lambda t: (t.toordinal(), str(t.date())),
    "weekly": lambda t: (t.toordinal() - t.weekday(), "{}-W{:02}".format(*t.isocalendar())),
    "monthly": lambda t: (t.year * 12 + t.month, f"{t.year}-{t.month:02}"),
}


@dataclass(frozen=True)
class Calendar:
    """One checkpoint of each of the latest periods that have any. A live copy settles its period."""

    passes_every: ClassVar[bool] = False
    period: str
    count: int

    def pick(self, pool: Pool) -> Iterator[Pick]:
        period_of = _PERIODS[self.period]
        by_preference = sorted(pool.checkpoints, key=lambda c: (c.id in pool.live, c.id in pool.own))
        chosen = {
            period_of(checkpoint.time.astimezone(pool.zone)): checkpoint for checkpoint in by_preference
        }
        return ((chosen[period], f"{self.period} {period[1]}") for period in sorted(chosen)[-self.count :])


@dataclass(frozen=True)
class Within:
    """Back from the newest checkpoint and not from now, so that a stopped run does not drain away."""

    passes_every: ClassVar[bool] = False
    seconds: float

    def pick(self, pool: Pool) -> Iterator[Pick]:
        reason = f"within {spell_duration(self.seconds)}"
        for checkpoint in pool.checkpoints:
            if pool.checkpoints[-1].time - checkpoint.time <= timedelta(seconds=self.seconds):
                yield checkpoint, reason


@dataclass(frozen=True)
class BestOf:
    passes_every: ClassVar[bool] = True
    best: Best

    def pick(self, pool: Pool) -> Iterator[Pick]:
        metric, wait = self.best.metric, self.best.wait
        sign = 1 if self.best.mode == "min" else -1
        scored = []
        for checkpoint in pool.checkpoints:
            value = pool.value(checkpoint, metric)
            if value is None and wait and pool.now - checkpoint.time < timedelta(seconds=wait):
                yield checkpoint, f"awaits {metric}"
            elif value is not None and math.isfinite(value):
                scored.append((sign * value, checkpoint.id not in pool.live, checkpoint.position, checkpoint))
        for *_, checkpoint in sorted(scored)[: self.best.count]:
            yield checkpoint, f"best {metric}"


@dataclass(frozen=True)
class Milestones:
    """The first checkpoint at or past each multiple."""

    passes_every: ClassVar[bool] = True
    metric: str
    spacing: int

    def pick(self, pool: Pool) -> Iterator[Pick]:
        first: dict[int, Manifest] = {}
        for checkpoint in sorted(pool.checkpoints, key=lambda c: c.id not in pool.live):
            value = pool.value(checkpoint, self.metric)
            if value is not None and math.isfinite(value) and value >= self.spacing:
                first.setdefault(int(value // self.spacing), checkpoint)
        return ((c, f"milestone {self.metric} {multiple * self.spacing}") for multiple, c in first.items())


def rules_of(keep: Keep | None) -> list[Rule]:
    if keep is None:
        return [Everything()]
    rules: list[Rule] = [Last(keep.last)] if keep.last else []
    rules += [Calendar(period, count) for period in _PERIODS if (count := getattr(keep, period))]
    rules += [Within(keep.within)] if keep.within else []
    rules += [BestOf(best) for best in keep.best]
    rules += [Milestones(metric, spacing) for metric, spacing in keep.milestones.items()]
    return rules


def thin(pool: Pool, every: Interval | None) -> set[str]:
    """What a tier with this `every` is offered: one checkpoint of each interval, the first if it has none."""
    if every is None:
        return {checkpoint.id for checkpoint in pool.checkpoints}

    def interval(checkpoint: Manifest) -> float:
        if every.seconds is None:
            return checkpoint.step // (every.steps or 1)
        # Intervals of an hour or less ignore daylight saving, which would merge two of them.
        offset = checkpoint.time.astimezone(pool.zone).utcoffset() or timedelta()
        shift = offset.total_seconds() if every.seconds > 3600 else offset.total_seconds() % 3600
        return (checkpoint.time.timestamp() + shift) // every.seconds

    first: dict[float, str] = {}
    for checkpoint in sorted(pool.checkpoints, key=lambda c: (c.id not in pool.live, c.id not in pool.own)):
        first.setdefault(interval(checkpoint), checkpoint.id)
    return set(first.values())
