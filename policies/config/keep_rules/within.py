"""The keep rule `within`."""

from collections.abc import Iterator
from datetime import timedelta

from tierctl.policies.config.fields import Duration
from tierctl.policies.config.keep_rules.rule import Estimate, KeepCandidates, KeepRule, Pick, SaveRates
from tierctl.policies.config.units import spell_duration


class Within(KeepRule[float]):
    """Keeps every checkpoint that is at most `value` seconds older than the newest one.

    Age is not counted from now, because a stopped run would then lose all its checkpoints.
    """

    key = "within"
    setting = Duration | None
    description = "Everything up to that much older than the newest checkpoint."
    keeps_recent = True

    def pick(self, candidates: KeepCandidates) -> Iterator[Pick]:
        reason = f"within {spell_duration(self.value)}"
        span = timedelta(seconds=self.value)
        return (
            (c, reason) for c in candidates.checkpoints if candidates.checkpoints[-1].time - c.time <= span
        )

    def estimate(self, rates: SaveRates) -> Iterator[Estimate]:
        yield Estimate("newest", self.value // rates.between_offers + 1)
