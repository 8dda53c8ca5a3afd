"""Describes a run's checkpoints, for `tierctl ls` and `tierctl.Run`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from datetime import datetime, timezone
from typing import Any, TypedDict

from tierctl.engine.mover.keep_warnings import all_backlog_warnings
from tierctl.engine.operations.components import (
    all_checkpoints,
    component_problems,
    copies_on,
    lineage_with_weights,
    metrics_of,
    shared_bytes,
)
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import hidden_tiers
from tierctl.errors import Corrupt, Error, Unreachable
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.context import PlanContext, Request
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import plan
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory

_HIDDEN = "out of sight"
"""The keep reason of a copy on a tier that could not be listed."""


class Share(TypedDict):
    """The ranks whose parts one node stores, the ranks for which it stores replicas, and the size of all."""

    ranks: list[int]
    replicas: list[int]
    bytes: int


@dataclass(frozen=True)
class CheckpointInfo:
    """One checkpoint, as it was when the tiers were listed. The attributes are the keys of `ls --json`.

    Attributes:
        id: Its unique name. A step is not unique, since it can be saved again after a rollback.
        step: The step at which it was saved.
        time: When `save` was called, in UTC.
        bytes: Its size, uncompressed. If only its weights are left, their size.
        metrics: The metrics that were given to `save`, and any that were added since.
        tags: The tags that were given to `save`.
        pins: Its labels.
        tiers: The tiers that have a whole copy, fastest first.
        live: Whether it is part of the run's current history. If not, it is abandoned or unseen.
        diverged: Whether a trainable parameter holds a NaN or an infinity.
        diverged_parameter: The first such parameter.
        unseen: Whether a job went on from an older checkpoint because it could not see this one.
        stays: For each tier that keeps its copy or its weights, the reasons.
        goes: For each tier whose copy is to be deleted, the reason.
        ranks: How many ranks saved it.
        shares: For each tier on which this node has only its own share, that share.
        weights_only: The tiers that have only its weights, fastest first.
        shared: For each tier, the bytes there that other checkpoints need too.
        frees: For each tier, the bytes that deleting the checkpoint would free there.
    """

    id: str
    step: int
    time: datetime
    bytes: int
    metrics: dict[str, int | float]
    tags: dict[str, str]
    pins: list[str]
    tiers: list[str]
    live: bool
    diverged: bool
    diverged_parameter: str | None
    unseen: bool
    stays: dict[str, list[str]]
    goes: dict[str, str]
    ranks: int
    shares: dict[str, Share]
    weights_only: list[str] = field(default_factory=list)
    shared: dict[str, int] = field(default_factory=dict)
    frees: dict[str, int] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(self.id)


def describe(run: Run, inventory: Inventory, checkpoints: Iterable[Manifest]) -> list[CheckpointInfo]:
    """Describes these checkpoints or weights of the inventory, in the same order."""
    planned = plan(run.policy, inventory, datetime.now(timezone.utc))
    deleted = {(a.tier, a.subject): a.reason for a in planned.actions if isinstance(a, Delete)}
    lineages = {False: Lineage(inventory), True: lineage_with_weights(run.policy, inventory)}
    stored = {tier: copies_on(inventory, tier) for tier in inventory.listings}
    shared = {tier: shared_bytes(copies) for tier, copies in stored.items()}

    def describe_one(checkpoint: Manifest) -> CheckpointInfo:
        id = checkpoint.checkpoint_id
        checkpoint = inventory.checkpoints.get(id, checkpoint)
        lineage = lineages[id not in inventory.checkpoints]
        copies = {tier: on_tier[id] for tier, on_tier in stored.items() if id in on_tier}
        places = [(tier, copy.id) for tier, copy in copies.items()]
        return CheckpointInfo(
            id=id,
            step=checkpoint.step,
            time=checkpoint.time,
            bytes=checkpoint.bytes,
            metrics=dict(metrics_of(inventory, checkpoint)),
            tags=dict(checkpoint.tags or {}),
            pins=inventory.marks.labels.get(id, []),
            tiers=[tier for tier, copy in copies.items() if not copy.is_weights_only],
            live=id in lineage.live,
            diverged=checkpoint.diverged is not None,
            diverged_parameter=checkpoint.diverged,
            unseen=id in lineage.unseen,
            stays={at[0]: planned.kept.get(at, [_HIDDEN]) for at in places if at not in deleted},
            goes={at[0]: deleted[at] for at in places if at in deleted},
            ranks=len(checkpoint.parts),
            shares={tier: share_as_data(copy) for tier, copy in copies.items() if copy.is_share},
            weights_only=[tier for tier, copy in copies.items() if copy.is_weights_only],
            shared={tier: shared[tier][id] for tier in copies},
            frees={tier: copy.footprint - shared[tier][id] for tier, copy in copies.items()},
        )

    return list(map(describe_one, checkpoints))


def newest_first(run: Run, inventory: Inventory) -> list[CheckpointInfo]:
    """Describes all checkpoints of the inventory, including those of which only the weights are left."""
    return describe(run, inventory, reversed(all_checkpoints(inventory)))


def as_data(checkpoint: CheckpointInfo) -> dict[str, Any]:
    """Returns the entry of `ls --json`. Unlike `dataclasses.asdict`, it makes no deep copy."""
    return {each.name: getattr(checkpoint, each.name) for each in fields(checkpoint)}


def share_as_data(share: Manifest) -> Share:
    return {"ranks": list(share.held or ()), "replicas": list(share.spare or ()), "bytes": share.footprint}


def problems(run: Run, inventory: Inventory) -> list[str]:
    """Describes the outages, damage, lost pins, conflicts and stalled evaluations that a listing shows."""
    unreadable = [error for _, error in run.unreadable(inventory.with_weights)]
    damaged = component_problems(run, inventory) + [
        f'{run.tiers[tier].describe(id)} is damaged; run "tierctl verify --repair {id}"'
        for tier, listing in inventory.listings.items()
        for id in sorted({lease.checkpoint for lease in listing.leases if lease.purpose == "damage"})
        if id in listing.with_weights.copies
    ]
    marks = [*inventory.unreadable_marks.values(), *run.lost_pins(inventory)]
    context = PlanContext(run.policy, inventory, datetime.now(timezone.utc), Request())
    found = [*run.outages(inventory), *unreadable, *damaged, *marks, *context.lineage.conflicts()]
    return [*map(str, found), *all_backlog_warnings(context).values()]


def why_none_is_visible(run: Run, inventory: Inventory) -> Error | None:
    """The error for a listing without checkpoints, unless the run is new. It must not look like a new one."""
    hidden = hidden_tiers(run.policy, inventory)
    if inventory.with_weights.checkpoints or (run.is_new(inventory.with_weights) and not hidden):
        return None
    message = f"no checkpoint is visible, but {'; '.join(problems(run, inventory)) or hidden}"
    if newer := inventory.newer_format_errors:
        return newer[0]
    return Corrupt(message) if any(run.unreadable(inventory.with_weights)) else Unreachable(message)
