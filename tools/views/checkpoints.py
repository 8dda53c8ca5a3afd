"""A run's checkpoints, and why each copy stays or goes."""

from collections.abc import Container
from datetime import datetime, timezone
from typing import Any

from tierctl.engine.storage.run import Run
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.eviction import Loss
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import plan
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tools import render


def describe_all(run: Run, inventory: Inventory) -> list[dict[str, Any]]:
    planned, lineage = plan(run.policy, inventory, datetime.now(timezone.utc)), Lineage(inventory)
    going = {(a.tier, a.subject): a.reason for a in planned.actions if isinstance(a, Delete)}
    entries = []
    for id, checkpoint in reversed(inventory.checkpoints.items()):
        tiers = inventory.holders(id)
        copies = {tier: inventory.copies[tier][id] for tier in tiers}
        entries.append(
            {
                "id": id,
                "step": checkpoint.step,
                "time": checkpoint.time,
                "bytes": checkpoint.bytes,
                "metrics": inventory.marks.metrics(checkpoint),
                "pins": inventory.marks.labels.get(id, []),
                "tiers": tiers,
                "live": id in lineage.live,
                "diverged": checkpoint.diverged is not None,
                "diverged_parameter": checkpoint.diverged,
                "unseen": id in lineage.unseen,
                "stays": {
                    t: planned.kept.get((t, id), ["out of sight"]) for t in tiers if (t, id) not in going
                },
                "goes": {tier: going[tier, id] for tier in tiers if (tier, id) in going},
                "ranks": len(checkpoint.parts),
                "shares": {tier: share_as_data(copy) for tier, copy in copies.items() if copy.is_share},
            }
        )
    return entries


def describe_step(entry: dict[str, Any]) -> str:
    place = "unseen" if entry["unseen"] else None if entry["live"] else "abandoned"
    notes = ", ".join(filter(None, [place, "diverged" if entry["diverged"] else None]))
    return f"{entry['step']} ({notes})" if notes else str(entry["step"])


def loss_as_data(loss: Loss) -> dict[str, Any]:
    return {
        "id": loss.checkpoint.id,
        "step": loss.checkpoint.step,
        "time": loss.checkpoint.time,
        "evicted_from": loss.evicted_from,
        "wanted_by": list(loss.wanted_by),
        "reported": loss.reported,
    }


def share_as_data(share: Manifest) -> dict[str, Any]:
    return {"ranks": list(share.held or ()), "replicas": list(share.spare or ()), "bytes": share.footprint}


def fate(entry: dict[str, Any], tier: str) -> str:
    return f"goes: {entry['goes'][tier]}" if tier in entry["goes"] else "; ".join(entry["stays"][tier])


def warn_of_gaps(run: Run, inventory: Inventory, besides: Container[str] = ()) -> None:
    """`besides` are the messages that the caller gives as errors."""
    unreadable = [error for _, error in run.unreadable(inventory)]
    damaged = [
        f'{run.tiers[tier].describe(id)} is damaged; run "tierctl verify --repair {id}"'
        for tier, listing in inventory.listings.items()
        for id in sorted(listing.damaged)
    ]
    marks = [*inventory.unreadable_marks.values(), *run.lost_pins(inventory)]
    for gap in [*run.outages(inventory), *unreadable, *damaged, *marks, *Lineage(inventory).conflicts()]:
        if gap not in besides:
            render.warning(gap)
