"""What is stored on a run's tiers, as immutable values. `tiers.listing` reads them from storage."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tierctl.errors import Error, NewerFormat
from tierctl.tiers import layout
from tierctl.tiers.driver import Space
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark, Pin, Receipt
from tierctl.tiers.format.run_marks import RunMarks


@dataclass(frozen=True)
class Listing:
    """What one tier holds of one run."""

    copies: Mapping[str, Manifest] = field(default_factory=dict)
    """The manifests of the sealed copies, by checkpoint id."""
    unreadable: Mapping[str, Error] = field(default_factory=dict)
    """Checkpoints whose manifest exists, but is damaged or has a newer format."""
    leftovers: frozenset[str] = frozenset()
    """Checkpoints with files or leases that a crash or a failure left behind, and that no process uses."""
    half_deleted: frozenset[str] = frozenset()
    """The leftovers of an interrupted deletion."""
    unclaimed: frozenset[str] = frozenset()
    """Folders with no manifest and no lease. A crash leaves a lease, so these may have lost a manifest."""
    weights: Mapping[str, Manifest] = field(default_factory=dict)
    """The manifests of the sealed weights components, by their ids, with or without their checkpoints."""
    unreadable_weights: Mapping[str, Error] = field(default_factory=dict)
    components: frozenset[str] = frozenset()
    """The ids of all components' folders. A base has no manifest, so only this lists it."""
    lost_components: frozenset[str] = frozenset()
    """The components that a sealed copy needs, and whose folders are gone."""
    pending: frozenset[str] = frozenset()
    """Checkpoints and weights without a visible manifest that may have or get one, and so need components."""
    leases: tuple[Lease, ...] = ()
    marks: Mapping[str, Mark] = field(default_factory=dict)
    """The marks by name, without those that a summary on this tier has replaced."""
    unreadable_marks: Mapping[str, Error] = field(default_factory=dict)
    space: Space | None = None
    error: Error | None = None
    """Why the tier could not be listed. The other fields are then empty."""

    @cached_property
    def damaged(self) -> set[str]:
        """The sealed copies that lack a component, or in whose files a reader has found bad bytes."""
        if not (bad := self._bad_folders):
            return set()
        return {id for id, copy in self.copies.items() if id in bad or not bad.isdisjoint(copy.components)}

    @cached_property
    def damaged_bases(self) -> list[str]:
        """The bases that are gone or have known bad bytes, and that a sealed copy needs."""
        return sorted(id for id in self._bad_folders if layout.is_base_id(id) and id in self.folder_sizes)

    @cached_property
    def _bad_folders(self) -> frozenset[str]:
        return self.lost_components | {lease.checkpoint for lease in self.leases if lease.purpose == "damage"}

    @cached_property
    def weights_only(self) -> dict[str, Manifest]:
        """The weights whose checkpoints have no sealed copy on this tier."""
        return {id: copy for id, copy in self.weights.items() if copy.checkpoint_id not in self.copies}

    @cached_property
    def unsealed_weights(self) -> dict[str, Manifest]:
        """The weights that have lost their manifest, each with the one that its sealed checkpoint implies."""
        newer = (id for id, error in self.unreadable_weights.items() if isinstance(error, NewerFormat))
        ids = filter(layout.is_weights_id, self.components.difference(self.weights, newer))
        wholes = {id: self.copies.get(layout.checkpoint_of(id)) for id in ids}
        return {id: copy.weights_only() for id, copy in wholes.items() if copy and id in copy.components}

    @cached_property
    def with_weights(self) -> "Listing":
        """This listing, with the weights among its `copies`. A joined copy also stands for its weights."""
        joined = (copy.weights_only() for copy in self.copies.values() if copy.joined and copy.weights)
        weights = {**{copy.id: copy for copy in joined}, **self.weights}
        if not (weights or self.unreadable_weights):
            return self
        unreadable = {**self.unreadable, **self.unreadable_weights}
        return replace(self, copies={**self.copies, **weights}, unreadable=unreadable)

    @cached_property
    def folder_sizes(self) -> dict[str, int]:
        """The bytes in the folder of each sealed copy, and of each component that one needs."""
        forms: dict[tuple[str, str | None], int] = {}  # After a change of `compress`, a base has both forms.
        for copy in (*self.copies.values(), *self.weights.values()):
            if not (copy.joined and copy.is_weights_only):
                for id, size in ((copy.id, copy.own_bytes), *copy.components.items()):
                    form = id, copy.compression if layout.is_base_id(id) else None
                    forms[form] = max(size, forms.get(form, 0))
        sizes: dict[str, int] = {}
        for (id, _), size in forms.items():
            sizes[id] = sizes.get(id, 0) + size
        return sizes

    def needing(self, component: str) -> list[str]:
        """The copies that need a component, or that may need it because their manifests cannot be read."""
        sealed = (*self.copies.values(), *self.weights.values())
        unknown = {*self.pending, *self.unreadable, *self.unreadable_weights}
        if layout.is_weights_id(component):
            unknown &= {layout.checkpoint_of(component)}
        return sorted(unknown.union(copy.id for copy in sealed if component in copy.components))

    def freed_by(self, ids: Collection[str]) -> int:
        """The bytes that deleting these copies or weights frees, with the bases that nothing else needs."""
        sealed = {**self.copies, **self.weights}
        needed = {component for id, copy in sealed.items() if id not in ids for component in copy.components}
        bases = {base.id for id in ids if id in sealed and (base := sealed[id].base)}
        return sum(self.folder_sizes.get(id, 0) for id in {*ids, *bases} - needed)

    @cached_property
    def unneeded_bases(self) -> list[str]:
        return sorted(id for id in self.components if layout.is_base_id(id) and not self.needing(id))

    def leftover_reason(self, leftover: str) -> str:
        """Explain why a checkpoint is in `leftovers`."""
        if leftover in self.with_weights.copies or leftover in self.with_weights.unreadable:
            return "work on this sealed copy was interrupted"
        return "its deletion was interrupted" if leftover in self.half_deleted else "left unsealed"

    @property
    def used(self) -> int:
        """The bytes that the sealed copies take up. A component counts once."""
        if self.components:
            return sum(self.folder_sizes.values())
        return sum(copy.footprint for copy in self.copies.values())


