"""Finds the copies that must be verified before a deletion makes a checkpoint depend on them."""

from dataclasses import replace

from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.planning.actions import Action, Delete
from tierctl.policies.planning.context import PlanContext
from tierctl.policies.planning.wanted_copies import WantedCopies


def with_read_backs(context: PlanContext, wanted: WantedCopies, actions: list[Action]) -> list[Action]:
    """Sets `Delete.read_back`. A copy that the same plan deletes does not count as one that stays."""
    deleted = {(action.tier, action.subject) for action in actions if isinstance(action, Delete)}
    if not deleted:
        return actions
    inventory = context.inventory
    latest = context.lineage.latest_healthy
    copies_left = sum(map(len, context.intact.values())) - sum(id in context.intact[t] for t, id in deleted)

    def to_read(deletion: Delete) -> tuple[tuple[str, str], ...]:
        id, tier = deletion.subject, context.policy.tier(deletion.tier)
        holders = (*context.below(tier), *reversed(context.above(tier)))
        staying = [t for t in holders if id in context.intact[t.name] and (t.name, id) not in deleted]
        if not staying:  # The deletion may rely on the only copy that the run will have.
            return deletion.relies_on if copies_left == 1 else ()
        staying = [t for t in staying if _is_as_durable(context, id, t, tier)] or staying
        readable = [t for t in staying if not inventory[t.name].error]
        if not readable or id in context.unusable:
            return ()
        wanting = (t for t in context.policy.tiers if id in wanted[t.name])
        long_term_tiers = [
            t for t in (*staying, *wanting) if id in context.long_term_picks(t, wanted[t.name])
        ]
        is_pinned = id in inventory.marks.labels
        if len(staying) == 1:
            is_needed = is_pinned or bool(long_term_tiers) or (latest is not None and id == latest.id)
        else:  # Several copies stay, but each may have damage that nobody has found yet.
            is_needed = not tier.is_memory and (is_pinned or any(t.rules for t in long_term_tiers))
        return ((readable[0].name, id),) if is_needed else ()

    def with_read_back(deletion: Delete) -> Delete:
        places = to_read(deletion)
        relies_on = tuple(dict.fromkeys(deletion.relies_on + places))
        return replace(deletion, relies_on=relies_on, read_back=places) if places else deletion

    return [with_read_back(action) if isinstance(action, Delete) else action for action in actions]


def _is_as_durable(context: PlanContext, id: str, holder: TierPolicy, deleter: TierPolicy) -> bool:
    """Whether the copy on `holder` can replace that on `deleter`.

    A copy in memory replaces none on a disk, and one node's share replaces none on a shared tier.
    """
    is_share = context.inventory.copies[holder.name][id].is_share
    return not holder.is_memory and (deleter.per_node or not is_share)
