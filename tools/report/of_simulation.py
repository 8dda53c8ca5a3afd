"""The sheet of a simulated run."""

from collections.abc import Iterable

from tierctl.policies.capacity.scenario import DAY, Timing
from tierctl.policies.capacity.simulate.play import Hazards, Outcome
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.config.units import format_duration, format_size
from tierctl.tiers.util.urls import without_password
from tierctl.tools.render import count
from tierctl.tools.report import pages
from tierctl.tools.report.sheet import Checkpoint, Figure, Notice, Place, Sheet, stall_figure
from tierctl.tools.trials import Trial, doubts


def as_page(trials: list[Trial], hazards: Hazards) -> str:
    compared = [
        pages.Case(
            f"{path}, every {timing.policy.save.every}",
            outcome.goodput,
            sheet_of_simulation(timing, hazards, outcome, doubts(timing)),
        )
        for path, timing, outcome in trials
    ]
    return pages.comparison(compared) if compared[1:] else pages.single(compared[0].sheet)


def sheet_of_simulation(timing: Timing, hazards: Hazards, outcome: Outcome, doubts: Iterable[str]) -> Sheet:
    policy, scenario, history = timing.policy, timing.scenario, outcome.history
    summary = [
        f"a simulation of {format_duration((scenario.days or 0) * DAY)}",
        f"{format_size(scenario.bytes)} a checkpoint",
        count(scenario.nodes, "node"),
        f"MTBF {format_duration(timing.mtbf)}" if timing.mtbf else None,
        f"seed {hazards.seed}",
    ]
    every = format_duration(timing.interval) + " (auto)" * (policy.save.every == "auto")
    failures = ", ".join(f"{times:,} {kind}" for kind, times in outcome.failures.most_common())
    worst = f"{format_duration(outcome.worst_loss)} at worst"
    return Sheet(
        policy=policy,
        history=history,
        nodes=scenario.nodes,
        summary=" · ".join(filter(None, summary)),
        figures=[
            Figure("Goodput", f"{outcome.goodput:.2%}", f"{format_duration(outcome.useful)} of useful work"),
            Figure("Work lost", format_duration(outcome.lost), worst),
            Figure(
                "Restarting",
                format_duration(outcome.restarting),
                count(outcome.restores.total(), "restore"),
            ),
            Figure("Saves", f"{len(history.stalls):,}", f"every {every}"),
            stall_figure(history),
            Figure("Failures", f"{outcome.failures.total():,}", failures or "none"),
        ],
        notices=[Notice(f"Note: {doubt}.", "") for doubt in doubts],
        places={tier.name: _place(tier, policy.run, outcome) for tier in policy.tiers},
        # A checkpoint's first copy is its save.
        checkpoints={stay.checkpoint: Checkpoint(stay.began) for stay in reversed(history.stays)},
    )


def _place(tier: TierPolicy, run: str, outcome: Outcome) -> Place:
    folder = f"{without_password(tier.path)}/{run}"
    if given_up := outcome.given_up[tier.name]:
        return Place(folder, f"gave up {given_up:,} for room", "bad")
    if tier.name in outcome.was_full:
        return Place(folder, "was full", "doubtful")
    restores = outcome.restores[tier.name]
    return Place(folder, f"served {count(restores, 'restore')}" if restores else "served no restore")
