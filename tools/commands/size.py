"""tierctl size"""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from tierctl.policies.capacity.scenario import Timing
from tierctl.policies.capacity.sizing import Margins, TierSize, misfits, omissions, size_tier
from tierctl.policies.config.units import (
    format_duration,
    format_rate,
    format_size,
    parse_duration,
    parse_size,
)
from tierctl.policies.planning.cadence import daly
from tierctl.tools import options, render, scenarios
from tierctl.tools.bench_files import drive_sizes

_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "copies kept": ("copies_kept", "{:.0f}".format),
    "bytes kept": ("bytes_kept", format_size),
    "at the peak": ("peak_bytes", format_size),
    "with headroom": ("capacity_needed", format_size),
    "a missed night adds": ("bytes_per_unarchived_day", format_size),
    "written a day": ("bytes_per_day", format_size),
    "DWPD": ("dwpd", "{:.3g}".format),
    "writes needed": ("write_needed", format_rate),
    "reads needed": ("read_needed", format_rate),
    "  with broadcast": ("read_needed_with_broadcast", format_rate),
    "  without broadcast": ("read_needed_without_broadcast", format_rate),
    "writes at": ("write_rate", format_rate),
    "reads at": ("read_rate", format_rate),
    "  which is": ("rate_basis", str),
    "time to write": ("write_seconds", format_duration),
    "  of the run": ("time_share", "{:.2%}".format),
    "time to restore": ("restore_seconds", format_duration),
    "work at risk": ("work_at_risk_seconds", format_duration),
    "cost a month": ("cost_per_month", "{:,.2f}".format),
    "cost of the run": ("cost", "{:,.2f}".format),
}


@scenarios.takes_scenario
def command(
    context: typer.Context,
    asked: scenarios.Asked,
    window: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How long a copy may take. Default: until the next."),
    ] = None,
    headroom: Annotated[str, typer.Option(metavar="SHARE", help="To add to the peak.")] = "20%",
    flash: Annotated[
        list[str] | None, typer.Option(metavar="TIER=SIZE", help="Its drives' size, for DWPD. Repeatable.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compute what the policy needs of each tier, and how often to save."""
    runs = [options.run_of(context)] if options.named_policy(context) else []
    policies = [run.policy for run in runs]
    scenario = asked.scenario(runs)
    margins = Margins(
        options.parsed("--headroom", headroom, scenarios.parse_share),
        options.if_given("--window", window, parse_duration),
        drive_sizes(asked.bench) | scenarios.by_tier("--flash", flash, parse_size, policies),
    )
    timing = Timing(policies[0], scenario) if policies else None
    cost, mtbf = (timing.stall, timing.mtbf) if timing else (scenario.stall, scenario.mtbf)
    tiers = [size_tier(timing, tier, margins) for tier in timing.policy.tiers] if timing else []
    problems = [text for each in tiers if timing for text in misfits(timing, each)]
    report = {
        "run": timing and timing.policy.run,
        "bytes": scenario.bytes,
        "nodes": scenario.nodes,
        "days": scenario.days,
        "interval_seconds": timing and timing.interval,
        "stall_seconds": cost,
        "drain_seconds": timing and timing.drain,
        "mtbf_seconds": mtbf,
        "daly_seconds": daly(cost, mtbf) if cost and mtbf else None,
        "fits": not problems,
        "problems": problems,
        "tiers": list(map(asdict, tiers)),
    }
    if as_json:
        render.as_json(report)
    else:
        _show(report, tiers)
    for omission in omissions(timing) if timing else ():
        render.warning(omission)


def _show(report: dict[str, Any], tiers: list[TierSize]) -> None:
    nodes, interval, cost, mtbf = (
        report[key] for key in ("nodes", "interval_seconds", "stall_seconds", "mtbf_seconds")
    )
    facts = [f"a checkpoint is {format_size(report['bytes'])}"]
    facts += [f"{format_size(report['bytes'] / nodes)} on each of {nodes} nodes"] if nodes > 1 else []
    facts += [f"saved every {format_duration(interval)}"] if interval else []
    render.line(", ".join(facts))
    if tiers:
        header = ["", *(tier.name + " (a node)" * (tier.per_node and nodes > 1) for tier in tiers)]
        cells = {title: [_cell(getattr(t, key), show) for t in tiers] for title, (key, show) in _ROWS.items()}
        rows = (
            [title, *row]
            for title, row in cells.items()
            if any(row) and not (title.endswith("broadcast") and row == cells["reads needed"])
        )
        render.line()
        render.table(header, rows)
        render.line()
    if best := report["daly_seconds"]:
        drain = report["drain_seconds"] or 0
        limit = f", but the tiers take {format_duration(drain)} to drain" * (drain > best)
        render.line(
            f"with saves that cost {format_duration(cost)} and an MTBF of {format_duration(mtbf)}, "
            f"Daly's interval is {format_duration(best)}{limit}"
        )
    else:
        render.line(
            f"for Daly's interval, give {'--mtbf' if cost else '--stall' if mtbf else '--stall and --mtbf'}"
        )
    for problem in report["problems"]:
        render.line(f"does not fit: {problem}")
    if any(tier.rate_basis == "assumed" for tier in tiers):
        render.note('some speeds are assumed; give --rate, or --bench with a file of "tierctl bench --to"')


def _cell(value: Any, show: Callable[[Any], str]) -> str | None:
    return None if value is None else "no limit" if value == math.inf else show(value)
