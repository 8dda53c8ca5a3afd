"""What a policy asks of each tier, and where that is more than the tier has."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tierctl.policies.capacity.copy_counts import CopyCounts
from tierctl.policies.capacity.scenario import DAY, Timing
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.config.units import format_duration, format_rate, format_size

_MONTH = 365.25 / 12 * DAY
_SAMPLES = 100


@dataclass(frozen=True)
class Margins:
    headroom: float = 0.2
    window: float | None = None
    """How long one copy may take. Without it, until the next comes."""
    flash: Mapping[str, int] = field(default_factory=dict)
    """The size of each tier's drives; on a node's tier, of one node's."""


@dataclass(frozen=True)
class TierSize:
    """In bytes and seconds. Sizes and rates of a node's tier are for one node."""

    name: str
    per_node: bool
    copies_kept: float
    copies_at_peak: float
    bytes_kept: float
    peak_bytes: float
    capacity_needed: float
    bytes_per_unarchived_day: float | None
    bytes_per_day: float
    dwpd: float | None
    write_needed: float
    read_needed: float
    read_needed_with_broadcast: float
    read_needed_without_broadcast: float
    write_rate: float
    read_rate: float
    rate_basis: str
    write_seconds: float
    time_share: float
    """Of the run, during which the tier is being written."""
    restore_seconds: float
    work_at_risk_seconds: float
    """The most that is lost when this tier is the fastest one left."""
    cost_per_month: float | None
    cost: float | None


def size_tier(timing: Timing, tier: TierPolicy, margins: Margins) -> TierSize:
    scenario, census, units = timing.scenario, CopyCounts(timing, tier), timing.units(tier)
    length = scenario.days * DAY if scenario.days else math.inf
    each, speed, write, gap = (
        timing.footprint(tier) / units,
        timing.speed(tier),
        timing.write(tier),
        census.gap,
    )
    kept, peak = census.kept(length), census.peak(length)
    window = min(margins.window or math.inf, gap, DAY if tier.promote == "nightly" else math.inf)
    # Without a deadline, a restore may take as long as the copy did.
    read_window = timing.policy.rto_of(tier) or (window if speed.basis == "assumed" else write)
    flash = None if tier.is_memory else margins.flash.get(tier.name) or tier.capacity
    monthly = tier.price and tier.price * each * units
    return TierSize(
        name=tier.name,
        per_node=tier.per_node,
        copies_kept=kept,
        copies_at_peak=peak,
        bytes_kept=kept * each,
        peak_bytes=peak * each,
        capacity_needed=peak * each * (1 + margins.headroom),
        bytes_per_unarchived_day=census.backlog * each or None,
        bytes_per_day=each * DAY / gap,
        dwpd=each * DAY / gap / flash if flash else None,
        write_needed=each / window if census.is_filled else 0,
        read_needed=scenario.read_by_restore / units / read_window,
        read_needed_with_broadcast=scenario.bytes / units / read_window,
        read_needed_without_broadcast=scenario.bytes * scenario.data_parallel / units / read_window,
        write_rate=speed.write / units,
        read_rate=speed.read / units,
        rate_basis=speed.basis,
        write_seconds=write,
        time_share=write / gap,
        restore_seconds=timing.restore(tier),
        work_at_risk_seconds=census.staleness,
        cost_per_month=monthly and monthly * kept,
        cost=monthly * _mean_copies(census, length) * length / _MONTH if monthly and scenario.days else None,
    )


def _mean_copies(census: CopyCounts, length: float) -> float:
    return statistics.fmean(census.kept(length * (index + 0.5) / _SAMPLES) for index in range(_SAMPLES))


def misfits(timing: Timing, size: TierSize) -> Iterator[str]:
    """A speed that is merely assumed proves nothing."""
    tier = timing.policy.tier(size.name)
    name, each = f'tier "{tier.name}"', " on each node" * (timing.units(tier) > 1)
    one_copy = timing.footprint(tier) / timing.units(tier)
    if tier.capacity and one_copy > tier.capacity:
        outcome = (
            "saves would stream past it"
            if tier.is_memory and tier is not timing.committing
            else "it would take none"
        )
        yield (
            f"{name}: one checkpoint is {format_size(one_copy)}{each}, and its capacity is "
            f"{format_size(tier.capacity)}, so {outcome}; raise that"
        )
    elif tier.capacity and size.peak_bytes > tier.capacity:
        need = (
            "keeps ever more copies"
            if size.peak_bytes == math.inf
            else f"needs {format_size(size.peak_bytes)}{each} for {size.copies_at_peak:.0f} copies"
        )
        yield f"{name} {need}, and its capacity is {format_size(tier.capacity)}; raise that, or keep fewer"
    if size.rate_basis != "assumed" and size.write_needed > size.write_rate:
        limit = "bandwidth allows" if size.rate_basis == "bandwidth" else "it writes"
        yield (
            f"{name} needs {format_rate(size.write_needed)}{each}, and {limit} "
            f"{format_rate(size.write_rate)}, so a copy takes {format_duration(size.write_seconds)}; "
            "the tier above may then hold many more; make it faster, or have it take fewer"
        )
    rto = timing.policy.rto_of(tier)
    if rto and tier.name in timing.scenario.speeds and size.restore_seconds > rto:
        yield (
            f"{name} takes {format_duration(size.restore_seconds)} to restore from, and its rto is "
            f"{format_duration(rto)}; that needs reads of {format_rate(size.read_needed)}{each}"
        )


def omissions(timing: Timing) -> Iterator[str]:
    """What the scenario says too little about."""
    for tier in timing.policy.tiers:
        for metric in tier.keep.milestones if tier.keep else ():
            if metric != "step" and metric not in timing.scenario.per_step:
                yield f'milestones of "{metric}" are left out; give --per-step {metric}=N'
