"""Finds the checkpoints that can no longer change a plan, since only tiers without rules have them."""

from bisect import bisect_right
from collections.abc import Mapping

from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.actions import Action, Copy
from tierctl.tiers.inventory import Listing

_NEWEST = 4


def settled_copies(policy: Policy, listings: Mapping[str, Listing], planned: list[Action]) -> set[str]:
    """A tier's `every` goes by the copy that it has of each interval. So of all that it may still be
    offered, the tier's own copy before it stays in sight too."""
    hoards = [listings[tier.name].copies for tier in policy.tiers if tier.rules is None]
    ruled = [listings[tier.name].copies for tier in policy.tiers if tier.rules]
    needed = {id: copy.position for copies in ruled for id, copy in copies.items()}
    needed |= {action.subject: action.checkpoint.position for action in planned if isinstance(action, Copy)}
    orders = [sorted(copies.values(), key=lambda copy: copy.position) for copies in hoards]
    needed |= {copy.id: copy.position for order in orders for copy in order[-_NEWEST:]}
    for order in orders:
        positions = [copy.position for copy in order]
        before = {bisect_right(positions, position) - 1 for position in needed.values()} - {-1}
        needed |= {order[index].id: positions[index] for index in before}
    return {id for copies in hoards for id in copies} - needed.keys()
