"""Counts the bytes that a copy sends to its tier, for events and progress."""

from tierctl.policies.planning.actions import Copy
from tierctl.tiers.inventory import Listing
from tierctl.tiers.tier import Tier


def reusable_components(to: Tier, listing: Listing) -> frozenset[str]:
    """The components that a new copy finds on the tier intact, and with the compression that it needs."""
    sealed = [copy for copy in (*listing.copies.values(), *listing.weights.values()) if not copy.joined]
    # A copy that a dry run has only planned has no sizes yet, and would get the tier's compression.
    alike = [copy for copy in sealed if copy.compression == to.compression or copy.in_components is None]
    damaged = {lease.checkpoint for lease in listing.leases if lease.purpose == "damage"}
    return listing.components.intersection(id for c in alike for id in (c.id, *c.components)) - damaged


def bytes_to_send(copy: Copy, to: Tier, listing: Listing) -> int:
    """The copy's size before compression, without the components that the tier has."""
    reusable = reusable_components(to, listing)
    return copy.size - sum(size for id, size in copy.outcome.components.items() if id in reusable)
