"""What a plan consists of, and what each action does to an inventory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from tierctl.policies.config.schema import TierPolicy
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.inventory import Inventory, Listing


@dataclass(frozen=True)
class Copy:
    kind: ClassVar[str] = "copy"
    checkpoint: Manifest
    tier: str
    reason: str
    urgent: bool = False
    """A save is waiting for it, so the mover makes it whatever the tier's `promote`."""
    obstacle: str | None = None
    """Why it cannot be made as things stand: there is no room."""
    share: Manifest | None = None
    """This node's parts, if they are all that it has or is to take."""
    per_node: bool = False
    makes_room_on: str | None = None
    """The full tier that gives up its own copy once this one is made. Its copies wait until then."""

    @classmethod
    def to(cls, tier: TierPolicy, inventory: Inventory, id: str, reason: str, urgent: bool = False) -> "Copy":
        share = inventory.shares.get(id) if tier.per_node or inventory.is_split(id) else None
        share = share and share.limited_to(share.held, share.held_bytes)
        return cls(inventory.checkpoints[id], tier.name, reason, urgent, None, share, tier.per_node)

    @property
    def subject(self) -> str:
        return self.checkpoint.id

    @property
    def outcome(self) -> Manifest:
        """The copy that it makes, before compression."""
        return self.share if self.share and self.per_node else self.checkpoint

    @property
    def size(self) -> int:
        return self.outcome.footprint if self.outcome.is_share else self.checkpoint.bytes

    @property
    def needs_all_nodes(self) -> bool:
        return self.share is not None and not self.per_node


@dataclass(frozen=True)
class Replicate:
    """Add the parts of partner nodes to this node's copy."""

    kind: ClassVar[str] = "replicate"
    subject: str
    tier: str
    parts: tuple[int, ...]
    reason: str = "the tier has replicas"


@dataclass(frozen=True)
class Delete:
    kind: ClassVar[str] = "delete"
    subject: str
    tier: str
    reason: str
    relies_on: tuple[tuple[str, str], ...] = ()
    """The (tier, checkpoint) of the copies that make it safe; they are looked at again first."""
    forced: bool = False
    """Space has run out, so the mover's own reading does not put it off."""
    for_room: bool = False
    """A later tier still wants it, but it stands in the way of a newer checkpoint."""
    could_repair: tuple[str, ...] = ()
    """The higher tiers whose copy it would stay for, if that has been found damaged meanwhile."""
    read_back: tuple[tuple[str, str], ...] = ()
    """Those of `relies_on` whose bytes are checked first, since a checkpoint will depend on each."""
    wanted_by: tuple[str, ...] = ()
    """The tiers that still want the checkpoint from this copy. A mark records that they went without."""


@dataclass(frozen=True)
class Sweep:
    """Remove what a crash left of a copy that was being made, read or deleted."""

    kind: ClassVar[str] = "sweep"
    subject: str
    tier: str
    reason: str


@dataclass(frozen=True)
class CopyMarks:
    kind: ClassVar[str] = "copymarks"
    marks: tuple[Mark, ...]
    tier: str
    subject: str = "marks"
    urgent: bool = False
    """They go ahead of an urgent copy."""


Action = Copy | Replicate | Delete | Sweep | CopyMarks
"""An action's `kind` is stored in the journal and printed as JSON, so its spelling must not change."""


@dataclass(frozen=True)
class Plan:
    actions: list[Action]
    """For each tier, in the order in which to take them. Each is safe even if no other is taken."""
    kept: Mapping[tuple[str, str], list[str]] = field(default_factory=dict)
    """Why each (tier, checkpoint) stays."""


def after(listing: Listing, done: Iterable[Action], sealed: Manifest | None = None) -> Listing:
    """The listing of a tier once these actions on it are done. `sealed` is how a copy turned out."""
    copies, marks, unreadable = dict(listing.copies), dict(listing.marks), dict(listing.unreadable)
    settled, replaced, freed = set(), set(), 0
    for action in done:
        if isinstance(action, CopyMarks):
            marks.update({mark.name: mark for mark in action.marks})
            continue
        if isinstance(action, Replicate):
            if copy := copies.get(action.subject):
                copies[action.subject] = copy.model_copy(update={"spare": action.parts})
            continue
        settled.add(action.subject)
        if isinstance(action, Copy | Delete):
            replaced.add(action.subject)
            unreadable.pop(action.subject, None)
            freed += gone.footprint if (gone := copies.pop(action.subject, None)) else 0
        if isinstance(action, Copy):
            copies[action.subject] = sealed or action.outcome
            freed -= copies[action.subject].footprint
    space = listing.space and listing.space._replace(free=listing.space.free + freed)
    leftovers = listing.leftovers - settled
    leases = tuple(s for s in listing.leases if s.purpose != "damage" or s.checkpoint not in replaced)
    return replace(
        listing,
        copies=copies,
        marks=marks,
        unreadable=unreadable,
        leftovers=leftovers,
        unclaimed=listing.unclaimed - settled,
        leases=leases,
        space=space,
    )


def applied(inventory: Inventory, done: list[Action]) -> Inventory:
    for tier in {action.tier for action in done}:
        inventory = inventory.having(tier, after(inventory[tier], [a for a in done if a.tier == tier]))
    return inventory
