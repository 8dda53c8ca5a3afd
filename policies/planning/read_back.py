"""Finds the copies that must be read back before a deletion leaves a checkpoint to them."""

from dataclasses import replace

from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.planning.actions import Action, Delete
from tierctl.policies.planning.context import PlanContext
from tierctl.policies.planning.wanted_copies import WantedCopies


def with_read_backs(context: PlanContext, wanted: WantedCopies, actions: list[Action]) -> list[Action]:
    """Sets `Delete.read_back`. A copy that the same plan deletes does not count as one that stays."""
    going = {(action.tier, action.subject) for action in actions if isinstance(action, Delete)}
    if not going:
        return actions
    inventory, latest = context.inventory, context.lineage.latest_healthy
    left = sum(map(len, context.counted.values())) - sum(id in context.counted[t] for t, id in going)

    def to_read(deletion: Delete) -> tuple[tuple[str, str], ...]:
        id, tier = deletion.subject, context.policy.tier(deletion.tier)
        holders = (t for t in (*context.below(tier), *reversed(context.above(tier))))
        staying = [t for t in holders if id in context.counted[t.name] and (t.name, id) not in going]
        if not staying:  # It may go in favour of the only copy that the run will have.
            return deletion.relies_on if left == 1 else ()
        staying = [t for t in staying if _is_as_durable(context, id, t, tier)] or staying
        readable = [t for t in staying if not inventory[t.name].error]
        if not readable or id in context.unusable:
            return ()
        wanting = (t for t in context.policy.tiers if id in wanted[t.name])
        keepers = [t for t in (*staying, *wanting) if id in context.long_term_picks(t, wanted[t.name])]
        is_pinned = id in inventory.marks.labels
        if len(staying) == 1:
            is_needed = is_pinned or bool(keepers) or (latest is not None and id == latest.id)
        else:  # Both may have damage that nobody has read yet.
            is_needed = not tier.is_memory and (is_pinned or any(t.rules for t in keepers))
        return ((readable[0].name, id),) if is_needed else ()

    def checked(deletion: Delete) -> Delete:
        if not (places := to_read(deletion)):
            return deletion
        return replace(
            deletion, relies_on=tuple(dict.fromkeys(deletion.relies_on + places)), read_back=places
        )

    return [checked(action) if isinstance(action, Delete) else action for action in actions]


def _is_as_durable(context: PlanContext, id: str, holder: TierPolicy, deleter: TierPolicy) -> bool:
    """Memory replaces no copy on a disk, and one node's share none that all nodes see."""
    is_share = context.inventory.copies[holder.name][id].is_share
    return not holder.is_memory and (deleter.per_node or not is_share)
