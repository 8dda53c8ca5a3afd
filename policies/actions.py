"""What a plan consists of, and what each action does to an inventory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.manifest import Manifest
from tierctl.tiers.marks import Mark


@dataclass(frozen=True)
class Copy:
    checkpoint: Manifest
    tier: str
    reason: str
    urgent: bool = False
    """A save is waiting for it, so the mover makes it whatever the tier's `promote`."""
    obstacle: str | None = None
    """Why it cannot be made as things stand: there is no room."""

    @property
    def subject(self) -> str:
        return self.checkpoint.id


@dataclass(frozen=True)
class Delete:
    subject: str
    tier: str
    reason: str
    relies_on: tuple[tuple[str, str], ...] = ()
    """The (tier, checkpoint) of the copies that make it safe; they are looked at again first."""
    forced: bool = False
    """Space has run out, so the mover's own reading does not put it off."""
    for_room: bool = False
    """A later tier still wants it, but it stands in the way of a newer checkpoint."""


@dataclass(frozen=True)
class Sweep:
    """Remove what a crash left of an unsealed copy."""

    subject: str
    tier: str
    reason: str = "left unsealed"


@dataclass(frozen=True)
class CopyMarks:
    marks: tuple[Mark, ...]
    tier: str
    subject: str = "marks"


Action = Copy | Delete | Sweep | CopyMarks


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
        settled.add(action.subject)
        if isinstance(action, Copy | Delete):
            replaced.add(action.subject)
            unreadable.pop(action.subject, None)
            freed += gone.footprint if (gone := copies.pop(action.subject, None)) else 0
        if isinstance(action, Copy):
            copies[action.subject] = sealed or action.checkpoint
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
        leases=leases,
        space=space,
    )


def applied(inventory: Inventory, done: list[Action]) -> Inventory:
    for tier in {action.tier for action in done}:
        inventory = inventory.having(tier, after(inventory[tier], [a for a in done if a.tier == tier]))
    return inventory
