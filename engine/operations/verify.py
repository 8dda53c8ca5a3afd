"""Verifies each copy by reading it back, and repairs a damaged one from the other copies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tierctl.engine.operations.components import base_of, steps
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.copy_verifier import CopyVerifier
from tierctl.engine.operations.repair import BaseLost, rewrite_copy
from tierctl.engine.storage.journal import ADDING_ACTIONS, Event, read_journal
from tierctl.engine.storage.thaw import Thawing, start_thaw
from tierctl.engine.storage.visibility import describe_share
from tierctl.errors import Corrupt, Error, Frozen, Missing
from tierctl.policies.planning.weights import WEIGHTS_STAY
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import is_mark_name
from tierctl.tiers.inventory import Listing
from tierctl.tiers.tier import Tier


@dataclass(frozen=True)
class Finding:
    """The result of verifying one copy, or one mark, on one tier."""

    subject: str
    """The id of a checkpoint or of its weights, or a mark's name."""
    tier: str
    state: Literal["ok", "damaged", "unreadable", "frozen", "repaired"]
    detail: str | None = None
    awaits_thaw: bool = False
    """Whether it is damaged and the only copy that can repair it is thawing."""
    affects: tuple[str, ...] = ()
    """If its base is damaged, the ids of all checkpoints that need that base on the tier."""

    @classmethod
    def of(cls, subject: str, tier: str, error: Error) -> "Finding":
        if isinstance(error, Frozen):
            return cls(subject, tier, "frozen", "it was not read")
        return cls(subject, tier, "damaged" if isinstance(error, Corrupt) else "unreadable", str(error))


def verify(context: CommandContext, only: str | None, tiers: list[str], *, repair: bool) -> Iterator[Finding]:
    """Yields a finding for each copy and bad mark on `tiers`, or for each copy of the checkpoint `only`."""
    context.require_tiers(tiers)
    verification = _Verification(context, context.run.listed(context.inventory))
    for finding in verification.examine(only, tiers):
        yield verification.repair(finding) if repair and finding.state == "damaged" else finding


def request_thaw(context: CommandContext, frozen: Finding) -> Finding:
    """Starts to thaw a frozen copy, and returns its finding with the expected time."""
    if not (checkpoint := context.inventory.with_weights.checkpoints.get(frozen.subject)):
        return frozen
    started = start_thaw(checkpoint, [context.run.tiers[frozen.tier]], Frozen(frozen.detail))
    return replace(frozen, detail=str(started))


