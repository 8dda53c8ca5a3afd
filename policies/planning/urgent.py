"""Chooses the tiers for the copies that a job waits for: a spill from memory, and a preemption's flush."""

from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.planning.actions import Copy
from tierctl.policies.planning.context import PlanContext


def urgent_copies(context: PlanContext, tier: TierPolicy) -> dict[str, str]:
    """The checkpoints that `tier` must take at once, each with the reason."""
    urgent = {}
    if (evicted := context.request.evict) and _spill_tier(context, evicted) == tier.name:
        urgent[evicted] = "its memory is needed"
    for id in _to_flush(context):
        if _flush_target(context, id) == tier.name:
            urgent[id] = "it must outlive its nodes"
    return urgent


def urgent_targets(context: PlanContext, id: str, tiers: list[TierPolicy]) -> list[TierPolicy]:
    """The tiers that may take an urgent copy. Only `auto` tiers take a diverged one that is not pinned."""
    is_expendable = id in context.diverged and id not in context.inventory.marks.labels
    return [tier for tier in tiers if tier.promote == "auto" or not is_expendable]


def _to_flush(context: PlanContext) -> list[str]:
    """The checkpoint to flush and, if it diverged, the last healthy one, which a restart needs more."""
    id, healthy = context.request.flush, context.lineage.latest_healthy
    return [id, *([healthy.id] if healthy and id in context.diverged else [])] if id else []


def _flush_target(context: PlanContext, id: str) -> str | None:
    """The first working shared tier, if no shared tier has the checkpoint."""
    shared = [tier for tier in context.policy.training_tiers if not tier.per_node]
    holders = context.inventory.sources(id)
    if not holders or any(tier.name in holders for tier in shared):
        return None
    shared = urgent_targets(context, id, shared)
    return next((tier.name for tier in context.working(shared) or shared), None)


def _spill_tier(context: PlanContext, id: str) -> str | None:
    """The next working tier, if the checkpoint that must leave memory has no other copy."""
    inventory = context.inventory
    first, *lower = context.policy.training_tiers
    if id in context.unusable:
        return None
    if [tier for tier in inventory.sources(id) if id not in inventory[tier].damaged] != [first.name]:
        return None
    lower = urgent_targets(context, id, lower)
    sizes = {tier.name: Copy.to(tier, inventory, id, "").size for tier in lower}
    fitting = [t for t in context.working(lower) if not t.capacity or t.capacity >= sizes[t.name]]
    return next((tier.name for tier in fitting or lower), None)
