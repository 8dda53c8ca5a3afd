"""Sets up and checks the simulations of `tierctl simulate`. Each has one policy and one save interval."""

from typing import Any, NamedTuple

from tierctl.errors import UsageError
from tierctl.policies.capacity.scenario import DAY, FailureModel, Scenario, Timing
from tierctl.policies.capacity.simulate.simulation import Outcome
from tierctl.policies.capacity.sizing import omissions
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import parse_interval
from tierctl.tools import options

_MAX_SAVES = 200_000


class Simulation(NamedTuple):
    """A finished simulation."""

    path: str
    """The path of its policy, without any password."""
    timing: Timing
    outcome: Outcome


def with_interval(every: str | None, policy: Policy, scenario: Scenario, *, knows_steps: bool) -> Timing:
    """Returns the policy's timing with `every` as the save interval. None keeps the policy's interval."""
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


def require_feasible(timing: Timing, failure_model: FailureModel) -> None:
    """Raises UsageError for a simulation that would take too long, or whose inputs are absurd."""
    between_outages = (failure_model.tier_mtbf or DAY) + failure_model.outage
    shortest = min(timing.interval + timing.stall, timing.mtbf or DAY, between_outages)
    if (timing.scenario.days or 0) * DAY / shortest > _MAX_SAVES:
        raise UsageError(f"that is more than {_MAX_SAVES:,} saves or failures; simulate fewer --days")
    if max(max(timing.write(tier), timing.restore(tier)) for tier in timing.policy.tiers) > 365 * DAY:
        raise UsageError("one copy would take more than a year; check the checkpoint's size and the rates")


def caveats(timing: Timing) -> list[str]:
    """Returns the reasons why the outcome may mislead."""
    found = list(omissions(timing))
    if not timing.mtbf:
        found.append("the job never fails, since neither --mtbf nor save.mtbf is given")
    assumed = ", ".join(
        f'"{tier.name}"' for tier in timing.policy.tiers if timing.speed(tier).basis == "assumed"
    )
    if assumed:
        found.append(f'the speed of {assumed} is assumed, as "tierctl size" shows; give --rate or --bench')
    return found
