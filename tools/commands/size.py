"""The command `tierctl size`."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

import typer

from tierctl.policies.capacity.advice import better_policy
from tierctl.policies.capacity.goodput import expected_goodput
from tierctl.policies.capacity.scenario import Timing
from tierctl.policies.capacity.sizing import Margins, TierSize, capacity_problems, omissions, size_tier
from tierctl.policies.config.units import format_duration, format_rate, format_size, parse_size
from tierctl.policies.planning.cadence import daly
from tierctl.tools import options, render
from tierctl.tools.scenario_options import ScenarioOptions, by_tier, parse_share, takes_scenario
from tierctl.tools.views import advice as advice_view

_WINDOW = "How long a copy may take. Default: until the next one."
_HEADROOM = "The safety margin to add to each tier's peak occupancy."
_FLASH = "The size of a tier's drives, for drive writes per day (DWPD). Repeatable."

# The rows of the table. Each title maps to a field of `TierSize` and the function that formats it.
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "copies kept": ("copies_kept", "{:.0f}".format),
    "weights kept": ("weights_kept", "{:.0f}".format),
    "base, stored once": ("base_bytes", format_size),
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


@takes_scenario
def command(
    ctx: typer.Context,
    given: ScenarioOptions,
    window: Annotated[float | None, options.duration("--window", _WINDOW)] = None,
    headroom: Annotated[str, typer.Option(metavar="SHARE", help=_HEADROOM)] = "20%",
    flash: Annotated[list[str] | None, typer.Option(metavar="TIER=SIZE", help=_FLASH)] = None,
    as_json: options.Json = False,
) -> None:
    """Compute what each tier needs, and how often to save.

    It shows the space and the bandwidth that the policy needs on each tier. With an MTBF, it shows the
    goodput, and the lines that would raise it. Without a policy, it shows only the checkpoint's size and the
    best save interval, by Daly's formula.

    Examples:
      tierctl size
      tierctl size --params 70B --optimizer adamw-mixed --nodes 16 --mtbf 12h
    """
    runs = [options.run_of(ctx)] if options.named_policy(ctx) else []
    policies = [run.policy for run in runs]
    scenario = given.scenario(runs)
    drive_sizes = {tier.name: tier.total for tier in given.bench_results if tier.total}
    drive_sizes |= by_tier("--flash", flash, parse_size, policies)
    margins = Margins(options.parsed("--headroom", headroom, parse_share), window, drive_sizes)
    timing = Timing(policies[0], scenario) if policies else None
    cost, mtbf = (timing.stall, timing.mtbf) if timing else (scenario.stall, scenario.mtbf)
    tiers = [size_tier(timing, tier, margins) for tier in timing.policy.tiers] if timing else []
    problems = [text for tier in tiers if timing for text in capacity_problems(timing, tier)]
    failures, goodput, advice = given.failure_model(), None, None
    if timing and mtbf:
        goodput = expected_goodput(timing, failures, mtbf)
        advice = better_policy(timing, failures, mtbf, margins)
    result = {
        "run": timing and timing.policy.run,
        "bytes": scenario.bytes,
        "weights_bytes": scenario.weights,
        "frozen_bytes": scenario.frozen,
        "nodes": scenario.nodes,
        "days": scenario.days,
        "interval_seconds": timing and timing.interval,
        "stall_seconds": cost,
        "drain_seconds": timing and timing.drain,
        "mtbf_seconds": mtbf,
        "daly_seconds": daly(cost, mtbf) if cost and mtbf else None,
        "goodput": goodput,
        "advice": advice and advice_view.as_data(advice),
        "fits": not problems,
        "problems": problems,
        "tiers": list(map(asdict, tiers)),
    }
    if as_json:
        render.as_json(result)
    else:
        _show(result, tiers)
        if advice and goodput is not None:
            advice_view.show(advice, goodput, tiers, scenario.nodes)
    for tier in timing.policy.tiers if timing and not as_json else ():
        if tier.per_node and not (tier.is_memory or tier.capacity or tier.name in drive_sizes):
            render.note(f'for the drive writes per day of tier "{tier.name}", give --flash {tier.name}=SIZE')
    for omission in omissions(timing) if timing else ():
        render.warning(omission)


def _show(result: dict[str, Any], tiers: list[TierSize]) -> None:
    nodes, cost, mtbf = result["nodes"], result["stall_seconds"], result["mtbf_seconds"]
    per_node = f", {format_size(result['bytes'] / nodes)} on each of {nodes} nodes" if nodes > 1 else ""
    interval = f", saved every {format_duration(seconds)}" if (seconds := result["interval_seconds"]) else ""
    render.line(f"a checkpoint is {format_size(result['bytes'])}{per_node}{interval}")
    if result["weights_bytes"] and any(tier.weights_kept for tier in tiers):
        render.line(f"its weights are {format_size(result['weights_bytes'])}")
    if tiers:
        header = ["", *(tier.name + " (a node)" * (tier.per_node and nodes > 1) for tier in tiers)]
        cells = {title: [_cell(getattr(t, key), show) for t in tiers] for title, (key, show) in _ROWS.items()}
        repeated = [
            title for title in cells if "broadcast" in title and cells[title] == cells["reads needed"]
        ]
        rows = ([title, *row] for title, row in cells.items() if any(row) and title not in repeated)
        render.line()
        render.table(header, rows)
        render.line()
    if best := result["daly_seconds"]:
        drain = result["drain_seconds"] or 0
        limit = f", but the tiers take {format_duration(drain)} to drain" if drain > best else ""
        inputs = f"saves that cost {format_duration(cost)} and an MTBF of {format_duration(mtbf)}"
        render.line(f"with {inputs}, Daly's interval is {format_duration(best)}{limit}")
    else:
        missing = "--mtbf" if cost else "--stall" if mtbf else "--stall and --mtbf"
        render.line(f"for Daly's interval{' and the goodput' * bool(tiers)}, give {missing}")
    if (goodput := result["goodput"]) is not None:
        render.line(
            f"the expected goodput is {goodput:.1%}: the share of the time spent on work that is kept"
        )
    for problem in result["problems"]:
        render.line(f"does not fit: {problem}")
    if any(tier.rate_basis == "assumed" for tier in tiers):
        render.note('some speeds are assumed; give --rate, or --bench with a file of "tierctl bench --to"')


def _cell(value: Any, show: Callable[[Any], str]) -> str | None:
    return None if value is None else "no limit" if value == math.inf else show(value)
