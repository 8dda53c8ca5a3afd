"""Verifies each copy by reading it back, and repairs a damaged one from the other copies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.thaw import Thawing, start_thaw
from tierctl.engine.storage.transfer import RateLimiter, read_all
from tierctl.engine.storage.visibility import describe_share
from tierctl.errors import Corrupt, Error, Frozen, Missing, TierError
from tierctl.policies.planning.actions import Copy
from tierctl.tiers import layout
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import is_mark_name
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring


@dataclass(frozen=True)
class Finding:
    """The result of verifying one copy, or one mark, on one tier."""

    subject: str
    """A checkpoint's id, or a mark's name."""
    tier: str
    state: Literal["ok", "damaged", "unreadable", "frozen", "repaired"]
    detail: str | None = None
    awaits_thaw: bool = False
    """Whether it is damaged and the only copy that can repair it is thawing."""

    @classmethod
    def of(cls, subject: str, tier: str, error: Error) -> "Finding":
        if isinstance(error, Frozen):
            return cls(subject, tier, "frozen", "it was not read")
        return cls(subject, tier, "damaged" if isinstance(error, Corrupt) else "unreadable", str(error))


def verify(context: CommandContext, only: str | None, tiers: list[str], *, repair: bool) -> Iterator[Finding]:
    """Yields a finding for each copy and bad mark on `tiers`, or for each copy of the checkpoint `only`."""
    context.require_tiers(tiers)
    for finding in _examine(context, only, tiers):
        yield _repair(context, finding) if repair and finding.state == "damaged" else finding


def request_thaw(context: CommandContext, frozen: Finding) -> Finding:
    """Starts to thaw a frozen copy, and returns its finding with the expected time."""
    if not (checkpoint := context.inventory.checkpoints.get(frozen.subject)):
        return frozen
    started = start_thaw(checkpoint, [context.run.tiers[frozen.tier]], Frozen(frozen.detail))
    return replace(frozen, detail=str(started))


def _examine(context: CommandContext, only: str | None, tiers: list[str]) -> Iterator[Finding]:
    listings = {name: context.inventory[name] for name in tiers}
    ids = {id for listing in listings.values() for id in [*listing.copies, *listing.unreadable]}
    for id in sorted(ids & {only} if only else ids, key=lambda id: layout.parse_id(id)[1], reverse=True):
        for name, listing in listings.items():
            if id in listing.unreadable:
                yield Finding.of(id, name, listing.unreadable[id])
            elif id in listing.copies and (finding := _examine_copy(context, listing.copies[id], name)):
                if finding.state == "frozen" and id in listing.damaged:
                    finding = Finding(id, name, "damaged", "bad bytes were found in it before it froze")
                yield finding
    for name, listing in listings.items():
        for mark in [] if only else sorted({*listing.marks, *listing.unreadable_marks}):
            try:
                context.run.tiers[name].mark(mark)  # A listing reads each mark on one tier only.
            except Missing:
                continue
            except Error as error:
                yield Finding.of(mark, name, error)


def _examine_copy(context: CommandContext, copy: Manifest, tier_name: str) -> Finding | None:
    """Reads one copy to its end. Returns None if it has been pruned since it was listed."""
    tier = context.run.tiers[tier_name]
    meter = context.meter(f"step {copy.step}: verifying {tier.name}", copy.held_bytes or copy.bytes)
    try:
        with meter as progress, Reader(copy, [tier], records_damage=not context.dry_run) as reader:
            read_all(reader, RateLimiter(context.run.bandwidth(tier), progress))
            _refuse_trailing_bytes(reader, tier)
    except Missing:
        return None
    except Error as error:
        return Finding.of(copy.id, tier.name, reader.faults.get(tier.name, error))
    if copy.id in context.inventory[tier.name].damaged and not context.dry_run:
        with ignoring(TierError, doing=f"removing the record of damage from {copy.id}"):
            tier.remove_leases(copy.id, "damage")
    return Finding(copy.id, tier.name, "ok", f"a share: {describe_share(copy)}" if copy.is_share else None)


def _refuse_trailing_bytes(reader: Reader, tier: Tier) -> None:
    """Raises Corrupt for a file that is too long. tierctl can read it, but safetensors refuses it."""
    files = CopyFiles.of(tier, tier.manifest(reader.checkpoint.id))
    for record in reader.records():
        for file in filter(files.has_trailing_bytes, record.files):
            raise Corrupt(f"{files.describe(file)} is longer than what was saved")


def _repair(context: CommandContext, damage: Finding) -> Finding:
    """Tries to repair a damaged copy or mark, and returns its finding afterwards."""
    tier = context.run.tiers[damage.tier]
    try:
        if is_mark_name(damage.subject):
            _rewrite_mark(context, damage.subject, tier)
        else:
            _rewrite_copy(context, damage.subject, tier)
    except Thawing as thawing:
        return replace(damage, detail=f"{damage.detail}; to repair it: {thawing}", awaits_thaw=True)
    except Error as error:
        return replace(damage, detail=f"{damage.detail}; it cannot be repaired: {error}")
    return damage if context.dry_run else replace(damage, state="repaired")


def _rewrite_mark(context: CommandContext, name: str, tier: Tier) -> None:
    mark = context.inventory.marks.by_name.get(name)
    if mark is None:
        raise Corrupt("no tier has a good copy of this mark; nothing is pruned until its files are removed")
    if not context.dry_run:
        tier.add_mark(mark)
    context.record(Event(action="repair", tier=tier.name, reason=f"the mark {name} was damaged"))


def _rewrite_copy(context: CommandContext, id: str, tier: Tier) -> None:
    """Rewrites a copy from all copies, itself included: its other chunks may be the only good ones."""
    checkpoint = context.inventory.checkpoints.get(id)
    if checkpoint is None or not (holders := context.holders(checkpoint)):
        raise Corrupt("no tier has a good manifest of it")
    sources = sorted(holders, key=lambda holder: holder is tier)
    if context.dry_run:  # A dry run records no damage, so this copy would count as a good source.
        sources = [holder for holder in sources if holder is not tier]
    copy = Copy(checkpoint, tier.name, "repairs a damaged copy")
    if tier.driver.per_node:  # A node's share is rewritten as the same share.
        copy = Copy.to(context.run.policy.tier(tier.name), context.inventory, id, copy.reason)
    try:
        context.copy(copy, sources, rewrite=True)
    except Frozen as error:
        raise start_thaw(checkpoint, sources, error) from None
    finding = None if context.dry_run else _examine_copy(context, tier.manifest(id), tier.name)
    # A copy that freezes at once cannot be read back, but the store has checked it.
    if finding and finding.state not in ("ok", "frozen"):
        raise Corrupt(f"it is bad again after rewriting: {finding.detail}")
