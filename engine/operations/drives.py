"""Reads the health of the drives under this node's tiers, and projects how much the run will wear them."""

from collections.abc import Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial

from tierctl.engine.operations.components import bytes_without_base
from tierctl.engine.operations.health import TierHealth, is_new_copy
from tierctl.engine.storage.journal import Event
from tierctl.policies.capacity.wear import life_left, projected_wear, typical_gap, wear_per_second
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.tiers.drivers.disks import drives_under
from tierctl.tiers.drivers.smart import NoSmart, Smart, find_tools, read_smart
from tierctl.tiers.util.threads import spawn


@dataclass
class Drive:
    """One physical drive, with the tiers that are stored on it."""

    name: str
    tiers: tuple[str, ...]
    rate: float | None
    """The bytes a second that this run writes to it."""
    smart: Smart | None = None
    error: str | None = None
    """Why `smart` could not be read."""
    projected_wear: float | None = None
    """The fraction of its rated life that will be used at the end of the run."""
    life_left: float | None = None
    """The seconds until this run would use up its rated life."""


def write_rate(
    tier: TierPolicy, health: TierHealth, journal: list[Event], interval: float | None
) -> float | None:
    """Estimates the bytes a second that this node writes to the tier.

    That is the newest copy's size without its base, divided by the typical, or else the planned, time between
    copies.
    """
    copy_times = {
        event.checkpoint: event.time for event in reversed(journal) if is_new_copy(event, tier.name)
    }
    planned = interval and max(interval, (tier.every and tier.every.seconds) or 0)
    gap = typical_gap(copy_times.values()) or (planned if tier.promote == "auto" else None)
    newest = health.newest_weights or health.newest
    return bytes_without_base(newest) / gap if newest and gap else None


def examine_drives(
    policy: Policy, rates: Mapping[str, float | None], seconds_left: float | None, timeout: float
) -> list[Drive]:
    """Examines, in parallel, the drives under the tiers that `rates` names.

    `timeout` is for finding the drives, and again for reading their SMART logs.
    """
    tools = find_tools()
    searches = {tier: spawn(partial(drives_under, policy.tier(tier).path)) for tier in rates if tools}
    wait(searches.values(), timeout)
    drives_by_tier = {tier: search.result() for tier, search in searches.items() if search.done()}

    def examine(name: str) -> Drive:
        shares = {tier: drives[name] for tier, drives in drives_by_tier.items() if name in drives}
        known = [share * rate for tier, share in shares.items() if (rate := rates[tier]) is not None]
        drive = Drive(name, tuple(shares), sum(known) if known else None)
        try:
            smart = drive.smart = read_smart(f"/dev/{name}", tools, timeout)
        except NoSmart as reason:
            drive.error = str(reason)
            return drive
        wear = None if drive.rate is None else wear_per_second(smart.wear, smart.written_bytes, drive.rate)
        drive.life_left = life_left(smart.wear, wear or 0)
        if wear is not None and seconds_left is not None:
            drive.projected_wear = projected_wear(smart.wear, wear, seconds_left)
        return drive

    names = sorted({name for drives in drives_by_tier.values() for name in drives})
    return [future.result() for future in [spawn(partial(examine, name)) for name in names]]
