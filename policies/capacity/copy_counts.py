"""How many copies a tier's rules take and keep, by arithmetic. Pins and failures come on top."""

import math
from dataclasses import dataclass

from tierctl.policies.capacity.scenario import DAY, Timing
from tierctl.policies.config.schema import TierPolicy

_PERIODS = {"hourly": 3600.0, "daily": DAY, "weekly": 7 * DAY, "monthly": 30.44 * DAY}


@dataclass(frozen=True)
class CopyCounts:
    timing: Timing
    tier: TierPolicy

    @property
    def is_filled(self) -> bool:
        tiers, committing = self.timing.policy.tiers, self.timing.committing
        return self.tier is committing or (
            self.tier.promote != "manual" and tiers.index(self.tier) > tiers.index(committing)
        )

    @property
    def gap(self) -> float:
        """Between two copies that it takes. `best` counts as if every checkpoint were a new best."""
        return self._gap(with_best=True)

    def _gap(self, *, with_best: bool) -> float:
        keep, interval = self.tier.rules, self.timing.interval
        if not self.is_filled:
            return math.inf
        if self.tier is self.timing.committing or self._is_refuge:
            return interval
        if keep is None:
            return self._offered
        # Each rule's spacing, and how many of its picks can be waiting when the nightly job comes.
        rules: list[tuple[float, float]] = [*self._calendar, *((gap, math.inf) for gap in self._milestones)]
        rules += [(self._offered, self._recent)] if keep.last or keep.within else []
        rules += [(interval, best.count + (best.wait or 0) / interval) for best in keep.best if with_best]
        is_nightly = self.tier.promote == "nightly"
        return min((max(gap, DAY / count) if is_nightly else gap for gap, count in rules), default=math.inf)

    @property
    def staleness(self) -> float:
        """The most that its newest copy is behind. A rule or a night can only pick from the saves so far."""
        timing, source, gap = self.timing, self.timing.source(self.tier), self._gap(with_best=False)
        between = gap + timing.interval if gap > timing.interval else gap
        if source and self.tier.promote == "nightly":
            return max(gap, DAY) + CopyCounts(timing, source).staleness + timing.write(self.tier)
        is_behind = source and timing.write(self.tier) > gap
        return between + timing.arrival(self.tier) + (timing.write(self.tier) if is_behind else 0)

    def kept(self, seconds: float) -> float:
        """The most that the rules keep within so long a run; infinite if they never stop adding."""
        keep, taken = self.tier.rules, self.taken(seconds)
        if keep is None or not self.is_filled:
            return taken
        count = self._recent
        span = (count - 1) * self._offered
        for period, wanted in self._calendar:  # A period that a finer rule reaches into has its copy.
            reached = span // period + 1
            count += max(0, min(wanted, _times(seconds, period)) - reached)
            span = max(span, (wanted - 2) * period)
        count += sum(best.count + math.ceil((best.wait or 0) / self.timing.interval) for best in keep.best)
        count += sum(_times(seconds, gap) - 1 for gap in self._milestones)
        return min(count, taken)

    def taken(self, seconds: float) -> float:
        """With the job's last checkpoint."""
        return _times(seconds, self.gap) + (self.gap > self.timing.interval) if self.is_filled else 0

    def peak(self, seconds: float) -> float:
        """With what it holds for later tiers, and the copy that is being written."""
        return min(self.kept(seconds) + self._held + 1, self.taken(seconds))

    @property
    def backlog(self) -> float:
        """How many more it may hold for each day that awaits the nightly job, as the first day does."""
        later = (
            t
            for t in self.timing.policy.tiers
            if t.promote == "nightly" and self.timing.source(t) is self.tier
        )
        return (
            max((math.ceil(DAY / CopyCounts(self.timing, tier).gap) for tier in later), default=0)
            if self.tier.rules
            else 0
        )

    @property
    def _is_refuge(self) -> bool:
        """Whether each save must first move the one before it here, since memory holds only one."""
        timing, (first, *lower) = self.timing, self.timing.policy.training_tiers
        is_tight = first.is_memory and timing.capacity(first) < 2 * timing.footprint(first)
        return is_tight and self.tier in lower[:1]

    @property
    def _offered(self) -> float:
        timing, source = self.timing, self.timing.source(self.tier)
        relay = source.every if source and self.tier.promote == "nightly" else None
        limits = () if self.tier is timing.committing else (self.tier.every, relay)
        return max([timing.interval, *(timing.seconds(every) for every in limits if every)])

    @property
    def _recent(self) -> float:
        """How many of the newest it keeps."""
        keep = self.tier.rules
        return max(keep.last or 1, (keep.within or 0) // self._offered + 1) if keep else math.inf

    @property
    def _calendar(self) -> list[tuple[float, int]]:
        counts = ((period, getattr(self.tier.rules, name, None)) for name, period in _PERIODS.items())
        return [(max(period, self._offered), count) for period, count in counts if count]

    @property
    def _milestones(self) -> list[float]:
        scenario, milestones = self.timing.scenario, self.tier.rules.milestones if self.tier.rules else {}
        growth = {**scenario.per_step, "step": 1}
        gaps = (
            spacing / growth[name] * scenario.step_time
            for name, spacing in milestones.items()
            if name in growth
        )
        return [max(gap, self.timing.interval) for gap in gaps]

    @property
    def _held(self) -> float:
        """Beyond the recent ones: a day's worth for the nightly job, and one that is slow to be read."""
        most = 0.0
        for later in self.timing.policy.tiers:
            gap = CopyCounts(self.timing, later).gap
            if self.timing.source(later) is not self.tier or gap == math.inf:
                continue
            reach, is_nightly = self._recent * self._offered, later.promote == "nightly"
            waiting = math.ceil(DAY / gap) - min(self._recent, 1 + reach // gap) if is_nightly else 0
            is_slow = self.timing.write(later) + is_nightly * self._offered > reach
            most = max(most, max(0, waiting) + is_slow)
        return most


def _times(seconds: float, period: float) -> float:
    """How many periods a run can touch."""
    if period == math.inf:
        return 1
    return math.inf if seconds == math.inf else math.ceil(seconds / period) + 1
