"""The check that a tier has room for a checkpoint, before anything is written to it."""

from tierctl.errors import Full
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.planning.room import no_room, room_in
from tierctl.tiers.inventory import Listing


def require_room(tier: TierPolicy, listing: Listing, step: int, size: int) -> None:
    """Raises `Full` unless `size` more bytes fit in the tier's free space and within its capacity."""
    if (room := room_in(tier, listing)) < size:
        raise Full(no_room(tier, step, size, room))