class _Verification:
    """The state of one `verify`, which keeps it from reading a base, or failing to repair one, twice."""

    def __init__(self, context: CommandContext, tiers: list[str]) -> None:
        self._context = context
        self._verifiers = {name: CopyVerifier(context, context.run.tiers[name]) for name in tiers}
        self._unsealed = _weights_without_manifest(context)
        self._reported: set[tuple[str, str]] = set()
        """The tier and the id of each base whose damage has been reported."""
        self._lost: dict[tuple[str, str | None], BaseLost] = {}
        """For each tier and base that could not be repaired, why not."""

    def examine(self, only: str | None, tiers: list[str]) -> Iterator[Finding]:
        listings = {name: self._context.inventory[name] for name in tiers if name in self._verifiers}
        folders = (
            id
            for each in listings.values()
            for id in [*each.with_weights.copies, *each.with_weights.unreadable]
        )
        ids = set(map(layout.checkpoint_of, [*folders, *(id for _, id in self._unsealed)]))
        for id in sorted(ids & {only} if only else ids, key=lambda id: layout.parse_id(id)[1], reverse=True):
            for name, listing in listings.items():
                yield from self._examine_checkpoint(id, name, listing)
        for name, listing in listings.items():
            for mark in [] if only else sorted({*listing.marks, *listing.unreadable_marks}):
                try:
                    self._context.run.tiers[name].mark(mark)  # A listing reads each mark on one tier only.
                except Missing:
                    continue
                except Error as error:
                    yield Finding.of(mark, name, error)

    def repair(self, damage: Finding) -> Finding:
        """Tries to repair a damaged copy or mark, and returns its finding afterwards."""
        tier = self._context.run.tiers[damage.tier]
        try:
            if is_mark_name(damage.subject):
                _rewrite_mark(self._context, damage.subject, tier)
            else:
                self._rewrite_copy(damage.subject, tier)
        except Thawing as thawing:
            return replace(damage, detail=f"{damage.detail}; to repair it: {thawing}", awaits_thaw=True)
        except Error as error:
            return replace(damage, detail=f"{damage.detail}; it cannot be repaired: {error}")
        return damage if self._context.dry_run else replace(damage, state="repaired")

    def _examine_checkpoint(self, id: str, tier: str, listing: Listing) -> Iterator[Finding]:
        weights, copy = layout.weights_id(id), self._verifiers[tier].copies.get(id)
        if id in listing.unreadable:
            yield Finding.of(id, tier, listing.unreadable[id])
        if not copy and weights in listing.unreadable_weights:
            yield Finding.of(weights, tier, listing.unreadable_weights[weights])
        if not copy and (tier, weights) in self._unsealed:
            where = self._context.run.tiers[tier].describe(weights)
            yield Finding(weights, tier, "damaged", f"{where} has lost its manifest")
        if copy and (finding := self._examine_copy(copy, tier)):
            if finding.state == "frozen" and copy.id in listing.with_weights.damaged:
                finding = Finding(copy.id, tier, "damaged", "bad bytes were found in it before it froze")
            yield finding

    def _examine_copy(self, copy: Manifest, tier: str) -> Finding | None:
        """Reads one copy to its end. Returns None if it has been pruned since it was listed."""
        try:
            faults = self._verifiers[tier].faults(copy)
        except Missing:
            return None
        except Error as error:
            return Finding.of(copy.id, tier, error)
        if not faults:
            return Finding(copy.id, tier, "ok", f"a share: {describe_share(copy)}" if copy.is_share else None)
        details, needing = list(map(str, faults.values())), []
        if (base := base_of(copy)) and base in faults:
            needing = self._verifiers[tier].needing(base)
            if (tier, base) not in self._reported:
                self._reported.add((tier, base))
                details.append(f"the damage to that base affects {steps(needing)}")
        affects = tuple(sorted(other.checkpoint_id for other in needing))
        return Finding(copy.id, tier, "damaged", "; ".join(details), affects=affects)

    def _rewrite_copy(self, id: str, tier: Tier) -> None:
        verifier = self._verifiers[tier.name]
        copy = verifier.copies.get(layout.checkpoint_of(id))
        base = tier.name, base_of(copy) if copy else None
        if base in self._lost:
            raise self._lost[base]
        try:
            weights_first = layout.is_id(id) and layout.weights_id(id) in verifier.damaged
            rewrite_copy(self._context, id, tier, weights_first=weights_first)
        except BaseLost as error:
            if base[1]:
                self._lost[base] = error
            raise
        if self._context.dry_run:
            return
        copy = tier.manifest(id)
        verifier.after_repair(copy)
        finding = self._examine_copy(copy, tier.name)
        # A copy that freezes at once cannot be read back, but the store has checked it.
        if finding and finding.state not in ("ok", "frozen"):
            raise Corrupt(f"it is bad again after rewriting: {finding.detail}")


def _weights_without_manifest(context: CommandContext) -> set[tuple[str, str]]:
    """The tier and the id of weights that were kept alone and have lost their manifest.

    Only the journal can tell them from what an unfinished copy left. An empty folder does not count, since
    a power cut can bring back one that was deleted.
    """
    listings = context.inventory.listings.items()
    with_files = ((tier, id) for tier, each in listings for id in each.unclaimed & each.pending)
    unsealed = {(tier, id) for tier, id in with_files if layout.is_weights_id(id)}
    is_kept = {}
    for event in read_journal(context.run, context.run.listed(context.inventory)) if unsealed else ():
        if event.checkpoint and not event.error and event.action in (*ADDING_ACTIONS, "delete"):
            place = event.tier, layout.weights_id(event.checkpoint)
            is_kept[place] = event.action != "delete" or event.reason.endswith(WEIGHTS_STAY)
    return {place for place in unsealed if is_kept.get(place)}


def _rewrite_mark(context: CommandContext, name: str, tier: Tier) -> None:
    mark = context.inventory.marks.by_name.get(name)
    if mark is None:
        raise Corrupt("no tier has a good copy of this mark; nothing is pruned until its files are removed")
    if not context.dry_run:
        tier.add_mark(mark)
    context.record(Event(action="repair", tier=tier.name, reason=f"the mark {name} was damaged"))
