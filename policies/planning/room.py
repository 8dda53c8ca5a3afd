"""Computes how many bytes a tier can still take, given its free space and its `capacity`."""

import math

from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.config.units import format_size
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.util.urls import without_password


def room_on(tier: TierPolicy, inventory: Inventory) -> float:
    return room_in(tier, inventory[tier.name])


def room_in(tier: TierPolicy, listing: Listing) -> float:
    free = listing.space.free if listing.space else math.inf
    return max(0, min(free, tier.capacity - listing.used) if tier.capacity else free)


def no_room(tier: TierPolicy, step: int, size: int, room: float) -> str:
    """The message for a tier that has only `room` bytes for a checkpoint of `size` bytes."""
    advice = 'run "tierctl clean"' if tier.per_node else "make room there"
    within = f" within its capacity of {format_size(tier.capacity)}" if tier.capacity else ""
    return (
        f'tier "{tier.name}" is full: step {step} needs {format_size(size)} and {format_size(room)} is free'
        f"{within} at {without_password(tier.path)}; keep fewer checkpoints on it or {advice}"
    )
