"""Formats the results of `tierctl simulate` as tables and as JSON."""

import math
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from tierctl.policies.capacity.history import History
from tierctl.policies.config.schema import TierPolicy
from tierctl.policies.config.units import format_duration, format_size
from tierctl.tiers.layout import is_id, is_weights_id
from tierctl.tools import render
from tierctl.tools.simulations import Simulation

_SAMPLES = 200
_SPARKLINE_LEVELS = " .:-=+*#"
_SPARKLINE_WIDTH = 40


def as_data(simulation: Simulation) -> dict[str, Any]:
    path, timing, outcome = simulation
    history = outcome.history
    return {
        "policy": path,
        "run": timing.policy.run,
        "every": str(timing.policy.save.every),
        "interval_seconds": timing.interval,
        "days": timing.scenario.days,
        "nodes": timing.scenario.nodes,
        "goodput": outcome.goodput,
        "lost_seconds": outcome.lost,
        "worst_loss_seconds": outcome.worst_loss,
        "saving_seconds": outcome.saving,
        "restarting_seconds": outcome.restarting,
        "fresh_starts": outcome.fresh_starts,
        "saves": len(history.stalls),
        "failures": {kind: outcome.failures[kind] for kind in ("process", "node", "tier")},
        "tiers": [_tier_as_data(simulation, tier) for tier in timing.policy.tiers],
    }


def _tier_as_data(simulation: Simulation, tier: TierPolicy) -> dict[str, Any]:
    _, timing, outcome = simulation
    history, units = outcome.history, timing.units(tier)
    stays = [stay for stay in history.stays if stay.tier == tier.name]
    left = [stay.checkpoint for stay in stays if not stay.ended]
    occupancy = history.occupancy(tier.name)
    peaks = _peaks(history, occupancy)
    return {
        "name": tier.name,
        "per_node": tier.per_node,
        "peak_bytes": max(peaks) / units,
        "mean_bytes": _mean(history, occupancy) / units,
        "copies_made": sum(bool(stay.sealed) for stay in stays),
        "copies_left": sum(map(is_id, left)),
        "weights_only_left": sum(map(is_weights_id, left)),
        "bytes_left": occupancy[-1][1] / units,
        "restores": outcome.restores[tier.name],
        "given_up": outcome.given_up[tier.name],
        "was_full": tier.name in outcome.was_full,
        "occupancy": [size / units for size in peaks],
    }


def _mean(history: History, occupancy: list[tuple[datetime, int]]) -> float:
    """Returns a tier's bytes, averaged over time."""
    levels = pairwise([*occupancy, (history.end, 0)])
    held = sum(size * (ended - began).total_seconds() for (began, size), (ended, _) in levels)
    return held / ((history.end - history.start).total_seconds() or 1)


def _peaks(history: History, occupancy: list[tuple[datetime, int]]) -> list[int]:
    """Returns a tier's peak occupancy in each of `_SAMPLES` equal slices of the run."""
    width = (history.end - history.start) / _SAMPLES or timedelta(seconds=1)
    peaks, level = [0], 0
    for time, size in occupancy:
        peaks += [level] * (min(_SAMPLES, (time - history.start) // width + 1) - len(peaks))
        peaks[-1] = max(peaks[-1], size)
        level = size
    return peaks + [level] * (_SAMPLES - len(peaks))


def show(simulations: list[Simulation]) -> None:
    results = list(map(as_data, simulations))

    def label(result: dict[str, Any]) -> list[str]:
        every = format_duration(result["interval_seconds"]) + " (auto)" * (result["every"] == "auto")
        return [result["policy"], every]

    def summary_row(result: dict[str, Any]) -> list[object]:
        times = (result[f"{name}_seconds"] for name in ("lost", "worst_loss", "saving", "restarting"))
        failures = ", ".join(f"{count} {kind}" for kind, count in result["failures"].items() if count)
        failures += f"; {result['fresh_starts']} left no checkpoint" * bool(result["fresh_starts"])
        return [*label(result), f"{result['goodput']:.2%}", *map(format_duration, times), failures or "none"]

    def tier_row(result: dict[str, Any], tier: dict[str, Any]) -> list[object]:
        name = tier["name"] + " (a node)" * (tier["per_node"] and result["nodes"] > 1)
        trouble = f"lost {n} to eviction" if (n := tier["given_up"]) else "was full" * tier["was_full"]
        sizes = (format_size(tier[key]) for key in ("peak_bytes", "mean_bytes"))
        left = (
            f"{tier['copies_left']} + {n} weights"
            if (n := tier["weights_only_left"])
            else tier["copies_left"]
        )
        counts = tier["copies_made"], left, tier["restores"]
        return [*label(result), name, *sizes, *counts, _sparkline(tier["occupancy"]), trouble]

    header = ["POLICY", "EVERY", "GOODPUT", "TOTAL LOST", "WORST LOSS", "SAVING", "RESTARTING", "FAILURES"]
    render.table(header, map(summary_row, results))
    render.line()
    header = ["POLICY", "EVERY", "TIER", "PEAK", "MEAN", "COPIES", "LEFT", "RESTORES", "OCCUPANCY", "TROUBLE"]
    render.table(header, (tier_row(result, tier) for result in results for tier in result["tiers"]))


def _sparkline(sizes: list[float]) -> str:
    step, top = len(sizes) // _SPARKLINE_WIDTH, max(sizes) or 1
    peaks = (max(sizes[start : start + step]) for start in range(0, len(sizes), step))
    levels = (math.ceil(peak / top * (len(_SPARKLINE_LEVELS) - 1)) for peak in peaks)
    return f"[{''.join(_SPARKLINE_LEVELS[level] for level in levels)}]"
