"""Computes how often a run saves and how often it fails, from its journal and its marks."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from tierctl.engine.storage.journal import Event
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.cadence import (
    RECENT_SAVES,
    auto_interval,
    daly,
    observed_mtbf,
    pacing_tiers,
    typical,
)
from tierctl.tiers.format.leases import is_running
from tierctl.tiers.format.marks import Finish, Start
from tierctl.tiers.inventory import Inventory


@dataclass(frozen=True)
class SaveStats:
    """Statistics of a run's saves and failures. Times are in seconds, and None if not yet known."""

    every: str
    interval: float | None
    """None if the policy counts in steps."""
    cost: float | None
    """The typical stall of the recent saves."""
    drain: float | None
    """The typical time from a save's return until it is on all tiers that take every checkpoint."""
    mtbf: float | None
    """The mean time between failures that the policy gives."""
    daly: float | None
    """The best interval by Daly's formula."""
    failures: int
    mtbf_seen: float | None


def save_stats(policy: Policy, inventory: Inventory, journal: list[Event]) -> SaveStats:
    save = policy.save
    saves = [event for event in journal if event.action == "save" and event.stall is not None]
    cost = typical([event.stall or 0 for event in saves[-RECENT_SAVES:]])
    drain = typical(list(islice(_drain_times(policy, saves, journal), RECENT_SAVES)))
    jobs = list(job_spans(inventory))
    last_save = saves[-1].time if saves else None
    lengths = ((j.until or last_save or j.start.time) - (j.start.began or j.start.time) for j in jobs)
    failures = sum(job.has_failed for job in jobs)
    return SaveStats(
        every=str(save.every),
        interval=auto_interval(save, cost, drain or 0) if save.every == "auto" else save.every.seconds,
        cost=cost,
        drain=drain,
        mtbf=save.mtbf,
        daly=daly(cost, save.mtbf) if cost and save.mtbf else None,
        failures=failures,
        mtbf_seen=observed_mtbf(sum(max(0.0, length.total_seconds()) for length in lengths), failures),
    )


def _drain_times(policy: Policy, saves: list[Event], journal: list[Event]) -> Iterator[float]:
    """Yields the drain time of each save that has reached all of `pacing_tiers`, newest first."""
    tiers = [tier.name for tier in pacing_tiers(policy)]
    sealed = {
        (event.checkpoint, event.tier): event.time
        for event in reversed(journal)
        if event.action in ("save", "copy") and not event.error
    }
    for save in reversed(saves):
        below = tiers[tiers.index(save.tier) + 1 :] if save.tier in tiers else tiers
        if all((save.checkpoint, tier) in sealed for tier in below):
            returned = save.time - timedelta(seconds=(save.seconds or 0) - (save.stall or 0))
            last = max([save.time, *(sealed[save.checkpoint, tier] for tier in below)])
            yield max(0.0, (last - returned).total_seconds())


class JobSpan(NamedTuple):
    """When one job ran, and whether it failed."""

    start: Start
    finish: Finish | None
    until: datetime | None
    """Its recorded end, or else its last save if a later job recorded that."""
    has_failed: bool


def outcome_of(finish: Finish) -> str:
    """Returns "finished", "preempted" or "failed". Earlier releases recorded a preemption as a failure."""
    if finish.outcome in ("finished", "preempted", "failed"):
        return finish.outcome
    return "finished" if finish.checkpoint else "failed"


def job_spans(inventory: Inventory) -> Iterator[JobSpan]:
    """Yields the run's jobs, oldest first.

    A job has not failed if it was preempted or rolled back, or if its process restored and continued.
    """
    starts = sorted(inventory.marks.of(Start), key=lambda start: start.generation)
    failed_last = sorted(inventory.marks.of(Finish), key=lambda finish: finish.outcome == "failed")
    ends = {finish.generation: finish for finish in failed_last}
    for start, following in zip(starts, [*starts[1:], None], strict=False):
        if start.by != "job":
            continue
        if finish := ends.get(start.generation):
            yield JobSpan(start, finish, finish.time, outcome_of(finish) == "failed")
        elif following:
            is_restart = following.by == "job" and following.process != start.process
            yield JobSpan(start, None, max(following.previous_save or start.time, start.time), is_restart)
        else:
            yield JobSpan(start, None, None, is_running(start.process or "") is False)
