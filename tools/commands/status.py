"""The command `tierctl status`."""

import sys
from concurrent.futures import wait
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tierctl.engine.operations.components import component_problems
from tierctl.engine.operations.counters import Counters
from tierctl.engine.operations.health import lost_work, replica_problems, run_problems, tier_problems
from tierctl.engine.operations.status import RunStatus, list_for_metrics, run_status
from tierctl.engine.operations.unchanged import incremental_advice
from tierctl.engine.storage.run import Run
from tierctl.errors import UsageError
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import parse_duration
from tierctl.tiers.util.threads import spawn
from tierctl.tools import changes, options, render
from tierctl.tools.metrics_file import MetricsFile
from tierctl.tools.views.checkpoints import warn_of_problems
from tierctl.tools.views.status import as_data, show

_METRICS_TIMEOUT = 30.0
_ADVICE_TIMEOUT = 10.0

_MAX_AGE = "Run a health check with this limit on the age of the newest copy. Repeatable."
_UNTIL = "When the run will end, such as 2027-03-01 or 90d, to project the drives' wear."
_TIMEOUT = "Treat a tier as unreachable if listing it takes longer. Default with --prometheus: 30s."


def command(
    ctx: typer.Context,
    max_age: Annotated[list[str] | None, typer.Option(metavar="[TIER=]DURATION", help=_MAX_AGE)] = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help=_UNTIL)] = None,
    timeout: Annotated[float | None, options.duration("--timeout", _TIMEOUT)] = None,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print metrics for Prometheus.")] = False,
    to: Annotated[Path | None, options.file("--to", "Write the metrics to this .prom file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show the state of each tier, or run a health check.

    It shows each tier's newest copy, that copy's age and lag, the free space and the last error, and the
    health of the drives.

    With --max-age it exits with status 1 if the newest healthy copy is older than that, a tier is
    unreachable, or the job has diverged or failed. A limit without a tier applies to the newest copy that
    would survive the loss of a node.

    Examples:
      tierctl status
      tierctl status --max-age 2h --max-age archive=36h
      tierctl status --prometheus --to run.prom
    """
    if prometheus and as_json:
        raise UsageError("--prometheus and --json are two formats; choose one")
    if to and not prometheus:
        raise UsageError("--to is for the metrics; add --prometheus")
    run = options.run_of(ctx)
    limits = dict(_parse_limit(run, text) for text in max_age or [])
    end = None if until is None else _parse_end(until, run.policy)
    file = MetricsFile(to) if to else None

    if prometheus:
        timeout = timeout or _METRICS_TIMEOUT
        run, inventory = list_for_metrics(run, timeout)
    else:
        inventory = run.list_tiers(timeout)
    status = run_status(
        run, inventory, file.read_counters(run) if file else Counters.empty(run), end, timeout
    )
    lost = [*lost_work(run, inventory, status.losses), *status.lineage.conflicts()]
    lost += component_problems(run, inventory)
    problems = tier_problems(run.policy, status.tiers, limits, status.hidden, status.diverged is not None)
    problems += [*run_problems(inventory), *lost, *map(str, inventory.newer_format_errors)]
    problems += replica_problems(inventory, status.tiers)
    if prometheus:
        _write_metrics(run, status, file)
    elif as_json:
        render.as_json(as_data(status, problems) | {"advice": _advice(run, status, timeout)})
    else:
        show(status)
        for advice in _advice(run, status, timeout):
            render.line(advice)
    if limits:
        changes.exit_if_failed(problems)
    failures = [] if prometheus else lost  # The metrics report these, and the timer's service must not fail.
    warn_of_problems(run, inventory, skip=failures)
    changes.exit_if_failed(failures)


def _advice(run: Run, status: RunStatus, timeout: float | None) -> list[str]:
    """What would make the run cheaper. It is left out if the tiers are too slow to tell."""
    advice = spawn(partial(incremental_advice, run, status.inventory))
    wait([advice], timeout or _ADVICE_TIMEOUT)
    return [text] if advice.done() and (text := advice.result()) else []


def _parse_limit(run: Run, text: str) -> tuple[str | None, float]:
    if "=" not in text:
        return None, options.parsed("--max-age", text, parse_duration)
    tier, seconds = options.parse_pair("--max-age", text, parse_duration)
    return run.tier(options.parse_name(tier)).name, seconds


def _parse_end(text: str, policy: Policy) -> datetime:
    with suppress(ValueError, OverflowError):
        return datetime.now(timezone.utc) + timedelta(seconds=parse_duration(text))
    with suppress(ValueError):
        return options.parse_time(text, policy.zone)
    raise UsageError(f"--until: {text!r} is neither a date like 2027-03-01 nor a duration like 90d")


def _write_metrics(run: Run, status: RunStatus, file: MetricsFile | None) -> None:
    from tierctl.tools.metrics import metrics_text  # Its library is slow to import.

    text = metrics_text(status, run.tiers)
    if file:
        file.write(text, status.counters)
    else:
        sys.stdout.buffer.write(text.encode())  # The format is UTF-8 in any locale.
        sys.stdout.flush()
