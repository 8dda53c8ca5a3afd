"""tierctl simulate"""

import math
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from tierctl.engine.locate import open_run
from tierctl.errors import UsageError
from tierctl.policies.history import History
from tierctl.policies.scenario import DAY, Timing
from tierctl.policies.schema import Policy
from tierctl.policies.simulate.play import Hazards, Outcome, simulate
from tierctl.policies.sizing import omissions
from tierctl.policies.units import format_duration, format_size, parse_duration, parse_interval, parse_pause
from tierctl.tiers.urls import without_password
from tierctl.tools import options, output, render, scenarios
from tierctl.tools.report import pages
from tierctl.tools.report.of_simulation import sheet_of_simulation

_MOST_SAVES = 200_000
_SPARKS, _SPARKS_IN_A_LINE, _SAMPLES = " .:-=+*#", 40, 200


@scenarios.takes_scenario
def command(
    context: typer.Context,
    asked: scenarios.Asked,
    policies: Annotated[
        list[str] | None, typer.Argument(metavar="[POLICY...]", help="To compare. Default: that of -c.")
    ] = None,
    every: Annotated[
        list[str] | None, typer.Option(metavar="INTERVAL,...", help="Try each in place of save.every.")
    ] = None,
    restart: Annotated[str, typer.Option(metavar="DURATION", help="From a failure to the restore.")] = "5m",
    node_failures: Annotated[
        str, typer.Option(metavar="SHARE", help="Of the failures, those that lose a node's tiers.")
    ] = "30%",
    tier_mtbf: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Between outages of each shared tier. Default: none."),
    ] = None,
    outage: Annotated[str, typer.Option(metavar="DURATION", help="How long each lasts.")] = "1h",
    seed: Annotated[int, options.whole("--seed", least=0, help="The same seed gives the same failures.")] = 0,
    page: Annotated[Path | None, options.file("--report", "Also write an HTML page with charts.")] = None,
    as_json: options.Json = False,
) -> None:
    """Play policies through the real planner for a whole run, with failures. No tier is touched."""
    if page:
        pages.require_replaceable(page)
    paths = policies or [options.policy_path(context)]
    runs = [open_run(path) for path in paths]
    scenario = replace(asked, days="30" if asked.days is None else asked.days).scenario(runs)
    hazards = Hazards(
        seed=seed,
        node_share=options.parsed("--node-failures", node_failures, scenarios.parse_share),
        restart=options.parsed("--restart", restart, parse_pause),
        tier_mtbf=scenarios.parsed("--tier-mtbf", tier_mtbf, parse_duration),
        outage=options.duration("--outage", outage),
    )
    intervals = [text for texts in every or () for text in texts.split(",")]
    cases = [
        (
            without_password(path),
            Timing(_saving(run.policy, interval, scenario.mtbf, bool(asked.step_time)), scenario),
        )
        for path, run in zip(paths, runs, strict=True)
        for interval in (*intervals,) or (None,)
    ]
    for warning in dict.fromkeys(text for _, timing in cases for text in _doubts(timing, hazards)):
        render.warning(warning)
    outcomes = [simulate(timing, hazards) for _, timing in cases]
    reports = [_as_data(*case, outcome) for case, outcome in zip(cases, outcomes, strict=True)]
    if as_json:
        render.as_json(reports)
    else:
        _show(reports)
    if page:
        output.write_whole(page, _as_page(cases, outcomes, hazards))
        render.note(f"wrote {page}")


def _saving(policy: Policy, every: str | None, mtbf: float | None, knows_steps: bool) -> Policy:
    changes: dict[str, Any] = {"mtbf": mtbf or policy.save.mtbf}
    if every is not None and every.strip().lower() == "auto":
        if not changes["mtbf"]:
            raise UsageError("--every auto needs --mtbf")
        changes["every"] = "auto"
    elif every is not None:
        changes["every"] = options.parsed("--every", every, parse_interval)
        if changes["every"].steps and not knows_steps:
            raise UsageError("--every counts in steps; say how long one takes, like --step-time 10s")
    return policy.model_copy(update={"save": policy.save.model_copy(update=changes)})


def _doubts(timing: Timing, hazards: Hazards) -> list[str]:
    shortest = min(
        timing.interval + timing.stall, timing.mtbf or DAY, (hazards.tier_mtbf or DAY) + hazards.outage
    )
    if (timing.scenario.days or 0) * DAY / shortest > _MOST_SAVES:
        raise UsageError(f"that is more than {_MOST_SAVES:,} saves or failures; simulate fewer --days")
    if max(max(timing.write(tier), timing.restore(tier)) for tier in timing.policy.tiers) > 365 * DAY:
        raise UsageError("one copy would take more than a year; check the checkpoint's size and the rates")
    doubts = list(omissions(timing))
    if not timing.mtbf:
        doubts.append("the job never fails, since neither --mtbf nor save.mtbf is given")
    if assumed := [f'"{tier.name}"' for tier in timing.policy.tiers if timing.speed(tier).basis == "assumed"]:
        doubts.append(
            f'the speed of {", ".join(assumed)} is assumed, as "tierctl size" shows; give --rate or --bench'
        )
    return doubts


def _as_page(cases: list[tuple[str, Timing]], outcomes: list[Outcome], hazards: Hazards) -> str:
    compared = [
        pages.Case(
            f"{path}, every {timing.policy.save.every}",
            outcome.goodput,
            sheet_of_simulation(timing, hazards, outcome, _doubts(timing, hazards)),
        )
        for (path, timing), outcome in zip(cases, outcomes, strict=True)
    ]
    return pages.comparison(compared) if compared[1:] else pages.single(compared[0].sheet)


def _as_data(path: str, timing: Timing, outcome: Outcome) -> dict[str, Any]:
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


def _show(reports: list[dict[str, Any]]) -> None:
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
