"""How often a run saves and how often it fails, as its journal and its marks tell."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from tierctl.engine.journal import Event
from tierctl.policies.cadence import RECENT_SAVES, auto_interval, daly, observed_mtbf, pacing_tiers, typical
from tierctl.policies.schema import Policy
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.leases import is_running
from tierctl.tiers.marks import Finish, Start


@dataclass(frozen=True)
class Pacing:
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


def pacing(policy: Policy, inventory: Inventory, journal: list[Event]) -> Pacing:
    save = policy.save
    saves = [event for event in journal if event.action == "save" and event.stall is not None]
    cost = typical([event.stall or 0 for event in saves[-RECENT_SAVES:]])
    drain = _drain(policy, saves, journal)
    jobs = list(_jobs(inventory, saves[-1].time if saves else None))
    failures = sum(has_failed for _, has_failed in jobs)
    return Pacing(
        every=str(save.every),
        interval=auto_interval(save, cost, drain or 0) if save.every == "auto" else save.every.seconds,
        cost=cost,
        drain=drain,
        mtbf=save.mtbf,
        daly=daly(cost, save.mtbf) if cost and save.mtbf else None,
        failures=failures,
        mtbf_seen=observed_mtbf(sum(seconds for seconds, _ in jobs), failures),
    )


def _drain(policy: Policy, saves: list[Event], journal: list[Event]) -> float | None:
    """Of the newest save that reached them all."""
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
            return max(0.0, (last - returned).total_seconds())
    return None


def _jobs(inventory: Inventory, last_save: datetime | None) -> Iterator[tuple[float, bool]]:
    """How long each lasted from its first save, and whether it failed. One that recorded no end lasted
    until the next began. The same process going on after a restore has not failed, nor has a replaced one."""
    starts = sorted(inventory.marks.of(Start), key=lambda start: start.generation)
    ends = {finish.generation: finish for finish in inventory.marks.of(Finish)}
    for start, following in zip(starts, [*starts[1:], None], strict=False):
        if start.by != "job":
            continue
        if finish := ends.get(start.generation):
            end, has_failed = finish.time, finish.checkpoint is None
        elif following:
            end, has_failed = following.time, following.by == "job" and following.process != start.process
        else:
            end, has_failed = last_save or start.time, is_running(start.process or "") is False
        yield max(0.0, (end - start.time).total_seconds()), has_failed
