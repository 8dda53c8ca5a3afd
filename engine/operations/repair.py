"""Rewrites a damaged copy from the intact chunks of every copy that has some of its bytes."""

import time

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.thaw import start_thaw
from tierctl.engine.storage.transfer import RateLimiter, transfer
from tierctl.errors import Corrupt, Frozen
from tierctl.policies.planning.actions import Copy
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.tier import Tier


class BaseLost(Corrupt):
    """No tier has an intact copy of some chunk of a base."""


def rewrite_copy(context: CommandContext, id: str, tier: Tier, *, weights_first: bool = False) -> None:
    """Rewrites a copy from all copies, itself included: its other chunks may be the only good ones.

    With `weights_first`, it first rewrites its weights, if some other tier has those without the rest.
    """
    inventory, weights = context.inventory.with_weights, layout.weights_id(id)
    if weights_first and {*inventory.sources(weights)} - {*inventory.sources(id), tier.name}:
        rewrite_copy(context, weights, tier)
    checkpoint = inventory.checkpoints.get(id)
    if checkpoint is None or not (holders := context.holders(checkpoint)):
        raise Corrupt("no tier has a good manifest of it")
    sources = sorted(holders, key=lambda holder: holder is tier)
    if context.dry_run:  # A dry run records no damage, so this copy would count as a good source.
        sources = [holder for holder in sources if holder is not tier]
    copy = Copy(checkpoint, tier.name, "repairs a damaged copy")
    if tier.driver.per_node:  # A node's share is rewritten as the same share.
        copy = Copy.to(context.run.policy.tier(tier.name), inventory, id, copy.reason)
    try:
        if checkpoint.base and not context.dry_run:
            _rewrite_with_base(context, copy, sources)
        else:
            context.copy(copy, sources, rewrite=True)
    except Frozen as error:
        raise start_thaw(checkpoint, sources, error) from None


def _rewrite_with_base(context: CommandContext, copy: Copy, sources: list[Tier]) -> None:
    """Rewrites a copy, and takes its base through other checkpoints too."""
    tier, began = context.run.tiers[copy.tier], time.monotonic()
    others = _with_same_base(context, copy.checkpoint, [tier, *sources])
    ids = {holder: other.id for holder, other in others.items()}
    with (
        context.meter(f"step {copy.checkpoint.step}: repairing {tier.name}", copy.size) as progress,
        Reader(copy.outcome, sources, same_base=ids) as reader,
    ):
        try:
            limiter = RateLimiter(context.run.bandwidth(tier, *sources), progress)
            transfer(reader, tier, limiter, read_back=True, rewrite=True)
        except Corrupt as error:
            for holder, other in others.items():
                if isinstance(fault := reader.faults.get(holder.name), Frozen):
                    raise start_thaw(other, [holder], fault) from None
            is_base_bad = any(map(layout.is_base_id, reader.damaged_folders(tier)))
            if is_base_bad and all(holder.name in reader.faults for holder in others):
                raise BaseLost(str(error)) from None
            raise
    reason, seconds = "the copy was damaged", time.monotonic() - began
    context.record(
        Event(action="repair", checkpoint=copy.subject, tier=tier.name, reason=reason, seconds=seconds)
    )


def _with_same_base(
    context: CommandContext, checkpoint: Manifest, skipped: list[Tier]
) -> dict[Tier, Manifest]:
    """For each other tier that has the checkpoint's base, a copy that needs it."""
    listings = context.inventory.with_weights.listings
    tiers = (tier for tier in context.run.tiers.values() if tier not in skipped)
    copies = ((tier, copy) for tier in tiers for copy in listings[tier.name].copies.values())
    return {tier: copy for tier, copy in copies if copy.base == checkpoint.base}
