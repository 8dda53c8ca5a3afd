"""Reads copies back, each by itself, and rewrites the damaged ones from the others."""

from collections.abc import Iterator
from contextlib import suppress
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


@dataclass(frozen=True)
class Finding:
    subject: str
    """A checkpoint's id, or a mark's name."""
    tier: str
    state: Literal["ok", "damaged", "unreadable", "frozen", "repaired"]
    detail: str | None = None
    awaits_thaw: bool = False
    """It is damaged, and the copy that can mend it is thawing."""

    @classmethod
    def of(cls, subject: str, tier: str, error: Error) -> "Finding":
        if isinstance(error, Frozen):
            return cls(subject, tier, "frozen", "it was not read")
        return cls(subject, tier, "damaged" if isinstance(error, Corrupt) else "unreadable", str(error))


def verify(
    operator: CommandContext, only: str | None, tiers: list[str], *, repair: bool
) -> Iterator[Finding]:
    """One finding for each copy of the checkpoint `only`, or of all; and one for each bad mark."""
    operator.require_tiers(tiers)
    for finding in _examine(operator, only, tiers):
        if repair and finding.state == "damaged":
            yield _repair(operator, finding)
        else:
            yield finding


def thawed(operator: CommandContext, frozen: Finding) -> Finding:
    """Starts the thaw of that copy, and says so."""
    if not (checkpoint := operator.inventory.checkpoints.get(frozen.subject)):
        return frozen
    started = start_thaw(checkpoint, [operator.run.tiers[frozen.tier]], Frozen(frozen.detail))
    return replace(frozen, detail=str(started))


def _examine(operator: CommandContext, only: str | None, tiers: list[str]) -> Iterator[Finding]:
    listings = {name: operator.inventory[name] for name in tiers}
    ids = {id for listing in listings.values() for id in [*listing.copies, *listing.unreadable]}
    for id in sorted(ids & {only} if only else ids, key=lambda id: layout.parse_id(id)[1], reverse=True):
        for name, listing in listings.items():
            if id in listing.unreadable:
                yield Finding.of(id, name, listing.unreadable[id])
            elif id in listing.copies:
                for found in _examine_copy(operator, listing.copies[id], operator.run.tiers[name]):
                    if found.state == "frozen" and id in listing.damaged:
                        yield Finding(id, name, "damaged", "bad bytes were found in it before it froze")
                    else:
                        yield found
    for name, listing in listings.items():
        for mark in [] if only else sorted({*listing.marks, *listing.unreadable_marks}):
            try:
                operator.run.tiers[name].mark(mark)  # A listing reads each mark on one tier only.
            except Missing:
                continue
            except Error as error:
                yield Finding.of(mark, name, error)


def _examine_copy(operator: CommandContext, copy: Manifest, tier: Tier) -> Iterator[Finding]:
    """Nothing, if it has been pruned since it was listed."""
    rate = operator.run.policy.tier(tier.name).bandwidth
    try:
        with (
            operator.meter(
                f"step {copy.step}: verifying {tier.name}", copy.held_bytes or copy.bytes
            ) as progress,
            Reader(copy, [tier], notes_damage=not operator.dry_run) as reader,
        ):
            read_all(reader, RateLimiter(rate, progress))
            _refuse_trailing_bytes(reader, tier)
    except Missing:
        return
    except Error as error:
        yield Finding.of(copy.id, tier.name, reader.faults.get(tier.name, error))
    else:
        if copy.id in operator.inventory[tier.name].damaged and not operator.dry_run:
            with suppress(TierError):
                tier.lift(copy.id, "damage")
        yield Finding(copy.id, tier.name, "ok", f"a share: {describe_share(copy)}" if copy.is_share else None)


def _refuse_trailing_bytes(reader: Reader, tier: Tier) -> None:
    """No read of tierctl's would meet them, but other readers of safetensors refuse such a file."""
    files = CopyFiles.of(tier, tier.manifest(reader.checkpoint.id))
    for record in reader.records():
        for file in filter(files.has_trailing_bytes, record.files):
            raise Corrupt(f"{files.describe(file)} is longer than what was saved")


def _repair(operator: CommandContext, damage: Finding) -> Finding:
    tier = operator.run.tiers[damage.tier]
    try:
        if is_mark_name(damage.subject):
            _rewrite_mark(operator, damage.subject, tier)
        else:
            _rewrite_copy(operator, damage.subject, tier)
    except Thawing as thawing:
        return replace(damage, detail=f"{damage.detail}; to repair it: {thawing}", awaits_thaw=True)
    except Error as error:
        return replace(damage, detail=f"{damage.detail}; it cannot be repaired: {error}")
    return damage if operator.dry_run else replace(damage, state="repaired")


def _rewrite_mark(operator: CommandContext, name: str, tier: Tier) -> None:
    mark = operator.inventory.marks.by_name.get(name)
    if mark is None:
        raise Corrupt("no tier has a good copy of this mark; nothing is pruned until its files are removed")
    if not operator.dry_run:
        tier.add_mark(mark)
    operator.record(Event(action="repair", tier=tier.name, reason=f"the mark {name} was damaged"))


def _rewrite_copy(operator: CommandContext, id: str, tier: Tier) -> None:
    """The damaged copy is a source too: its other chunks may be the only good ones."""
    checkpoint = operator.inventory.checkpoints.get(id)
    if checkpoint is None or not (holders := operator.holders(checkpoint)):
        raise Corrupt("no tier has a good manifest of it")
    sources = sorted(holders, key=lambda holder: holder is tier)
    if operator.dry_run:  # It has noted no damage, so that copy would pass for a good source.
        sources = [holder for holder in sources if holder is not tier]
    copy = Copy(checkpoint, tier.name, "repairs a damaged copy")
    if tier.driver.per_node:  # A share stays one.
        copy = Copy.to(operator.run.policy.tier(tier.name), operator.inventory, id, copy.reason)
    try:
        operator.copy(copy, sources, rewrite=True)
    except Frozen as error:
        raise start_thaw(checkpoint, sources, error) from None
    for finding in [] if operator.dry_run else _examine_copy(operator, tier.manifest(id), tier):
        if finding.state not in ("ok", "frozen"):  # What freezes at once was checked by the store.
            raise Corrupt(f"it is bad again after rewriting: {finding.detail}")
