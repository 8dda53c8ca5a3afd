"""Finds the checkpoints that the simulation can hide from the planner, so that long runs stay fast."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tierctl.policies.capacity.simulate.shortcuts import without
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.actions import Action, Copy
from tierctl.tiers import layout
from tierctl.tiers.inventory import Listing

_NEWEST = 4


@dataclass(frozen=True)
class _Listing(Listing):
    """A listing that leaves out the retired copies, but counts their bytes."""

    retired_bytes: int = 0

    @property
    def used(self) -> int:
        return super().used + self.retired_bytes


def retired(policy: Policy, listings: Mapping[str, Listing], planned: Iterable[Action]) -> dict[str, Listing]:
    """The listings that have old copies to hide. Otherwise each plan would take longer than the last."""
    ids, found = _retirable(policy, listings, planned), dict[str, Listing]()
    for name, listing in listings.items():
        if folders := {f for id in ids & listing.copies.keys() for f in (id, layout.weights_id(id))}:
            rest = without(listing, folders)
            visible = _Listing(
                rest.copies, weights=rest.weights, components=rest.components, marks=rest.marks
            )
            found[name] = replace(visible, retired_bytes=listing.used - visible.used)
    return found


def _retirable(policy: Policy, listings: Mapping[str, Listing], planned: Iterable[Action]) -> set[str]:
    """The old checkpoints that are only on tiers without keep rules, and so cannot change a plan.

    A tier's `every` depends on which copy the tier has in each interval. So for each checkpoint that may
    still be offered to such a tier, the tier's last copy before it stays visible too.
    """
    without_rules = [listings[tier.name].copies for tier in policy.tiers if tier.rules is None]
    with_rules = [listings[tier.name].with_weights.copies for tier in policy.tiers if tier.rules]
    needed = {copy.checkpoint_id: copy.position for copies in with_rules for copy in copies.values()}
    needed |= {a.checkpoint.checkpoint_id: a.checkpoint.position for a in planned if isinstance(a, Copy)}
    by_age = [sorted(copies.values(), key=lambda copy: copy.position) for copies in without_rules]
    needed |= {copy.id: copy.position for copies in by_age for copy in copies[-_NEWEST:]}
    for oldest_first in by_age:
        positions = [copy.position for copy in oldest_first]
        before = {bisect_right(positions, position) - 1 for position in needed.values()} - {-1}
        needed |= {oldest_first[index].id: positions[index] for index in before}
    return {id for copies in without_rules for id in copies} - needed.keys()
