"""Rank 0's part of a commit: it chooses the checkpoint's id and the tiers to try."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tierctl.engine.distributed.group import PerNode, RankGroup
from tierctl.engine.distributed.large_values import Ticket
from tierctl.engine.save.divergence import DivergenceCheck, History
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.state.flatten.selection import is_within
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.run import Run
from tierctl.errors import TierError
from tierctl.policies.config.schema import DEFAULT_WEIGHTS
from tierctl.tiers import layout
from tierctl.tiers.format.document import Model
from tierctl.tiers.format.manifest import Base, Line, Manifest, Weights
from tierctl.tiers.format.marks import Mark, Marks, Pin
from tierctl.tiers.layout import Position
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.gc_pause import collector_paused
from tierctl.tiers.util.log import ignoring, log

Shares = Mapping[str, Sequence[str]]
"""For each of a node's tiers, the checkpoints of which the node's share is complete, replicas included."""


class RankReady(NamedTuple):
    """A rank's report that it has staged its part."""

    size: int
    pin: str | None
    unusable: list[str]
    """The tiers to which this part cannot be written."""
    stuck: list[str]
    """The tiers on which a call of this rank hangs."""
    shares: Shares | None
    """None on a rank that does not lead its node."""
    masks: list[str]
    """The parameters that were restored with infinities from a checkpoint that was never checked."""
    sections: Mapping[str, int] = {}
    """The size of each of the part's sections."""
    base_digest: str | None = None
    weights: Sequence[str] = ()
    """The paths of the weights, if they are stored apart."""


class Room(NamedTuple):
    """The size of some parts, and how many of those bytes are in the base."""

    size: int
    base: int

    @classmethod
    def of(cls, ranks: Sequence[RankReady]) -> "Room":
        return cls(sum(rank.size for rank in ranks), sum(rank.sections.get("base", 0) for rank in ranks))


class CommitPlan(Model):
    """Rank 0's instructions to all ranks for one commit. Its size does not depend on their number."""

    id: str
    start: Ticket
    """The generation's start mark, which lists the job's nodes. Only the ranks that store it fetch it."""
    line: Line
    pins: list[Pin]
    tiers: list[str]
    """The tiers to try, in order."""
    total: Room
    on_node: Room = Room(0, 0)
    """Each node sets this for itself."""
    whole: dict[str, str]
    """For each per-node tier, the newest checkpoint that is complete on every node."""
    broken: list[str]
    """The checkpoints of earlier jobs that have a part which none of this job's nodes stores."""
    history: History | None
    """None if this checkpoint is not checked for divergence."""
    base: Base | None
    weights: Weights | None
    """Its size lacks that of the records."""

    @property
    def position(self) -> Position:
        return layout.parse_id(self.id)[1]

    def size_on(self, tier: Tier, *, has_base: bool) -> int:
        """The room that the checkpoint needs on a tier, which may have its base already."""
        size, base = self.on_node if tier.driver.per_node else self.total
        return size - base * has_base


def plan_commit(
    run: Run,
    group: RankGroup,
    generation: GenerationGuard,
    step: int,
    check: DivergenceCheck | None,
    reports: list[Any],
) -> PerNode:
    """Decides on the `CommitPlan` and each node's `Room`, from each rank's `RankReady`.

    A generation's first commit also adopts what earlier jobs left on the nodes.
    """
    start, position = generation.next_position(step)
    id = layout.checkpoint_id(step, position)
    broken, only_on_other_nodes, marks = generation.leftovers()
    _store_on_this_node(run, marks)
    for checkpoint in only_on_other_nodes:
        _seal_empty_share(run, checkpoint)
    ticket = group.large_values.offer("start mark", start.model_dump(mode="json"))

    @collector_paused()
    def divide() -> PerNode:
        ranks = list(map(RankReady._make, reports))
        unusable = {name for rank in ranks for name in rank.unusable}
        stuck = {name for rank in ranks for name in rank.stuck}
        labels = dict.fromkeys(rank.pin for rank in ranks)
        plan = CommitPlan(
            id=id,
            start=ticket,
            line=start.line,
            pins=[_new_pin(run, id, step, label) for label in labels if label],
            tiers=sorted(
                (name for name in run.tiers if name not in unusable), key=lambda name: name in stuck
            ),
            total=Room.of(ranks),
            whole=newest_on_all_nodes(rank.shares for rank in ranks),
            broken=broken,
            history=check.history(generation.previous, (rank.masks for rank in ranks)) if check else None,
            base=_base_of(ranks),
            weights=_weights_of(ranks, run.policy.weights),
        )
        rooms = [Room.of([ranks[rank] for rank in node]) for node in group.nodes]
        return PerNode(plan.model_dump(mode="json"), rooms)

    return divide()


