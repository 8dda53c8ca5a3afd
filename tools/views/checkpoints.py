"""Describes a run's checkpoints, and why each copy is kept or will be deleted."""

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

_HIDDEN = "out of sight"
"""The keep reason of a copy on a tier that could not be listed."""


def describe_all(run: Run, inventory: Inventory) -> list[dict[str, Any]]:
    """Returns the entries of `ls --json`, newest first."""
    planned = plan(run.policy, inventory, datetime.now(timezone.utc))
    deleted = {(a.tier, a.subject): a.reason for a in planned.actions if isinstance(a, Delete)}
    lineage = Lineage(inventory)

    def describe(id: str, checkpoint: Manifest) -> dict[str, Any]:
        copies = {tier: inventory.copies[tier][id] for tier in inventory.holders(id)}
        return {
            "id": id,
            "step": checkpoint.step,
            "time": checkpoint.time,
            "bytes": checkpoint.bytes,
            "metrics": inventory.marks.metrics(checkpoint),
            "pins": inventory.marks.labels.get(id, []),
            "tiers": list(copies),
            "live": id in lineage.live,
            "diverged": checkpoint.diverged is not None,
            "diverged_parameter": checkpoint.diverged,
            "unseen": id in lineage.unseen,
            "stays": {t: planned.kept.get((t, id), [_HIDDEN]) for t in copies if (t, id) not in deleted},
            "goes": {tier: deleted[tier, id] for tier in copies if (tier, id) in deleted},
            "ranks": len(checkpoint.parts),
            "shares": {tier: share_as_data(copy) for tier, copy in copies.items() if copy.is_share},
        }

    return [describe(id, checkpoint) for id, checkpoint in reversed(inventory.checkpoints.items())]


def describe_step(entry: dict[str, Any]) -> str:
    """Returns the step with its state, as in "500 (abandoned)"."""
    line = "unseen" if entry["unseen"] else None if entry["live"] else "abandoned"
    notes = ", ".join(filter(None, [line, "diverged" if entry["diverged"] else None]))
    return f"{entry['step']} ({notes})" if notes else str(entry["step"])


def brief(checkpoint: Manifest) -> dict[str, Any]:
    return {"id": checkpoint.id, "step": checkpoint.step, "time": checkpoint.time}


def loss_as_data(loss: Loss) -> dict[str, Any]:
    cause = {"evicted_from": loss.evicted_from, "wanted_by": list(loss.wanted_by)}
    return {**brief(loss.checkpoint), **cause, "reported": loss.reported}


def share_as_data(share: Manifest) -> dict[str, Any]:
    return {"ranks": list(share.held or ()), "replicas": list(share.spare or ()), "bytes": share.footprint}


def reason_on(entry: dict[str, Any], tier: str) -> str:
    """Returns why the copy on that tier is kept, or why it will be deleted."""
    return f"goes: {entry['goes'][tier]}" if tier in entry["goes"] else "; ".join(entry["stays"][tier])


def warn_of_problems(run: Run, inventory: Inventory, skip: Container[str] = ()) -> None:
    """Warns of outages, damage, lost pins and conflicts, except for the messages in `skip`."""
    unreadable = [error for _, error in run.unreadable(inventory)]
    damaged = [
        f'{run.tiers[tier].describe(id)} is damaged; run "tierctl verify --repair {id}"'
        for tier, listing in inventory.listings.items()
        for id in sorted(listing.damaged)
    ]
    marks = [*inventory.unreadable_marks.values(), *run.lost_pins(inventory)]
    for problem in [*run.outages(inventory), *unreadable, *damaged, *marks, *Lineage(inventory).conflicts()]:
        if problem not in skip:
            render.warning(problem)
