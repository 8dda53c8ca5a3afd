"""Looks for a policy with more goodput, which saves to memory more often and keeps replicas there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tierctl.policies.capacity.goodput import expected_goodput
from tierctl.policies.capacity.scenario import FailureModel, Timing
from tierctl.policies.capacity.sizing import Margins, TierSize, capacity_problems, size_tier
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import spell_duration

_MINUTES = (240, 120, 60, 30, 20, 15, 10, 5, 3, 2, 1)
_WORTH_ADVISING = 0.005
_WORTH_ITS_COST = 0.001
"""The least gain in goodput for which to prefer replicas, or a shorter interval."""
_SPARE_MEMORY = 1.05
"""Room for the headers, and for nodes whose shares are above the mean."""


class Change(NamedTuple):
    """One line of the policy to add or replace."""

    tier: str | None
    """None for the section `save`."""
    key: str
    value: str | int | None
    """None if the line is to be removed."""


@dataclass(frozen=True)
class Advice:
    changes: list[Change]
    goodput: float
    tiers: list[TierSize]
    """What each tier needs after the changes."""


def better_policy(timing: Timing, failures: FailureModel, mtbf: float, margins: Margins) -> Advice | None:
    """The changes that gain most, if they are worth making. No lower tier is offered more checkpoints."""
    best = None
    for changes, changed in _candidates(timing):
        sizes = [size_tier(changed, tier, margins) for tier in changed.policy.tiers]
        memory, goodput = sizes[0], expected_goodput(changed, failures, mtbf)
        fits = memory.peak_bytes <= min(margins.flash.get(memory.name, math.inf), 1e18)
        is_better = best is None or goodput >= best.goodput + _WORTH_ITS_COST
        if fits and is_better and not any(capacity_problems(changed, memory)):
            best = Advice(changes, goodput, sizes)
    is_worth_it = best and best.goodput >= expected_goodput(timing, failures, mtbf) + _WORTH_ADVISING
    return best if is_worth_it else None


def _candidates(timing: Timing) -> Iterator[tuple[list[Change], Timing]]:
    """Yields changes with their outcomes, those that cost least first."""
    policy, scenario = timing.policy, timing.scenario
    first, added = policy.tiers[0], list[Change]()
    name = first.name
    if not first.is_memory:
        name = "host" if all(tier.name != "host" for tier in policy.tiers) else f"{first.name}-memory"
        added = [Change(name, "driver", "memory"), Change(name, "path", "/dev/shm/tierctl")]
    if not timing.committing.is_memory:  # A stall that was given or measured is that of a disk.
        scenario = replace(scenario, stall=None)
    has_replicas = first.is_memory and first.replicas > 1
    replication = [[], [Change(name, "replicas", 2)]] if scenario.nodes > 1 and not has_replicas else [[]]
    for replicas in replication:
        for seconds in (60.0 * minutes for minutes in _MINUTES):
            changes = [*_interval(timing, seconds), *added, *replicas]
            changed = Timing(with_changes(policy, changes), scenario)
            memory = changed.policy.tiers[0]
            if changed.replication(memory) > changed.interval / 2:
                continue  # Replicas must be complete well before the next save.
            changes += _capacity(changed)
            if scenario is timing.scenario and not changes:
                continue
            changes += _thinning(timing, seconds)
            yield changes, Timing(with_changes(policy, changes), scenario)


def _interval(timing: Timing, seconds: float) -> Iterator[Change]:
    save = timing.policy.save
    if save.every == "auto" or save.every.seconds != seconds:
        yield Change(None, "every", spell_duration(seconds))
    bounds = sorted(save.model_fields_set & {"min_interval", "max_interval"})
    yield from (Change(None, key, None) for key in bounds)


def _capacity(timing: Timing) -> Iterator[Change]:
    """Raises the memory tier's capacity to what it needs, or sets it if there is none."""
    memory = timing.policy.tiers[0]
    unlimited = replace(timing, policy=with_changes(timing.policy, [Change(memory.name, "capacity", None)]))
    peak = size_tier(unlimited, unlimited.policy.tiers[0], Margins()).peak_bytes
    if (memory.capacity or 0) < peak < math.inf:
        yield Change(memory.name, "capacity", f"{math.ceil(peak * _SPARE_MEMORY / 1e9)}GB")


def _thinning(timing: Timing, seconds: float) -> Iterator[Change]:
    """Keeps the tiers below memory at their present interval, when saves come every `seconds`."""
    every = timing.policy.save.every
    present = spell_duration(60.0 * math.ceil(timing.interval / 60)) if every == "auto" else str(every)
    for tier in timing.policy.tiers if seconds < timing.interval else ():
        is_thinned = tier.every and timing.seconds(tier.every) >= timing.interval
        if tier.promote == "auto" and not (tier.is_memory or is_thinned):
            yield Change(tier.name, "every", present)


def with_changes(policy: Policy, changes: list[Change]) -> Policy:
    """Applies changes. A tier that the policy lacks becomes its first."""
    data: dict[str, Any] = policy.as_data()
    for name, key, value in changes:
        if name and all(tier["name"] != name for tier in data["tiers"]):
            data["tiers"].insert(0, {"name": name})
        section = next(t for t in data["tiers"] if t["name"] == name) if name else data.setdefault("save", {})
        if value is None:
            section.pop(key, None)
        else:
            section[key] = value
    return Policy.model_validate(data)