def _base_of(ranks: Sequence[RankReady]) -> Base | None:
    """Names the base by every rank's bytes, so that an equal id means equal files in any job."""
    if not (size := sum(rank.sections.get("base", 0) for rank in ranks)):
        return None
    digest = hashlib.sha256(",".join(rank.base_digest or "" for rank in ranks).encode()).hexdigest()
    return Base(id=layout.base_id(digest), bytes=size)


def _weights_of(ranks: Sequence[RankReady], wanted: tuple[str, ...]) -> Weights | None:
    if not (paths := dict.fromkeys(path for rank in ranks for path in rank.weights)):
        return None
    weights, rest = (sum(rank.sections.get(name, 0) for rank in ranks) for name in ("weights", "rest"))
    names = () if wanted == DEFAULT_WEIGHTS else wanted  # The default also stands for a framework's own key.
    absent = tuple(name for name in names if not any(is_within(path, name) for path in paths))
    return Weights(paths=tuple(paths), bytes=weights, rest_bytes=rest, absent=absent or None)


def newest_on_all_nodes(ranks: Iterable[Shares | None]) -> dict[str, str]:
    """For each per-node tier, the newest checkpoint that is complete on every node."""
    first, *others = (shares for shares in ranks if shares is not None)
    newest = {}
    for tier, ids in first.items():
        if common := set(ids).intersection(*(shares.get(tier, ()) for shares in others)):
            newest[tier] = max(common, key=lambda id: layout.parse_id(id)[1])
    return newest


def _store_on_this_node(run: Run, marks: Sequence[Mark]) -> None:
    """Stores other nodes' marks here, since only this node's mover copies marks to the shared tiers."""
    for tier in run.tiers.values():
        if marks and tier.driver.per_node:
            with ignoring(TierError, doing="storing the marks of other nodes"):
                tier.add_missing_marks(marks)
                return


def _seal_empty_share(run: Run, checkpoint: Manifest) -> None:
    """Seals a copy without parts, so that this node's mover promotes what only the other nodes have.

    Memory cannot hold weights without their checkpoint, so those take a disk.
    """
    tiers = [tier for tier in run.tiers.values() if tier.driver.per_node]
    tier = min(tiers, key=lambda tier: checkpoint.is_weights_only and tier.driver.in_memory)
    with ignoring(TierError, doing="sealing an empty share"), CopyWriter.of(tier, checkpoint) as writer:
        if not tier.has(checkpoint.id):  # The mover may have rebuilt replicas there since the listing.
            writer.seal(writer.files.manifest(checkpoint.limited_to((), 0), 0))


def _new_pin(run: Run, id: str, step: int, label: str) -> Pin:
    """Makes a pin. A label that is in use causes only a warning, since an error would lose the save."""
    earlier = (pin.checkpoint for pin in Marks(list(run.known_marks.values())).pins if pin.label == label)
    if steps := {layout.parse_id(other)[0] for other in earlier} - {step}:
        log.warning(
            'the label "%s" now names step %d; step %d stays pinned under it too', label, step, max(steps)
        )
    pin = Pin(checkpoint=id, label=label)
    run.known_marks[pin.name] = pin
    return pin
