"""Simulated runs side by side: as tables and as JSON."""

import math
from datetime import timedelta
from typing import Any

from tierctl.policies.capacity.history import History
from tierctl.policies.config.units import format_duration, format_size
from tierctl.tools import render
from tierctl.tools.trials import Trial

_SPARKS, _SPARKS_IN_A_LINE, _SAMPLES = " .:-=+*#", 40, 200


def as_data(trial: Trial) -> dict[str, Any]:
    path, timing, outcome = trial
    history = outcome.history
    tiers = [
        {
            "name": tier.name,
            "per_node": tier.per_node,
            "peak_bytes": history.peak(tier.name) / timing.units(tier),
            "mean_bytes": history.mean(tier.name) / timing.units(tier),
            "copies_made": sum(bool(stay.sealed) for stay in history.stays if stay.tier == tier.name),
            "copies_left": sum(not stay.ended for stay in history.stays if stay.tier == tier.name),
            "restores": outcome.restores[tier.name],
            "given_up": outcome.given_up[tier.name],
            "was_full": tier.name in outcome.was_full,
            "occupancy": [size / timing.units(tier) for size in _peaks(history, tier.name)],
        }
        for tier in timing.policy.tiers
    ]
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
        "tiers": tiers,
    }


def _peaks(history: History, tier: str) -> list[int]:
    """Within each of so many equal slices of the run."""
    width, peaks, level = (history.end - history.start) / _SAMPLES or timedelta(seconds=1), [0], 0
    for time, size in history.occupancy(tier):
        peaks += [level] * (min(_SAMPLES, (time - history.start) // width + 1) - len(peaks))
        peaks[-1], level = max(peaks[-1], size), size
    return peaks + [level] * (_SAMPLES - len(peaks))


def show(trials: list[Trial]) -> None:
    reports = list(map(as_data, trials))

    def which(report: dict[str, Any]) -> list[str]:
        every = format_duration(report["interval_seconds"]) + " (auto)" * (report["every"] == "auto")
        return [report["policy"], every]

    def summary(report: dict[str, Any]) -> list[object]:
        times = (report[f"{name}_seconds"] for name in ("lost", "worst_loss", "saving", "restarting"))
        failures = ", ".join(f"{count} {kind}" for kind, count in report["failures"].items() if count)
        failures += f"; {report['fresh_starts']} left no checkpoint" * bool(report["fresh_starts"])
        return [*which(report), f"{report['goodput']:.2%}", *map(format_duration, times), failures or "none"]

    def use(report: dict[str, Any], tier: dict[str, Any]) -> list[object]:
        name = tier["name"] + " (a node)" * (tier["per_node"] and report["nodes"] > 1)
        trouble = (
            f"gave up {tier['given_up']} for room" if tier["given_up"] else "was full" * tier["was_full"]
        )
        sizes = (format_size(tier[key]) for key in ("peak_bytes", "mean_bytes"))
        counts = (tier[key] for key in ("copies_made", "copies_left", "restores"))
        return [*which(report), name, *sizes, *counts, _sparkline(tier["occupancy"]), trouble]

    header = ["POLICY", "EVERY", "GOODPUT", "WORK LOST", "AT WORST", "SAVING", "RESTARTING", "FAILURES"]
    render.table(header, map(summary, reports))
    render.line()
    header = ["POLICY", "EVERY", "TIER", "PEAK", "MEAN", "COPIES", "LEFT", "RESTORES", "OCCUPANCY", "TROUBLE"]
    render.table(header, (use(report, tier) for report in reports for tier in report["tiers"]))


def _sparkline(sizes: list[float]) -> str:
    step, top = len(sizes) // _SPARKS_IN_A_LINE, max(sizes) or 1
    peaks = (max(sizes[start : start + step]) for start in range(0, len(sizes), step))
    return f"[{''.join(_SPARKS[math.ceil(peak / top * (len(_SPARKS) - 1))] for peak in peaks)}]"
