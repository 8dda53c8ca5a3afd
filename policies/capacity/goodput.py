"""Estimates by arithmetic the goodput that `simulate` finds: the share of time spent on work that is kept."""

import math

from tierctl.policies.capacity.copy_counts import CopyCounts
from tierctl.policies.capacity.scenario import DAY, FailureModel, Timing
from tierctl.policies.config.schema import TierPolicy

DEFAULT_DAYS = 30.0


def expected_goodput(timing: Timing, failures: FailureModel, mtbf: float) -> float:
    """The mean over many runs, for failures at random times. Outages and waits for room are left out."""
    cycle = timing.interval + timing.stall
    node_mtbf = mtbf / failures.node_share if failures.node_share else math.inf
    first = timing.committing
    unreplicated = [tier for tier in timing.policy.tiers if not tier.per_node]
    replicated = [tier for tier in timing.policy.tiers if timing.replicas(tier) > 1]
    survivor, kept = _best_survivor(timing, [*replicated, *unreplicated], node_mtbf)
    after_loss = timing.restore(survivor, after_loss=True) if survivor else 0
    down = failures.restart + (1 - failures.node_share) * timing.restore(first)
    down += failures.node_share * after_loss
    if survivor and survivor.per_node:  # As many nodes as there are replicas may be lost before a restore.
        all_lost = (failures.node_share * -math.expm1(-down / mtbf)) ** (timing.replicas(survivor) - 1)
        kept *= _best_survivor(timing, unreplicated, node_mtbf / all_lost if all_lost else math.inf)[1]
    # A restart begins a new interval, so only whole intervals without a failure count.
    completed = math.exp(-cycle / mtbf) / _mean_survival(cycle / mtbf)
    return math.exp(-down / mtbf) * timing.interval / cycle * completed * kept


def _best_survivor(timing: Timing, tiers: list[TierPolicy], mtbf: float) -> tuple[TierPolicy | None, float]:
    """The tier that loses least when a node is lost, and the share of the saved work that reaches it."""
    length = (timing.scenario.days or DEFAULT_DAYS) * DAY
    best: tuple[TierPolicy | None, float] = None, _mean_survival(length / mtbf)
    for tier in tiers:
        counts = CopyCounts(timing, tier)
        if counts.is_filled and not tier.takes_only_weights:
            gap = max(counts.longest_gap, DAY if tier.promote == "nightly" else timing.write(tier))
            delay = timing.arrival(tier) - timing.stall + timing.replication(tier)
            kept = _mean_survival(max(0, gap - timing.interval) / mtbf) * math.exp(-delay / mtbf)
            if kept > best[1]:
                best = tier, kept
    return best


def _mean_survival(failures: float) -> float:
    """The chance of no failure from a random moment to the end of a period with so many on average."""
    return -math.expm1(-failures) / failures if failures else 1