@dataclass(frozen=True)
class Inventory:
    """The listings of a run's tiers, fastest first."""

    listings: Mapping[str, Listing]
    has_weights: bool = False
    """Whether weights count as copies, as in `with_weights`."""

    def __getitem__(self, tier: str) -> Listing:
        return self.listings[tier]

    def with_listing(self, tier: str, listing: Listing) -> "Inventory":
        """Return a new inventory in which the listing of `tier` is replaced by `listing`."""
        return Inventory({**self.listings, tier: listing})

    @cached_property
    def with_weights(self) -> "Inventory":
        """This inventory, in which weights are copies too, by their own ids.

        It is for code that reads, copies or deletes any folder. It must not be used to choose a checkpoint.
        """
        if self.has_weights:
            return self
        return Inventory({tier: listing.with_weights for tier, listing in self.listings.items()}, True)

    @cached_property
    def marks(self) -> RunMarks:
        return RunMarks(mark for listing in self.listings.values() for mark in listing.marks.values())

    @cached_property
    def unreadable_marks(self) -> dict[str, Error]:
        """The marks of which no tier has a readable copy."""
        found = (item for listing in self.listings.values() for item in listing.unreadable_marks.items())
        return {name: error for name, error in found if not self.marks.has(name)}

    @property
    def newer_marks(self) -> list[NewerFormat]:
        """The errors for the marks that a later release wrote."""
        return [error for error in self.unreadable_marks.values() if isinstance(error, NewerFormat)]

    @property
    def newer_format_errors(self) -> list[NewerFormat]:
        """The errors for the manifests and marks that a later release wrote."""
        listings = self.with_weights.listings.values()
        errors = (error for listing in listings for error in listing.unreadable.values())
        return [*(error for error in errors if isinstance(error, NewerFormat)), *self.newer_marks]

    def require_known_marks(self) -> None:
        """Raise NewerFormat if a later release wrote a mark.

        That mark may be a rollback, so a name like "latest" cannot be resolved, and the next generation is
        unknown.
        """
        if newer := self.newer_marks:
            raise newer[0]

    @cached_property
    def copies(self) -> dict[str, Mapping[str, Manifest]]:
        """Each tier's copies. For a tier that could not be listed, they are taken from the receipts."""
        receipts = [r for r in self.marks.of(Receipt) if self.has_weights or not r.manifest.is_weights_only]
        return {
            tier: {r.manifest.id: r.manifest for r in receipts if r.tier == tier}
            if listing.error
            else listing.copies
            for tier, listing in self.listings.items()
        }

    @cached_property
    def checkpoints(self) -> dict[str, Manifest]:
        """Every checkpoint with a copy, oldest first."""
        found = {id: manifest for copies in self.copies.values() for id, manifest in copies.items()}
        found |= {id: manifest.as_saved() for id, manifest in found.items() if manifest.is_share}
        return dict(sorted(found.items(), key=lambda item: item[1].position))

    @cached_property
    def shares(self) -> dict[str, Manifest]:
        """This node's shares (partial copies), by checkpoint id. Each is from the fastest tier with one."""
        listings = reversed(list(self.listings.values()))
        return {id: copy for listing in listings for id, copy in listing.copies.items() if copy.is_share}

    @cached_property
    def lost_pins(self) -> list[Pin]:
        """The pins whose label refers to nothing that is listed or is being written.

        Weights do not count for a checkpoint that was whole when it was pinned.
        """
        both = self.with_weights
        listings = both.listings.values()
        leases = (lease for listing in listings for lease in listing.leases)
        written = (lease.checkpoint for lease in leases if lease.purpose == "write")
        present = {*both.checkpoints, *written, *(id for listing in listings for id in listing.unreadable)}
        labels_found = {pin.label for pin in self.marks.pins if {pin.checkpoint, pin.subject} & present}
        return [pin for pin in self.marks.pins if pin.label not in labels_found]

    @cached_property
    def protected_unsealed(self) -> list[tuple[str, str]]:
        """The (tier, checkpoint) of each pinned or final checkpoint that has only unsealed files left."""
        pinned = {pin.subject for pin in self.lost_pins}
        found = ((tier, id) for tier, listing in self.listings.items() for id in sorted(listing.unclaimed))
        named = ((tier, id) for tier, id in found if id in pinned or self.marks.is_final(id))
        return [(tier, id) for tier, id in named if id not in self.with_weights.checkpoints]

    def is_split(self, checkpoint: str) -> bool:
        """Whether no reachable tier has all parts of the checkpoint."""
        copies = (self[tier].copies[checkpoint] for tier in self.sources(checkpoint))
        return checkpoint in self.shares and all(copy.is_share for copy in copies)

    def marks_lacking_on(self, tier: str) -> tuple[Mark, ...]:
        """The marks that `tier` lacks, which should be copied to it.

        Receipts are left out, since only the home tier stores them. A mark that `tier` has in a newer format
        counts as present, so that its file is never overwritten.
        """
        listing = self[tier]
        newer = (name for name, error in listing.unreadable_marks.items() if isinstance(error, NewerFormat))
        present = {*listing.marks, *newer}
        lacking = (mark for mark in self.marks.current if mark.name not in present)
        return tuple(mark for mark in lacking if not isinstance(mark, Receipt))

    def holders(self, checkpoint: str) -> list[str]:
        """The tiers that have a copy, including those that are known only from a receipt."""
        return [tier for tier, copies in self.copies.items() if checkpoint in copies]

    def sources(self, checkpoint: str) -> list[str]:
        """The tiers that have a copy and that this process could list."""
        return [tier for tier, listing in self.listings.items() if checkpoint in listing.copies]
