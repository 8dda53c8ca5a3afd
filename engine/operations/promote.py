"""Copies one checkpoint to a tier whatever that tier's rules say, or makes the copies that are pending."""

import time
from functools import partial

from tierctl.engine.mover.sent_bytes import reusable_components
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.maintenance import catch_up
from tierctl.engine.storage.room import require_room
from tierctl.engine.storage.thaw import once_thawed, start_thaw
from tierctl.errors import Frozen, Refused, TierError, UsageError
from tierctl.policies.planning.actions import Copy, CopyMarks
from tierctl.policies.planning.lineage import LATEST, Name
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.util.log import ignoring

HOLD = 86400
"""For this many seconds, no keep rule deletes a copy that was promoted by hand."""


def promote_pending(context: CommandContext, *, wait: bool) -> Frozen | None:
    """Makes the copies that the `auto` tiers lack. Failures are recorded in `context`.

    Returns the error of a thaw that is under way, which the caller raises if nothing else has failed.
    """
    try:
        once_thawed(partial(catch_up, context), wait=wait)
    except Frozen as error:
        if context.failures:  # A retry would not fix these, so the thaw becomes one failure among them.
            context.fail(error)
        return error
    return None


def promote_named(
    context: CommandContext, name: Name | None, to: str | None, source: str | None, *, wait: bool
) -> tuple[Manifest, str]:
    """Promotes a checkpoint, by default the latest, and returns it with the tier that it is now on.

    It promotes only the weights if no more is left, or if the tier takes only weights and there is no pin.
    """
    for tier in (source, to):
        if tier is not None:
            context.run.tier(tier)  # Raises for an unknown tier.
    checkpoint = context.find(LATEST if name is None else name, or_weights=True)
    to = _next_tier_down(context, checkpoint, source) if to is None else to
    is_pinned = checkpoint.id in context.inventory.marks.labels
    is_there = checkpoint.id in context.inventory[to].copies
    if checkpoint.weights and context.run.policy.tier(to).takes_only_weights and not (is_pinned or is_there):
        checkpoint = context.inventory.with_weights.checkpoints.get(
            layout.weights_id(checkpoint.id), checkpoint
        )
    once_thawed(partial(promote, context, checkpoint, to, source), wait=wait)
    return checkpoint, to


def _next_tier_down(context: CommandContext, checkpoint: Manifest, source: str | None) -> str:
    """The tier below `source`, or else below the lowest copy. If there is none below, the last tier."""
    names = list(context.run.tiers)
    lowest = (
        context.run.tier(source).name if source else context.inventory.with_weights.holders(checkpoint.id)[-1]
    )
    if source == names[-1]:
        raise UsageError(f'tier "{source}" is the last; to copy up from it, name the tier to copy to')
    return names[min(names.index(lowest) + 1, len(names) - 1)]


def promote(context: CommandContext, checkpoint: Manifest, to: str, source: str | None) -> None:
    """Copy the checkpoint to the tier `to`, and protect it there with a "hold" lease for `HOLD` seconds.

    If the tier already has a copy, an intact one only gets the lease, and a damaged one is also rewritten.
    """
    tier = context.run.tier(to)
    inventory = context.inventory.with_weights
    settings, listing = context.run.policy.tier(to), inventory[to]
    if source == to:
        raise UsageError(f'the tier "{to}" is named as both the source and the destination')
    if listing.error:
        raise listing.error
    if checkpoint.is_weights_only and settings.is_memory:
        raise Refused(
            f'only the weights of step {checkpoint.step} are left, and the memory tier "{to}" holds whole '
            "checkpoints; name a tier on a disk"
        )
    allowed = context.run.sources(context.inventory, checkpoint, source)
    sources = [holder for holder in context.holders(checkpoint) if holder in allowed]
    is_there, is_damaged = checkpoint.id in listing.copies, checkpoint.id in listing.damaged
    reason = "repairs a damaged copy" if is_damaged else "promoted by hand"
    copy = Copy.to(settings, inventory, checkpoint.id, reason)
    if not is_there:
        size = copy.size if settings.is_memory else copy.bytes_lacking(context.inventory[to])
        require_room(settings, context.inventory[to], checkpoint.step, size)

    # The hold comes first, or a running mover could delete the copy as soon as it is sealed.
    hold = Lease(checkpoint.id, "hold", int(time.time() + HOLD))
    if not context.dry_run:
        tier.add_lease(hold)
    try:
        if is_damaged or not is_there:
            if not tier.driver.in_memory and (marks := context.inventory.marks_lacking_on(to)):
                context.perform(CopyMarks(marks, to))
            context.copy(copy, sources, rewrite=is_damaged)
    except BaseException as error:
        with ignoring(TierError, doing="removing the hold of a copy that failed"):
            tier.remove_lease(hold)
        if isinstance(error, Frozen):
            present = reusable_components(tier, context.inventory[to])
            raise start_thaw(checkpoint, sources, error, without=present) from None
        raise
