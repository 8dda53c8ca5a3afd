"""The actions that a plan consists of, and the effect of each on a tier's listing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from tierctl.policies.config.schema import TierPolicy
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.inventory import Inventory, Listing


@dataclass(frozen=True)
class Copy:
    """Copy a checkpoint, or its weights, to `tier`, with the components that the tier lacks."""

    kind: ClassVar[str] = "copy"
    checkpoint: Manifest
    tier: str
    reason: str
    urgent: bool = False
    """Whether a save is waiting for the copy. The mover then makes it whatever the tier's `promote` is."""
    obstacle: str | None = None
    """The error message, if the tier currently has no room for the copy."""
    share: Manifest | None = None
    """This node's parts, if the node has only those or is to take only those."""
    per_node: bool = False
    makes_room_on: str | None = None
    """A full tier that deletes its own copy once this one is made. Copies to that tier wait until then."""

    @classmethod
    def to(cls, tier: TierPolicy, inventory: Inventory, id: str, reason: str, urgent: bool = False) -> "Copy":
        share = inventory.shares.get(id) if tier.per_node or inventory.is_split(id) else None
        share = share and share.limited_to(share.held, share.held_bytes)
        return cls(inventory.checkpoints[id], tier.name, reason, urgent, None, share, tier.per_node)

    @property
    def subject(self) -> str:
        """The id of the checkpoint."""
        return self.checkpoint.id

    @property
    def outcome(self) -> Manifest:
        """The manifest of the copy that results, before compression."""
        if self.share and self.per_node:
            return self.share
        return self.checkpoint.as_saved() if self.checkpoint.version > 1 else self.checkpoint

    @property
    def size(self) -> int:
        return self.outcome.footprint if self.outcome.is_share else self.checkpoint.bytes

    def bytes_lacking(self, listing: Listing) -> int:
        """The size without the components that the tier has already."""
        return self.size - sum(n for id, n in self.outcome.components.items() if id in listing.folder_sizes)

    @property
    def needs_all_nodes(self) -> bool:
        return self.share is not None and not self.per_node


@dataclass(frozen=True)
class Replicate:
    """Add the parts of this node's replica peers to this node's copy."""

    kind: ClassVar[str] = "replicate"
    subject: str
    tier: str
    parts: tuple[int, ...]
    reason: str = "the tier has replicas"


@dataclass(frozen=True)
class Rebuild(Replicate):
    """Add parts of an earlier job's checkpoint that have too few copies. This node may have no share yet."""

    kind: ClassVar[str] = "rebuild"
    reason: str = "replicas were missing"


@dataclass(frozen=True)
class Delete:
    """Delete the folder `subject` from `tier`: the copy of a checkpoint, or a component."""

    kind: ClassVar[str] = "delete"
    subject: str
    tier: str
    reason: str
    relies_on: tuple[tuple[str, str], ...] = ()
    """The copies, as (tier, checkpoint), that make the deletion safe. The executor checks them first."""
    forced: bool = False
    """Whether space has run out, so that the deletion does not wait for the mover's own reads."""
    for_room: bool = False
    """Whether the copy is evicted to make room for a newer one, although it may still be needed."""
    could_repair: tuple[str, ...] = ()
    """Higher tiers with a copy. The deletion is dropped if one of those has been found damaged meanwhile."""
    read_back: tuple[tuple[str, str], ...] = ()
    """The entries of `relies_on` whose bytes are verified first, because a checkpoint will depend on them."""
    wanted_by: tuple[str, ...] = ()
    """The tiers that still want the checkpoint from this copy. A mark records that they did not get it."""


@dataclass(frozen=True)
class Sweep:
    """Remove what a crash left of a copy, or restore the manifest of a sealed checkpoint's weights."""

    kind: ClassVar[str] = "sweep"
    subject: str
    tier: str
    reason: str
    seals: Manifest | None = None
    """The manifest that the weights have lost. Nothing is removed then."""


@dataclass(frozen=True)
class CopyMarks:
    """Write to `tier` the run's marks that it lacks."""

    kind: ClassVar[str] = "copymarks"
    marks: tuple[Mark, ...]
    tier: str
    subject: str = "marks"
    urgent: bool = False
    """Whether the marks precede an urgent copy."""


Action = Copy | Replicate | Delete | Sweep | CopyMarks
"""An action's `kind` is stored in the journal and printed as JSON, so its spelling must not change."""


@dataclass(frozen=True)
class Plan:
    """The result of one pass of the planner."""

    actions: list[Action]
    """In the order in which each tier must take them. Each action is safe even if no other is taken."""
    kept: Mapping[tuple[str, str], list[str]] = field(default_factory=dict)
    """The reasons for which each copy, as (tier, checkpoint), stays."""


def after(listing: Listing, done: Iterable[Action], sealed: Manifest | None = None) -> Listing:
    """Returns a tier's listing after the actions `done`. `sealed` is the actual manifest of a new copy."""
    copies, marks = {**listing.copies, **listing.weights}, dict(listing.marks)
    cleared, replaced, components = set[str](), set[str](), set(listing.components)
    for action in done:
        if isinstance(action, CopyMarks):
            marks.update({mark.name: mark for mark in action.marks})
            continue
        if isinstance(action, Replicate):
            if (copy := copies.get(action.subject)) and not isinstance(action, Rebuild):
                copies[action.subject] = copy.model_copy(update={"spare": action.parts})
            continue
        cleared.add(action.subject)
        if isinstance(action, Delete):
            replaced.add(action.subject)
            copies.pop(action.subject, None)
            components.discard(action.subject)
        elif isinstance(action, Sweep) and action.seals:
            copies[action.subject] = action.seals
        elif isinstance(action, Copy):
            copies[action.subject] = copy = sealed or action.outcome
            replaced.update([copy.id, *copy.components])
            if copy.weights and not copy.joined:
                copies[layout.weights_id(copy.id)] = copy.weights_only()
            components.update(filter(layout.is_component_id, [copy.id, *copy.components]))
    result = replace(
        listing,
        copies={id: copy for id, copy in copies.items() if not copy.is_weights_only}
        if components
        else copies,
        weights={id: copies[id] for id in components if id in copies},
        components=frozenset(components),
        lost_components=listing.lost_components - replaced,
        marks=marks,
        unreadable={id: error for id, error in listing.unreadable.items() if id not in replaced},
        unreadable_weights={
            id: e for id, e in listing.unreadable_weights.items() if id not in replaced and id not in copies
        },
        leftovers=listing.leftovers - cleared,
        unclaimed=listing.unclaimed - cleared - replaced,
        pending=listing.pending - replaced,
        leases=tuple(s for s in listing.leases if s.purpose != "damage" or s.checkpoint not in replaced),
    )
    if listing.space and replaced:
        return replace(
            result, space=listing.space._replace(free=listing.space.free + listing.used - result.used)
        )
    return result


def applied(inventory: Inventory, done: list[Action]) -> Inventory:
    """Returns the inventory after the actions `done`."""
    for tier in {action.tier for action in done}:
        inventory = inventory.with_listing(tier, after(inventory[tier], [a for a in done if a.tier == tier]))
    return inventory
