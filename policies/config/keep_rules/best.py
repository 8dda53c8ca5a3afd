"""The keep rule `best`."""

import heapq
import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tierctl.policies.config.fields import Count, Duration, Section, as_list, one_of
from tierctl.policies.config.keep_rules.rule import (
    Estimate,
    KeepCandidates,
    KeepRule,
    Metric,
    Pick,
    SaveRates,
)


class Best(Section):
    """One entry of `keep.best`."""

    metric: str = Field(min_length=1, description="A name from save(metrics=...) or tierctl annotate.")
    mode: Annotated[Literal["min", "max"], one_of("min", "max")] = Field(
        description="Whether the lowest or the highest value is best."
    )
    count: Count = Field(default=1, description="How many to keep.")
    wait: Duration | None = Field(
        default=None, description="Also keep each checkpoint that has no value yet, until it is this old."
    )


class BestOf(KeepRule[tuple[Best, ...]]):
    """Keeps the best checkpoints overall, and the best of the live line, which a trainer loads at its end.

    In a tie the live checkpoint wins, and then the older.
    """

    key = "best"
    setting = Annotated[tuple[Best, ...], BeforeValidator(as_list)]
    unset = ()
    description = "The best by a metric, or a list of such rules."
    ignores_every = True

    def pick(self, candidates: KeepCandidates) -> Iterator[Pick]:
        for best in self.value:
            wait = timedelta(seconds=best.wait or 0)
            sign = 1 if best.mode == "min" else -1
            scored = []
            for index, value in enumerate(candidates.values(best.metric)):
                checkpoint = candidates.checkpoints[index]
                if value is None and wait and candidates.now - checkpoint.time < wait:
                    yield checkpoint, f"awaits {best.metric}"
                elif value is not None and -math.inf < value < math.inf:
                    scored.append((sign * value, checkpoint.id not in candidates.live, index))
            overall = heapq.nsmallest(best.count, scored)
            live = heapq.nsmallest(best.count, (entry for entry in scored if not entry[1]))
            for *_, index in dict.fromkeys([*overall, *live]):
                yield candidates.checkpoints[index], f"best {best.metric}"

    def estimate(self, rates: SaveRates) -> Iterator[Estimate]:
        for best in self.value:
            yield Estimate("scattered", best.count + (best.wait or 0) / rates.between_saves)

    def metrics(self) -> list[Metric]:
        return [Metric(best.metric, best.mode) for best in self.value]
