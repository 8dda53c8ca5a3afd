"""Copies one checkpoint to one tier, down or up, whatever the tier's rules."""

import time
from contextlib import suppress

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.thaw import start_thaw
from tierctl.errors import Frozen, Full, TierError, UsageError
from tierctl.policies.planning.actions import Copy, CopyMarks
from tierctl.policies.planning.planner import no_room, room_on
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest

HOLD = 86400
"""For this many seconds, no keep rule deletes a copy that was promoted by hand."""


def next_tier_down(operator: CommandContext, checkpoint: Manifest, source: str | None) -> str:
    """Below `source`, or else below the lowest copy; the last tier if there is none below."""
    names = list(operator.run.tiers)
    lowest = operator.run.tier(source).name if source else operator.inventory.holders(checkpoint.id)[-1]
    if source == names[-1]:
        raise UsageError(f'tier "{source}" is the last; to copy up from it, name a tier with --to')
    return names[min(names.index(lowest) + 1, len(names) - 1)]


def promote(operator: CommandContext, checkpoint: Manifest, to: str, source: str | None) -> None:
    tier, listing = operator.run.tier(to), operator.inventory[to]
    if source == to:
        raise UsageError(f'--from and --to both name the tier "{to}"')
    if listing.error:
        raise listing.error
    sources = operator.run.sources(operator.inventory, checkpoint, source)
    sources = [holder for holder in operator.holders(checkpoint) if holder in sources]
    is_there, is_damaged = checkpoint.id in listing.copies, checkpoint.id in listing.damaged
    settings = operator.run.policy.tier(to)
    reason = "repairs a damaged copy" if is_damaged else "promoted by hand"
    copy = Copy.to(settings, operator.inventory, checkpoint.id, reason)
    if not is_there and copy.size > (room := room_on(settings, operator.inventory)):
        raise Full(no_room(settings, checkpoint.step, copy.size, room))

    # The hold comes first, or a running mover could delete the copy as soon as it is sealed.
    hold = Lease(checkpoint.id, "hold", int(time.time() + HOLD))
    if not operator.dry_run:
        tier.add_lease(hold)
    try:
        if is_damaged or not is_there:
            if not tier.driver.in_memory and (marks := operator.inventory.marks_lacking_on(to)):
                operator.perform(CopyMarks(marks, to))
            operator.copy(copy, sources, rewrite=is_damaged)
    except BaseException as error:
        with suppress(TierError):
            tier.remove_lease(hold)
        if isinstance(error, Frozen):
            raise start_thaw(checkpoint, sources, error) from None
        raise
