"""How often a run saves and how often it fails, as its journal and its marks tell."""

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
    """In seconds; None where nothing is known yet."""

    every: str
    interval: float | None
    """None if the policy counts in steps."""
    cost: float | None
    """The typical stall of the recent saves."""
    drain: float | None
    """From the end of a save's stall until the tiers that take every checkpoint had it."""
    mtbf: float | None
    """The policy's."""
    daly: float | None
    failures: int
    mtbf_seen: float | None


def pacing(policy: Policy, inventory: Inventory, journal: list[Event]) -> SaveStats:
    save = policy.save
    saves = [event for event in journal if event.action == "save" and event.stall is not None]
    cost = typical([event.stall or 0 for event in saves[-RECENT_SAVES:]])
    drain = typical(list(islice(_drains(policy, saves, journal), RECENT_SAVES)))
    jobs, last_save = list(job_spans(inventory)), saves[-1].time if saves else None
    lengths = (
        (job.until or last_save or job.start.time) - (job.start.began or job.start.time) for job in jobs
    )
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


def _drains(policy: Policy, saves: list[Event], journal: list[Event]) -> Iterator[float]:
    """Of the saves that reached them all, the newest first."""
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
    start: Start
    finish: Finish | None
    until: datetime | None
    """Its recorded end, or else its last save, if a later job saw that."""
    has_failed: bool


def outcome_of(finish: Finish) -> str:
    """One of "finished", "preempted" and "failed". Earlier releases recorded a preemption as a failure."""
    if finish.outcome in ("finished", "preempted", "failed"):
        return finish.outcome
    return "finished" if finish.checkpoint else "failed"


def job_spans(inventory: Inventory) -> Iterator[JobSpan]:
    """A job has not failed if it was preempted or rolled back, or if its process restored and went on."""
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
