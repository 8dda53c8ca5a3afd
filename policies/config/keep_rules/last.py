"""The keep rule `last`."""

from collections.abc import Iterator

from tierctl.policies.config.fields import Count
from tierctl.policies.config.keep_rules.rule import Estimate, KeepCandidates, KeepRule, Pick, SaveRates


class Last(KeepRule[int]):
    """Keeps the newest checkpoints of the live line."""

    key = "last"
    setting = Count | None
    description = "Keeps the newest N checkpoints of the live line."
    keeps_recent = True

    def pick(self, candidates: KeepCandidates) -> Iterator[Pick]:
        live = [checkpoint for checkpoint in candidates.checkpoints if checkpoint.id in candidates.live]
        return ((checkpoint, f"last {self.value}") for checkpoint in live[-self.value :])

    def estimate(self, rates: SaveRates) -> Iterator[Estimate]:
        yield Estimate("newest", self.value)
