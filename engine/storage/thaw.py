"""Gets a frozen copy thawed, and waits for that if asked to."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from tierctl.errors import Frozen, TierError, Unreachable
from tierctl.policies.config.units import format_duration
from tierctl.tiers.driver import Thaw
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log

T = TypeVar("T")

_TIME_TO_RETURN = 86400
"""For this many seconds after the thaw, no keep rule deletes the copy."""
_LONGEST_PAUSE = 300.0


class Thawing(Frozen):
    def __init__(self, message: str, under_way: tuple[Tier, str, Thaw] | None = None) -> None:
        super().__init__(message)
        self.under_way = under_way


def start_thaw(checkpoint: Manifest, tiers: Iterable[Tier], cause: Frozen) -> Frozen:
    """Of the fastest frozen copy. Returns the error to raise."""
    for tier in tiers:
        if thaw := tier.thaw(checkpoint.id):
            _hold(tier, checkpoint.id, time.time() + thaw.longest)
            span = " to ".join(dict.fromkeys(map(format_duration, thaw)))
            message = f'step {checkpoint.step} is frozen on tier "{tier.name}", and its thaw is under way'
            return Thawing(
                f"{message}; that usually takes {span} from its start", (tier, checkpoint.id, thaw)
            )
    return cause


def warn_if_frozen(checkpoint: Manifest, sources: Iterable[Tier], inventory: Inventory) -> bool:
    """For a dry run: whether every copy that is not known to be damaged needs a thaw."""
    sound = [tier for tier in sources if checkpoint.id not in inventory[tier.name].damaged]
    with suppress(TierError):
        if sound and all(tier.is_frozen(checkpoint.id) for tier in sound):
            log.warning(
                'step %d is frozen on tier "%s", so a thaw would be needed first',
                *(checkpoint.step, sound[0].name),
            )
            return True
    return False


def _hold(tier: Tier, checkpoint: str, thawed: float) -> None:
    with suppress(TierError):
        if all(hold.expires < thawed for hold in tier.lasting(checkpoint, "hold")):
            tier.add_lease(Lease(checkpoint, "hold", int(thawed + _TIME_TO_RETURN)))


def once_thawed(attempt: Callable[[], T], *, wait: bool) -> T:
    """With `wait`, tries again after each thaw that `attempt` has started."""
    while True:
        try:
            return attempt()
        except Thawing as thawing:
            if not (wait and thawing.under_way):
                raise Frozen(f"{thawing}. Try again then, or add --wait") from None
            log.warning("%s; waiting", thawing)
            _outwait(*thawing.under_way)


def _outwait(tier: Tier, checkpoint: str, thaw: Thaw) -> None:
    timeout = 2 * thaw.longest + 3600
    deadline, pause = time.monotonic() + timeout, 0.25
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
        with suppress(Unreachable):  # Hours are long enough for an outage to come and go.
            if tier.thaw(checkpoint) is None:
                return
    raise Frozen(f'tier "{tier.name}" has not thawed {checkpoint} within {format_duration(timeout)}')
