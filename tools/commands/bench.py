"""tierctl bench"""

from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated

import typer

from tierctl.engine.operations.bench import BenchResult, gauge
from tierctl.policies.config.units import format_duration, format_rate, format_size, parse_size
from tierctl.tiers.format.leases import node_name
from tierctl.tools import changes, options, output, progress, render


def command(
    context: typer.Context,
    tier: Annotated[list[str] | None, options.tier("--tier", "Only this one. Repeatable.")] = None,
    size: Annotated[str, typer.Option(metavar="SIZE", help="The most to write to each tier.")] = "2GB",
    to: Annotated[
        Path | None, options.file("--to", "Keep the results, for --bench of size and simulate.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure how fast this machine writes and reads each tier, and leave nothing there."""
    run, most = options.run_of(context), options.parsed("--size", size, parse_size)
    tiers = [run.tier(name) for name in dict.fromkeys(tier or run.tiers)]
    if to:
        output.require_replaceable(to, b'{\n  "node"', "result of bench")
    with progress.meter() as meter:
        results = [gauge(run, each, most, meter) for each in tiers]
    report = {"node": node_name(), "time": datetime.now(timezone.utc), "tiers": list(map(vars, results))}
    if to:
        output.write_whole(to, render.json_text(report) + "\n")
    if as_json:
        render.as_json(report)
    else:
        render.table(["TIER", "BYTES", "WRITE", "READ", "SMALL FILE", "RESULT"], map(_row, results))
    changes.exit_for([result.error for result in results if result.error])


def _row(result: BenchResult) -> list[object]:
    return [
        result.name,
        result.bytes and format_size(result.bytes),
        result.write_rate and format_rate(result.write_rate),
        result.read_rate and format_rate(result.read_rate),
        result.seal_seconds and format_duration(result.seal_seconds),
        "FAILED" if result.error else "ok",
    ]
