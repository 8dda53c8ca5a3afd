"""The health of the drives under this node's tiers, and what the run will make of it."""

from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial

from tierctl.engine.operations.health import TierHealth, committed_on
from tierctl.engine.storage.journal import Event
from tierctl.policies.capacity.wear import life_left, projected_wear, typical_gap, wear_per_second
from tierctl.policies.config.schema import TierPolicy
from tierctl.tiers.drivers.disks import drives_under
from tierctl.tiers.drivers.smart import NoSmart, Smart, Tool, read_smart
from tierctl.tiers.util.threads import spawn


@dataclass(frozen=True)
class Drive:
    name: str
    tiers: tuple[str, ...]
    rate: float | None
    """The bytes a second that this run writes to it."""
    smart: Smart | None
    error: str | None
    """Why there is no `smart`."""
    seconds_to_go: float | None
    """Until the end of the run."""

    @property
    def projected_wear(self) -> float | None:
        if not self.smart or self._wear_per_second is None or self.seconds_to_go is None:
            return None
        return projected_wear(self.smart.wear, self._wear_per_second, self.seconds_to_go)

    @property
    def life_left(self) -> float | None:
        return life_left(self.smart.wear, self._wear_per_second or 0) if self.smart else None

    @property
    def _wear_per_second(self) -> float | None:
        if not self.smart or self.rate is None:
            return None
        return wear_per_second(self.smart.wear, self.smart.written_bytes, self.rate)


def write_rate(
    tier: TierPolicy, health: TierHealth, journal: list[Event], interval: float | None
) -> float | None:
    """This node's newest copy on the tier, as often as the tier has lately taken one."""
    arrivals = {event.checkpoint: event.time for event in reversed(journal) if committed_on(event, tier.name)}
    planned = interval and max(interval, (tier.every and tier.every.seconds) or 0)
    gap = typical_gap(arrivals.values()) or (planned if tier.promote == "auto" else None)
    return health.newest.footprint / gap if health.newest and gap else None


def examine_drives(
    tiers: Iterable[TierPolicy],
    rates: Mapping[str, float | None],
    tools: list[Tool],
    seconds_to_go: float | None,
    timeout: float,
) -> list[Drive]:
    """`timeout` is for finding them, and again for asking them, all at once."""
    searches = {tier.name: spawn(partial(drives_under, tier.path)) for tier in tiers if tools}
    wait(searches.values(), timeout)
    under = {tier: search.result() for tier, search in searches.items() if search.done()}

    def examine(name: str) -> Drive:
        shares = {tier: drives[name] for tier, drives in under.items() if name in drives}
        known = [share * rate for tier, share in shares.items() if (rate := rates[tier]) is not None]
        drive = partial(
            Drive, name, tuple(shares), sum(known) if known else None, seconds_to_go=seconds_to_go
        )
        try:
            return drive(read_smart(f"/dev/{name}", tools, timeout), None)
        except NoSmart as reason:
            return drive(None, str(reason))

    names = sorted({name for drives in under.values() for name in drives})
    return [future.result() for future in [spawn(partial(examine, name)) for name in names]]
