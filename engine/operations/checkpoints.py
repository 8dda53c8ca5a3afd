"""Describes a run's checkpoints, for `tierctl ls` and `tierctl.Run`."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import datetime, timezone
from typing import Any, TypedDict

from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import hidden_tiers
from tierctl.errors import Corrupt, Error, Unreachable
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.context import PlanContext, Request
from tierctl.policies.planning.late_scores import backlog_warnings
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
        bytes: Its size, uncompressed.
        metrics: The metrics that were given to `save`, and any that were added since.
        tags: The tags that were given to `save`.
        pins: Its labels.
        tiers: The tiers that have a copy, fastest first.
        live: Whether it is part of the run's current history. If not, it is abandoned or unseen.
        diverged: Whether a trainable parameter holds a NaN or an infinity.
        diverged_parameter: The first such parameter.
        unseen: Whether a job went on from an older checkpoint because it could not see this one.
        stays: For each tier that keeps its copy, the reasons.
        goes: For each tier whose copy is to be deleted, the reason.
        ranks: How many ranks saved it.
        shares: For each tier on which this node has only its own share, that share.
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

    def __hash__(self) -> int:
        return hash(self.id)


def describe(run: Run, inventory: Inventory, checkpoints: Iterable[Manifest]) -> list[CheckpointInfo]:
    """Describes these checkpoints of the inventory, in the same order."""
    planned = plan(run.policy, inventory, datetime.now(timezone.utc))
    deleted = {(a.tier, a.subject): a.reason for a in planned.actions if isinstance(a, Delete)}
    lineage = Lineage(inventory)

    def describe_one(checkpoint: Manifest) -> CheckpointInfo:
        id = checkpoint.id
        copies = {tier: inventory.copies[tier][id] for tier in inventory.holders(id)}
        return CheckpointInfo(
            id=id,
            step=checkpoint.step,
            time=checkpoint.time,
            bytes=checkpoint.bytes,
            metrics=dict(inventory.marks.metrics(checkpoint)),
            tags=dict(checkpoint.tags or {}),
            pins=inventory.marks.labels.get(id, []),
            tiers=list(copies),
            live=id in lineage.live,
            diverged=checkpoint.diverged is not None,
            diverged_parameter=checkpoint.diverged,
            unseen=id in lineage.unseen,
            stays={t: planned.kept.get((t, id), [_HIDDEN]) for t in copies if (t, id) not in deleted},
            goes={tier: deleted[tier, id] for tier in copies if (tier, id) in deleted},
            ranks=len(checkpoint.parts),
            shares={tier: share_as_data(copy) for tier, copy in copies.items() if copy.is_share},
        )

    return list(map(describe_one, checkpoints))


def newest_first(run: Run, inventory: Inventory) -> list[CheckpointInfo]:
    """Describes all checkpoints of the inventory."""
    return describe(run, inventory, reversed(inventory.checkpoints.values()))


def as_data(checkpoint: CheckpointInfo) -> dict[str, Any]:
    """Returns the entry of `ls --json`. Unlike `dataclasses.asdict`, it makes no deep copy."""
    return {field.name: getattr(checkpoint, field.name) for field in fields(checkpoint)}


def share_as_data(share: Manifest) -> Share:
    return {"ranks": list(share.held or ()), "replicas": list(share.spare or ()), "bytes": share.footprint}


def problems(run: Run, inventory: Inventory) -> list[str]:
    """Describes the outages, damage, lost pins, conflicts and stalled evaluations that a listing shows."""
    unreadable = [error for _, error in run.unreadable(inventory)]
    damaged = [
        f'{run.tiers[tier].describe(id)} is damaged; run "tierctl verify --repair {id}"'
        for tier, listing in inventory.listings.items()
        for id in sorted(listing.damaged)
    ]
    marks = [*inventory.unreadable_marks.values(), *run.lost_pins(inventory)]
    context = PlanContext(run.policy, inventory, datetime.now(timezone.utc), Request())
    found = [*run.outages(inventory), *unreadable, *damaged, *marks, *context.lineage.conflicts()]
    return [*map(str, found), *backlog_warnings(context).values()]


def why_none_is_visible(run: Run, inventory: Inventory) -> Error | None:
    """The error for a listing without checkpoints, unless the run is new. It must not look like a new one."""
    hidden = hidden_tiers(run.policy, inventory)
    if inventory.checkpoints or (run.is_new(inventory) and not hidden):
        return None
    message = f"no checkpoint is visible, but {'; '.join(problems(run, inventory)) or hidden}"
    if newer := inventory.newer_format_errors:
        return newer[0]
    return Corrupt(message) if any(run.unreadable(inventory)) else Unreachable(message)
