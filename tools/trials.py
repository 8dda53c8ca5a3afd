"""A trial of `simulate` is one policy with one interval. This sets it up, and says what it is worth."""

from typing import Any, NamedTuple

from tierctl.errors import UsageError
from tierctl.policies.capacity.scenario import DAY, Scenario, Timing
from tierctl.policies.capacity.simulate.play import Hazards, Outcome
from tierctl.policies.capacity.sizing import omissions
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import parse_interval
from tierctl.tools import options

_MOST_SAVES = 200_000


class Trial(NamedTuple):
    path: str
    """Of its policy, fit to be shown."""
    timing: Timing
    outcome: Outcome


def saving_every(every: str | None, policy: Policy, scenario: Scenario, *, knows_steps: bool) -> Timing:
    """With no `every`, the policy keeps its own."""
    changes: dict[str, Any] = {"mtbf": scenario.mtbf or policy.save.mtbf}
    if every is not None and every.strip().lower() == "auto":
        if not changes["mtbf"]:
            raise UsageError("--every auto needs --mtbf")
        changes["every"] = "auto"
    elif every is not None:
        changes["every"] = options.parsed("--every", every, parse_interval)
        if changes["every"].steps and not knows_steps:
            raise UsageError("--every counts in steps; say how long one takes, like --step-time 10s")
    save = policy.save.model_copy(update=changes)
    return Timing(policy.model_copy(update={"save": save}), scenario)


def require_playable(timing: Timing, hazards: Hazards) -> None:
    shortest = min(
        timing.interval + timing.stall, timing.mtbf or DAY, (hazards.tier_mtbf or DAY) + hazards.outage
    )
    if (timing.scenario.days or 0) * DAY / shortest > _MOST_SAVES:
        raise UsageError(f"that is more than {_MOST_SAVES:,} saves or failures; simulate fewer --days")
    if max(max(timing.write(tier), timing.restore(tier)) for tier in timing.policy.tiers) > 365 * DAY:
        raise UsageError("one copy would take more than a year; check the checkpoint's size and the rates")


def doubts(timing: Timing) -> list[str]:
    """Where the outcome may mislead."""
    found = list(omissions(timing))
    if not timing.mtbf:
        found.append("the job never fails, since neither --mtbf nor save.mtbf is given")
    if assumed := [f'"{tier.name}"' for tier in timing.policy.tiers if timing.speed(tier).basis == "assumed"]:
        found.append(
            f'the speed of {", ".join(assumed)} is assumed, as "tierctl size" shows; give --rate or --bench'
        )
    return found
