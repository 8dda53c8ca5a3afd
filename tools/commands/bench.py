"""The command `tierctl bench`."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated

import typer

from tierctl.engine.operations.bench import BenchResult, measure
from tierctl.policies.config.units import format_duration, format_rate, format_size, parse_size
from tierctl.tiers.format.leases import node_name
from tierctl.tools import changes, options, output_file, progress, render


def command(
    ctx: typer.Context,
    names: Annotated[list[str] | None, options.tier("--tier", "Measure only this tier. Repeatable.")] = None,
    size: Annotated[str, typer.Option(metavar="SIZE", help="The most to write to each tier.")] = "2GB",
    to: Annotated[Path | None, options.file("--to", "Also write the results to this file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Measure how fast this machine writes and reads each tier.

    It leaves nothing on the tiers. Pass the file that --to writes to "size --bench" or "simulate --bench".

    Examples:
      tierctl bench --to speeds.json
      tierctl bench --tier nvme --size 10MB
    """
    run = options.run_of(ctx)
    max_bytes = options.parsed("--size", size, parse_size)
    tiers = [run.tier(name) for name in dict.fromkeys(names or run.tiers)]
    if to:
        output_file.require_replaceable(to, b'{\n  "node"', "a result of bench")
    with progress.meter() as meter:
        results = [measure(run, tier, max_bytes, meter) for tier in tiers]
    data = {"node": node_name(), "time": datetime.now(timezone.utc), "tiers": list(map(vars, results))}
    if to:
        output_file.write(to, render.json_text(data) + "\n")
    if as_json:
        render.as_json(data)
    else:
        render.table(["TIER", "BYTES", "WRITE", "READ", "SMALL FILE", "RESULT"], map(_row, results))
    changes.exit_if_failed([result.error for result in results if result.error])


def _row(result: BenchResult) -> list[object]:
    rates = (rate and format_rate(rate) for rate in (result.write_rate, result.read_rate))
    size = result.bytes and format_size(result.bytes)
    small_file = result.seal_seconds and format_duration(result.seal_seconds)
    return [result.name, size, *rates, small_file, "FAILED" if result.error else "ok"]
