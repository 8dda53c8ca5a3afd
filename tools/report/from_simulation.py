"""Gathers a page's content from simulations."""

from tierctl.policies.capacity.scenario import DAY, FailureModel, Timing
from tierctl.policies.capacity.simulate.simulation import Outcome
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.config.units import format_duration, format_size
from tierctl.tiers.layout import checkpoint_of
from tierctl.tiers.util.urls import without_password
from tierctl.tools.render import count
from tierctl.tools.report import pages
from tierctl.tools.report.content import Checkpoint, Content, Figure, Notice, TierState, stall_figure
from tierctl.tools.simulations import Simulation, caveats


def as_page(simulations: list[Simulation], failure_model: FailureModel) -> str:
    """Returns the page about one simulation, or the comparison of several."""
    cases = [
        pages.Case(
            f"{path}, every {timing.policy.save.every}",
            outcome.goodput,
            _content(timing, failure_model, outcome),
        )
        for path, timing, outcome in simulations
    ]
    return pages.comparison(cases) if len(cases) > 1 else pages.single(cases[0].content)


def _content(timing: Timing, failure_model: FailureModel, outcome: Outcome) -> Content:
    policy, scenario, history = timing.policy, timing.scenario, outcome.history
    summary = [
        f"a simulation of {format_duration((scenario.days or 0) * DAY)}",
        f"{format_size(scenario.bytes)} a checkpoint",
        count(scenario.nodes, "node"),
        f"MTBF {format_duration(timing.mtbf)}" if timing.mtbf else None,
        f"seed {failure_model.seed}",
    ]
    every = format_duration(timing.interval) + " (auto)" * (policy.save.every == "auto")
    failures = ", ".join(f"{times:,} {kind}" for kind, times in outcome.failures.most_common())
    worst = f"{format_duration(outcome.worst_loss)} at worst"
    restores = count(outcome.restores.total(), "restore")
    return Content(
        policy=policy,
        history=history,
        nodes=scenario.nodes,
        summary=" · ".join(filter(None, summary)),
        figures=[
            Figure("Goodput", f"{outcome.goodput:.2%}", f"{format_duration(outcome.useful)} of useful work"),
            Figure("Work lost", format_duration(outcome.lost), worst),
            Figure("Restarting", format_duration(outcome.restarting), restores),
            Figure("Saves", f"{len(history.stalls):,}", f"every {every}"),
            stall_figure(history),
            Figure("Failures", f"{outcome.failures.total():,}", failures or "none"),
        ],
        notices=[Notice(f"Note: {caveat}.") for caveat in caveats(timing)],
        tiers={tier.name: _tier_state(tier, policy.run, outcome) for tier in policy.tiers},
        # A checkpoint's time is the start time of its first copy.
        checkpoints={
            checkpoint_of(stay.checkpoint): Checkpoint(stay.began) for stay in reversed(history.stays)
        },
    )


def _tier_state(tier: TierPolicy, run: str, outcome: Outcome) -> TierState:
    folder = f"{without_password(tier.path)}/{run}"
    if given_up := outcome.given_up[tier.name]:
        return TierState(folder, f"lost {given_up:,} to eviction", "bad")
    if tier.name in outcome.was_full:
        return TierState(folder, "was full", "doubtful")
    restores = outcome.restores[tier.name]
    return TierState(folder, f"served {count(restores, 'restore')}" if restores else "served no restore")
