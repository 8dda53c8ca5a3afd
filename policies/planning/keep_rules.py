"""The keep rules. Each picks from a pool of checkpoints, and a tier keeps the union of the picks.

The same rule tells what a tier keeps, from its own copies, and what it takes, from those and what
it is offered. So that nothing is fetched only to be deleted, a pick must also be the pick of any
smaller pool that contains it.
"""

import heapq
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from functools import cached_property, lru_cache
from typing import ClassVar, Protocol

from tierctl.policies.config.schema import Best, Keep
from tierctl.policies.config.units import Interval, spell_duration
from tierctl.tiers.format.manifest import Manifest, Metrics
from tierctl.tiers.format.marks import Marks

KEEPS_EVERYTHING = "the tier keeps everything"
NEWEST_DIVERGED = "newest diverged"
UNSEEN = "not seen by the job that went on"

Pick = tuple[Manifest, str]
"""A checkpoint, and the reason to keep it."""


@dataclass(frozen=True)
class KeepCandidates:
    checkpoints: Sequence[Manifest]
    """Oldest first."""
    own: Container[str]
    """Those that the tier has already."""
    live: Container[str]
    marks: Marks
    zone: tzinfo
    now: datetime
    near: Container[str] = ()
    """Those that the tier can take without a copy to another tier first."""

    def only(self, ids: Container[str]) -> "KeepCandidates":
        """These, and the tier's own."""
        return replace(self, checkpoints=[c for c in self.checkpoints if c.id in ids or c.id in self.own])

    def values(self, metric: str) -> Sequence[float | None]:
        """One for each checkpoint."""
        if metric == "step":
            return [checkpoint.step for checkpoint in self.checkpoints]
        return [metrics.get(metric) for metrics in self._metrics]

    def preference(self, checkpoint: Manifest) -> tuple[bool, bool, bool]:
        """Among checkpoints that would serve alike: the live one, and then the cheapest."""
        id = checkpoint.id
        return id in self.live, id in self.own, id not in self.own and id in self.near

    @cached_property
    def by_preference(self) -> list[Manifest]:
        """The most preferred come last, and among equals the newest."""
        return sorted(self.checkpoints, key=self.preference)

    @cached_property
    def local_times(self) -> list[datetime]:
        """In the order of `by_preference`."""
        return [checkpoint.time.astimezone(self.zone) for checkpoint in self.by_preference]

    @cached_property
    def _metrics(self) -> list[Metrics]:
        return list(map(self.marks.metrics, self.checkpoints))


class Rule(Protocol):
    passes_every: ClassVar[bool]
    """Whether the rule picks from all checkpoints, whatever the tier's `every`."""

    def pick(self, pool: KeepCandidates) -> Iterable[Pick]: ...


@dataclass(frozen=True)
class Everything:
    passes_every: ClassVar[bool] = False

    def pick(self, pool: KeepCandidates) -> Iterator[Pick]:
        return ((checkpoint, KEEPS_EVERYTHING) for checkpoint in pool.checkpoints)


@dataclass(frozen=True)
class Last:
    passes_every: ClassVar[bool] = False
    count: int

    def pick(self, pool: KeepCandidates) -> Iterator[Pick]:
        live = [checkpoint for checkpoint in pool.checkpoints if checkpoint.id in pool.live]
        return ((checkpoint, f"last {self.count}") for checkpoint in live[-self.count :])


_PERIODS: dict[str, tuple[Callable[[datetime], float], str]] = {
    # The hour that comes twice when the clocks go back is two periods.
    "hourly": (lambda t: int(t.timestamp()) - 60 * t.minute - t.second, "%Y-%m-%d %H:00 %Z"),
    "daily": (datetime.toordinal, "%Y-%m-%d"),
    "weekly": (lambda t: t.toordinal() - t.weekday(), "%G-W%V"),
    "monthly": (lambda t: 12 * t.year + t.month, "%Y-%m"),
}
"""For each kind of period, the number of the one that a local time lies in, and how to show it."""


@dataclass(frozen=True)
class Calendar:
    """One checkpoint of each of the latest periods that have any. A live copy settles its period."""

    passes_every: ClassVar[bool] = False
    period: str
    count: int

    def pick(self, pool: KeepCandidates) -> Iterator[Pick]:
        number, _ = _PERIODS[self.period]
        checkpoints, times = pool.by_preference, pool.local_times
        chosen = dict(zip(map(number, times), range(len(times)), strict=True))
        for period in sorted(chosen)[-self.count :]:
            checkpoint = checkpoints[chosen[period]]
            yield checkpoint, _name_period(self.period, checkpoint.time, pool.zone)


@lru_cache(4096)
def _name_period(period: str, time: datetime, zone: tzinfo) -> str:
    return f"{period} {time.astimezone(zone).strftime(_PERIODS[period][1])}"


@dataclass(frozen=True)
class Within:
    """Back from the newest checkpoint and not from now, so that a stopped run does not drain away."""

    passes_every: ClassVar[bool] = False
    seconds: float

    def pick(self, pool: KeepCandidates) -> Iterator[Pick]:
        reason, span = f"within {spell_duration(self.seconds)}", timedelta(seconds=self.seconds)
        return ((c, reason) for c in pool.checkpoints if pool.checkpoints[-1].time - c.time <= span)


@dataclass(frozen=True)
class BestOf:
    """The best of all, and the best of the live line, which a trainer loads at its end.

    A tie goes to the live checkpoint, and then to the older.
    """

    passes_every: ClassVar[bool] = True
    best: Best

    def pick(self, pool: KeepCandidates) -> Iterator[Pick]:
        metric, wait = self.best.metric, timedelta(seconds=self.best.wait or 0)
        sign = 1 if self.best.mode == "min" else -1
        scored = []
        for index, value in enumerate(pool.values(metric)):
            checkpoint = pool.checkpoints[index]
            if value is None and wait and pool.now - checkpoint.time < wait:
                yield checkpoint, f"awaits {metric}"
            elif value is not None and -math.inf < value < math.inf:
                scored.append((sign * value, checkpoint.id not in pool.live, index))
        overall = heapq.nsmallest(self.best.count, scored)
        live = heapq.nsmallest(self.best.count, (entry for entry in scored if not entry[1]))
        for *_, index in dict.fromkeys([*overall, *live]):
            yield pool.checkpoints[index], f"best {metric}"


@dataclass(frozen=True)
class Milestones:
    """The first checkpoint at or past each multiple."""

    passes_every: ClassVar[bool] = True
    metric: str
    spacing: int

    def pick(self, pool: KeepCandidates) -> Iterator[Pick]:
        first: dict[int, Manifest] = {}
        for checkpoint, value in zip(pool.checkpoints, pool.values(self.metric), strict=True):
            if value is not None and self.spacing <= value < math.inf:
                multiple = int(value) // self.spacing
                if first.setdefault(multiple, checkpoint).id not in pool.live and checkpoint.id in pool.live:
                    first[multiple] = checkpoint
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


def thin(pool: KeepCandidates, every: Interval | None) -> set[str]:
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

    preferred_first = sorted(pool.checkpoints, key=pool.preference, reverse=True)
    return set({interval(checkpoint): checkpoint.id for checkpoint in reversed(preferred_first)}.values())
