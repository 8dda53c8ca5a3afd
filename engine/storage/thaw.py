"""Starts the thaw of a frozen copy, and optionally waits for it."""

import time
from collections.abc import Callable, Container, Iterable
from typing import TypeVar

from tierctl.errors import Frozen, TierError, Unreachable
from tierctl.policies.config.units import format_duration
from tierctl.tiers.driver import Thaw
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.util.log import ignoring, log

T = TypeVar("T")

_HOLD_AFTER_THAW = 86400
"""For this many seconds after the thaw, no keep rule deletes the copy."""
_POLLING = Backoff(0.25, 300, factor=1.5)


class Thawing(Frozen):
    """A copy is frozen, and its thaw has started.

    `under_way` has the tier, the checkpoint's id and the estimated duration of the thaw. `without` has the
    components that stay frozen.
    """

    def __init__(
        self, message: str, under_way: tuple[Tier, str, Thaw] | None = None, without: Container[str] = ()
    ) -> None:
        super().__init__(message)
        self.under_way = under_way
        self.without = without


def start_thaw(
    checkpoint: Manifest, tiers: Iterable[Tier], cause: Frozen, without: Container[str] = ()
) -> Frozen:
    """Start to thaw the fastest frozen copy. Returns the error for the caller to raise.

    `without` has the components that the caller will not read.
    """
    for tier in tiers:
        if thaw := tier.thaw(checkpoint.id, without):
            _add_hold_lease(tier, checkpoint.id, time.time() + thaw.longest)
            span = " to ".join(dict.fromkeys(map(format_duration, thaw)))
            message = f'step {checkpoint.step} is frozen on tier "{tier.name}", and its thaw is under way'
            under_way = tier, checkpoint.id, thaw
            return Thawing(f"{message}; that usually takes {span} from its start", under_way, without)
    return cause


def warn_if_frozen(checkpoint: Manifest, sources: Iterable[Tier], inventory: Inventory) -> bool:
    """Warn and return True if every copy that is not known to be damaged needs a thaw. For dry runs."""
    intact = [tier for tier in sources if checkpoint.id not in inventory[tier.name].damaged]
    with ignoring(TierError, doing="checking whether a copy is frozen"):
        if intact and all(tier.is_frozen(checkpoint.id) for tier in intact):
            warning = 'step %d is frozen on tier "%s", so a thaw would be needed first'
            log.warning(warning, checkpoint.step, intact[0].name)
            return True
    return False


def _add_hold_lease(tier: Tier, checkpoint: str, thawed_at: float) -> None:
    """Put a "hold" lease on the copy, unless one already lasts until `thawed_at`."""
    with ignoring(TierError, doing="protecting a thawed copy from deletion"):
        if all(hold.expires < thawed_at for hold in tier.leases_for(checkpoint, "hold")):
            tier.add_lease(Lease(checkpoint, "hold", int(thawed_at + _HOLD_AFTER_THAW)))


def once_thawed(attempt: Callable[[], T], *, wait: bool) -> T:
    """Run `attempt`. If it starts a thaw, wait and run it again, or without `wait` raise Frozen."""
    while True:
        try:
            return attempt()
        except Thawing as thawing:
            if not (wait and thawing.under_way):
                raise Frozen(f"{thawing}. Try again then, or add --wait (in Python, wait=True)") from None
            log.warning("%s; waiting", thawing)
            _wait_for_thaw(*thawing.under_way, thawing.without)


def _wait_for_thaw(tier: Tier, checkpoint: str, thaw: Thaw, without: Container[str]) -> None:
    timeout = 2 * thaw.longest + 3600
    deadline = time.monotonic() + timeout
    delays = _POLLING.delays()
    while time.monotonic() < deadline:
        time.sleep(next(delays))
        with ignoring(Unreachable, doing="waiting for a thaw"):  # An outage may end long before the thaw.
            if tier.thaw(checkpoint, without) is None:
                return
    raise Frozen(f'tier "{tier.name}" has not thawed {checkpoint} within {format_duration(timeout)}')
