"""Estimates by arithmetic how many copies a tier takes and keeps. Pins and failures are not counted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tierctl.policies.capacity.scenario import DAY, Timing
from tierctl.policies.config.keep_rules.rule import Estimate, KeepRule, SaveRates
from tierctl.policies.config.schema import TierPolicy


@dataclass(frozen=True)
class CopyCounts:
    """The numbers of copies for one tier, from the estimates of its keep rules. Times are in seconds."""

    timing: Timing
    tier: TierPolicy
    of_weights: bool = False
    """Whether it counts the weights, with or without their checkpoints, in place of whole checkpoints."""

    @property
    def is_filled(self) -> bool:
        """Whether the tier gets copies without a user's command."""
        tiers, committing = self.timing.policy.tiers, self.timing.committing
        if self._keeps_none and not self.timing.gets_whole(self.tier):
            return False
        return self.tier is committing or (
            self.tier.promote != "manual" and tiers.index(self.tier) > tiers.index(committing)
        )

    @property
    def gap(self) -> float:
        """The time between two copies that the tier takes, if every save were a new best."""
        return self._gap(with_scattered=True)

    @property
    def longest_gap(self) -> float:
        """The time between two copies that the tier takes, if no save is a new best."""
        return self._gap(with_scattered=False)

    def _gap(self, *, with_scattered: bool) -> float:
        interval = self.timing.interval
        if not self.is_filled:
            return math.inf
        if self.tier is self.timing.committing or self._is_spill_tier:
            return interval
        spacings = {"newest": self._offered, "scattered": interval if with_scattered else math.inf}
        relayed = self.timing.relayed_by(self.tier) if self.tier.takes_only_weights else []
        shortest = min((replace(self, tier=later).gap for later in relayed), default=math.inf)
        for estimate in self._estimates:
            # The nightly job finds no more checkpoints to copy than the rule keeps.
            nightly = DAY / estimate.copies if self.tier.promote == "nightly" else 0
            shortest = min(shortest, max(spacings.get(estimate.pattern, estimate.seconds), nightly))
        return shortest

    @property
    def staleness(self) -> float:
        """How far the tier's newest copy can be behind. Rules and nightly jobs pick only from past saves."""
        timing = self.timing
        source = timing.source(self.tier)
        gap = self.longest_gap
        between = gap + timing.interval if gap > timing.interval else gap
        if source and self.tier.promote == "nightly":
            return max(gap, DAY) + replace(self, tier=source).staleness + timing.write(self.tier)
        is_behind = source and timing.write(self.tier) > gap
        return between + timing.arrival(self.tier) + (timing.write(self.tier) if is_behind else 0)

    def kept(self, seconds: float) -> float:
        """The most copies that the rules keep in a run of that length. It is infinite if they keep adding."""
        taken = 0 if self._keeps_none else self.taken(seconds)
        if self.tier.rules is None or not self.is_filled:
            return taken
        count = self._recent
        span = (count - 1) * self._offered
        estimates = sorted(self._estimates, key=lambda estimate: estimate.seconds)
        for whole, covered in self._picked_apart():
            estimates.remove(whole)
            count += max(0, min(whole.copies, _periods_in(seconds, whole.seconds)) - covered)
        for pattern, copies, period in estimates:
            if pattern == "periodic":
                covered = span // period + 1  # A finer rule already keeps a copy in these periods.
                count += max(0, min(copies, _periods_in(seconds, period)) - covered)
                span = max(span, (copies - 2) * period)
            elif pattern == "scattered":
                count += math.ceil(copies)
            elif pattern == "permanent":
                count += _periods_in(seconds, period) - 1
        return min(count, taken)

    def taken(self, seconds: float) -> float:
        """How many copies the tier takes in a run of that length, including the job's last checkpoint."""
        return _periods_in(seconds, self.gap) + (self.gap > self.timing.interval) if self.is_filled else 0

    def peak(self, seconds: float) -> float:
        """`kept`, plus the copies held for later tiers and the one that is being written."""
        return min(self.kept(seconds) + self._held + 1, self.taken(seconds))

    @property
    def backlog(self) -> float:
        """How many more copies the tier may hold for each further day without the nightly job."""
        gaps = (replace(self, tier=later).gap for later in self.timing.relayed_by(self.tier))
        return math.ceil(DAY / min(gaps, default=math.inf)) if self.tier.rules else 0

    @property
    def _is_spill_tier(self) -> bool:
        """Whether each save must first move an earlier one to this tier, since memory has no free slot."""
        timing = self.timing
        first, *lower = timing.policy.training_tiers
        if not (first.is_memory and self.tier in lower[:1]):
            return False
        slots = replace(self, tier=first, of_weights=False)._recent + 1
        return timing.capacity(first) < slots * timing.footprint(first)

    @property
    def _offered(self) -> float:
        """The time between two checkpoints that the tier is offered."""
        timing, source = self.timing, self.timing.source(self.tier)
        relay = source.every if source and self.tier.promote == "nightly" else None
        limits = () if self.tier is timing.committing else (self.tier.every, relay)
        return max([timing.interval, *(timing.seconds(every) for every in limits if every)])

    @property
    def _recent(self) -> float:
        """How many of the newest checkpoints the tier keeps. It keeps one, unless it takes only weights."""
        newest = (estimate.copies for estimate in self._estimates if estimate.pattern == "newest")
        return max([0 if self._keeps_none else 1, *newest])

    def _picked_apart(self) -> Iterator[tuple[Estimate, float]]:
        """The periodic rules of `keep` whose picks may differ from those of a finer `keep_weights`.

        Each comes with the number of its periods in which the finest such rule keeps all that the tier takes.
        """
        rules = self.tier.keep_weights.rules if self.of_weights and self.tier.keep_weights else []
        own = [each for each in self._estimate(rules) if each.pattern in ("newest", "periodic")]
        if finest := min(own, key=lambda estimate: estimate.seconds, default=None):
            span = (finest.copies - 1) * (finest.seconds or self._offered)
            for whole in self._estimate(self.tier.keep_rules):
                if whole.pattern == "periodic" and whole.seconds >= finest.seconds:
                    yield whole, span // whole.seconds

    @property
    def _keeps_none(self) -> bool:
        return self.tier.takes_only_weights and not self.of_weights

    @cached_property
    def _estimates(self) -> list[Estimate]:
        return self._estimate(self.tier.all_keep_rules if self.of_weights else self.tier.keep_rules)

    def _estimate(self, rules: list[KeepRule[Any]]) -> list[Estimate]:
        scenario = self.timing.scenario
        per_step = {**scenario.per_step, "step": 1}
        rates = SaveRates(self.timing.interval, self._offered, scenario.step_time, per_step)
        return [estimate for rule in rules for estimate in rule.estimate(rates)]

    @property
    def _held(self) -> float:
        """The copies held beyond the recent ones: a day's for the nightly job, and one being read."""
        most = 0.0
        for later in self.timing.policy.tiers:
            gap = replace(self, tier=later).gap
            if self.timing.source(later) is not self.tier or gap == math.inf:
                continue
            reach = self._recent * self._offered
            is_nightly = later.promote == "nightly"
            waiting = math.ceil(DAY / gap) - min(self._recent, 1 + reach // gap) if is_nightly else 0
            is_slow = self.timing.write(later) + is_nightly * self._offered > reach
            most = max(most, max(0, waiting) + is_slow)
        return most


def _periods_in(seconds: float, period: float) -> float:
    """The most periods that a run of `seconds` can overlap."""
    if period == math.inf:
        return 1
    return math.inf if seconds == math.inf else math.ceil(seconds / period) + 1
