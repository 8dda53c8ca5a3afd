"""Computes the space and speed that a policy needs of each tier, and finds the tiers that lack them."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from tierctl.policies.capacity.copy_counts import CopyCounts
from tierctl.policies.capacity.scenario import DAY, Timing
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.config.units import format_duration, format_rate, format_size

_MONTH = 365.25 / 12 * DAY
_SAMPLES = 100


@dataclass(frozen=True)
class Margins:
    """The allowances that sizing makes."""

    headroom: float = 0.2
    window: float | None = None
    """How many seconds one copy may take. The default is the time until the next one."""
    flash: Mapping[str, int] = field(default_factory=dict)
    """The size of each tier's drives. On a per-node tier, this is for one node."""


@dataclass(frozen=True)
class TierSize:
    """What one tier needs, in bytes and seconds. The sizes and rates of a per-node tier are per node."""

    name: str
    per_node: bool
    copies_kept: float
    """Whole checkpoints."""
    copies_at_peak: float
    weights_kept: float | None
    """With `keep_weights`: how many checkpoints' weights are kept, including those of the whole ones."""
    base_bytes: float | None
    """The size of the base, which the tier stores and is sent only once."""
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
    """The fraction of the run during which the tier is being written."""
    restore_seconds: float
    work_at_risk_seconds: float
    """The most work that is lost when this tier is the fastest one left."""
    cost_per_month: float | None
    cost: float | None


def size_tier(timing: Timing, tier: TierPolicy, margins: Margins) -> TierSize:
    scenario, units = timing.scenario, timing.units(tier)
    whole, weights = CopyCounts(timing, tier), CopyCounts(timing, tier, of_weights=True)
    length = scenario.days * DAY if scenario.days else math.inf
    speed, write, sections = timing.speed(tier), timing.write(tier), timing.sections_on(tier)
    base = sections.base / units if weights.is_filled else 0

    def total(copies: Callable[[CopyCounts], float]) -> float:
        """The bytes of so many copies without the base, on one node of a per-node tier."""
        layers = (sections.weights, weights), (sections.rest, whole)
        return sum(size / units * copies(counts) for size, counts in layers if size)

    def kept(seconds: float) -> float:
        return base + total(lambda counts: counts.kept(seconds))

    def window(counts: CopyCounts) -> float:
        return min(margins.window or math.inf, counts.gap, DAY if tier.promote == "nightly" else math.inf)

    peak, daily = base + total(lambda counts: counts.peak(length)), total(lambda counts: DAY / counts.gap)
    # Without a deadline, a restore may take as long as the copy did.
    largest = weights if tier.takes_only_weights else whole
    as_long = window(largest) if speed.basis == "assumed" else timing.footprint(tier) / speed.write
    one_read = timing.copy_size(tier) / units / (timing.policy.rto_of(tier) or as_long)
    flash = None if tier.is_memory else margins.flash.get(tier.name) or tier.capacity
    price = tier.price and tier.price * units
    return TierSize(
        name=tier.name,
        per_node=tier.per_node,
        copies_kept=whole.kept(length),
        copies_at_peak=largest.peak(length),
        weights_kept=weights.kept(length) if tier.keep_weights else None,
        base_bytes=base or None,
        bytes_kept=kept(length),
        peak_bytes=peak,
        capacity_needed=peak * (1 + margins.headroom),
        bytes_per_unarchived_day=total(lambda counts: counts.backlog) or None,
        bytes_per_day=daily,
        dwpd=daily / flash if flash else None,
        write_needed=total(lambda counts: counts.is_filled / window(counts)),
        read_needed=one_read * scenario.reads_per_restore,
        read_needed_with_broadcast=one_read,
        read_needed_without_broadcast=one_read * scenario.data_parallel,
        write_rate=speed.write / units,
        read_rate=speed.read / units,
        rate_basis=speed.basis,
        write_seconds=write,
        time_share=daily * units / speed.write / DAY,
        restore_seconds=timing.restore(tier),
        work_at_risk_seconds=math.inf if tier.takes_only_weights else whole.staleness,
        cost_per_month=price and price * kept(length),
        cost=price * _mean(kept, length) * length / _MONTH if price and scenario.days else None,
    )


def _mean(at: Callable[[float], float], length: float) -> float:
    return statistics.fmean(at(length * (index + 0.5) / _SAMPLES) for index in range(_SAMPLES))


def capacity_problems(timing: Timing, size: TierSize) -> Iterator[str]:
    """Says where the tier is too small or too slow. A speed that is only assumed is not checked."""
    tier = timing.policy.tier(size.name)
    name = f'tier "{tier.name}"'
    each = " on each node" if timing.units(tier) > 1 else ""
    one_copy = timing.footprint(tier) / timing.units(tier)
    if tier.capacity and one_copy > tier.capacity:
        is_skipped = tier.is_memory and tier is not timing.committing
        outcome = "saves would skip it" if is_skipped else "it would take none"
        yield (
            f"{name}: one checkpoint is {format_size(one_copy)}{each}, and its capacity is "
            f"{format_size(tier.capacity)}, so {outcome}; raise that"
        )
    elif tier.capacity and size.peak_bytes > tier.capacity:
        need = (
            "keeps more and more copies"
            if size.peak_bytes == math.inf
            else f"needs {format_size(size.peak_bytes)}{each} for {size.copies_at_peak:.0f} copies"
            + " and the weights of others" * bool(tier.keep and tier.keep_weights)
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
    """Says which settings are left out because the scenario lacks a figure for them."""
    if timing.policy.save.incremental and timing.scenario.frozen is None:
        yield "save.incremental saves nothing here; give --frozen-bytes, or --trainable with --params"
    for tier in timing.policy.tiers:
        for metric, kind in tier.all_keep_metrics:
            if kind == "counter" and metric != "step" and metric not in timing.scenario.per_step:
                yield f'milestones of "{metric}" are left out; give --per-step {metric}=N'
