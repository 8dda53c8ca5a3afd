"""The keep rule `milestones`."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator

from tierctl.policies.config.fields import Count, Invalid
from tierctl.policies.config.keep_rules.rule import (
    Estimate,
    KeepCandidates,
    KeepRule,
    Metric,
    Pick,
    SaveRates,
)
from tierctl.tiers.format.manifest import Manifest


def _refuse_misspelt_step(spacings: dict[str, int]) -> dict[str, int]:
    """Refuses a misspelling of "step", which would be read as a metric, so that the rule kept nothing."""
    for name in spacings:
        if name != "step" and name.lower() in ("step", "steps"):
            raise Invalid(f'unknown key "{name}"; did you mean "step"?', name)
    return spacings


class Milestones(KeepRule[dict[str, int]]):
    """Keeps the first checkpoint at or past each multiple of a counter. A live checkpoint is preferred."""

    key = "milestones"
    setting = Annotated[dict[str, Count], AfterValidator(_refuse_misspelt_step)]
    unset: ClassVar[Any] = {}
    description = "The first checkpoint at or past each multiple: {step: 1000} or {tokens: 10B}."
    example = "{step: 1000}"
    ignores_every = True

    def pick(self, candidates: KeepCandidates) -> Iterator[Pick]:
        live = candidates.live
        for metric, spacing in self.value.items():
            first: dict[int, Manifest] = {}
            for checkpoint, value in zip(candidates.checkpoints, candidates.values(metric), strict=True):
                if value is not None and spacing <= value < math.inf:
                    multiple = int(value) // spacing
                    if first.setdefault(multiple, checkpoint).id not in live and checkpoint.id in live:
                        first[multiple] = checkpoint
            yield from ((c, f"milestone {metric} {multiple * spacing}") for multiple, c in first.items())

    def estimate(self, rates: SaveRates) -> Iterator[Estimate]:
        for metric, spacing in self.value.items():
            if metric in rates.per_step:
                seconds = spacing / rates.per_step[metric] * rates.step_time
                yield Estimate("permanent", seconds=max(seconds, rates.between_saves))

    def metrics(self) -> list[Metric]:
        return [Metric(name, "counter") for name in self.value]
