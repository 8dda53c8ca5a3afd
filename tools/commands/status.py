"""tierctl status"""

import sys
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Annotated

import typer

from tierctl.engine.operations.counters import Counters
from tierctl.engine.operations.health import lost_work, problems, run_problems
from tierctl.engine.operations.status import Overview, as_far_as_allowed, overview
from tierctl.engine.storage.run import Run
from tierctl.errors import UsageError
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import parse_duration
from tierctl.tools import changes, options, render
from tierctl.tools.textfile import Textfile
from tierctl.tools.views.checkpoints import warn_of_gaps
from tierctl.tools.views.status import as_data, show

_METRICS_TIMEOUT = 30.0

MaxAge = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[TIER=]DURATION",
        help="Exit 1 if the newest healthy copy is older, a tier is unreachable, or the job has diverged or "
        "failed. Without a tier, the newest that is safe from the loss of a node counts. May be repeated.",
    ),
]
Until = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="The end of the run, such as 2027-03-01 or 90d, for the drives' wear."),
]
Timeout = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION",
        help="Count a tier that takes longer to list as unreachable. Default with --prometheus: 30s.",
    ),
]
Prometheus = Annotated[bool, typer.Option("--prometheus", help="Print metrics in Prometheus's text format.")]
To = Annotated[Path | None, options.file("--to", "Replace this .prom file with the metrics.")]


def command(
    context: typer.Context,
    max_age: MaxAge = None,
    until: Until = None,
    timeout: Timeout = None,
    prometheus: Prometheus = False,
    to: To = None,
    as_json: options.Json = False,
) -> None:
    """Show each tier's newest copy, its age and lag, the space, the last error, and the drives' health."""
    if prometheus and as_json:
        raise UsageError("--prometheus and --json are two formats; choose one")
    if to and not prometheus:
        raise UsageError("--to is for the metrics; add --prometheus")
    run = options.run_of(context)
    limits = dict(_limit(run, text) for text in max_age or [])
    end = None if until is None else _end(until, run.policy)
    seconds = options.if_given("--timeout", timeout, parse_duration)
    textfile = Textfile(to) if to else None

    if prometheus:
        seconds = seconds or _METRICS_TIMEOUT
        run, inventory = as_far_as_allowed(run, seconds)
    else:
        inventory = run.list_tiers(seconds)
    view = overview(run, inventory, textfile.ledger(run) if textfile else Counters.empty(run), end, seconds)
    lost = [*lost_work(run, inventory, view.losses), *view.lineage.conflicts()]
    found = problems(run.policy, view.tiers, limits, view.unseen, has_diverged=view.diverged is not None)
    found += [*run_problems(inventory), *lost, *map(str, inventory.of_later_releases)]
    if prometheus:
        _give_metrics(run, view, textfile)
    elif as_json:
        render.as_json(as_data(view, found))
    else:
        show(view)
    if limits:
        changes.exit_for(found)
    failures = [] if prometheus else lost  # The metrics have these, and their timer must not fail.
    warn_of_gaps(run, inventory, besides=failures)
    changes.exit_for(failures)


def _limit(run: Run, text: str) -> tuple[str | None, float]:
    if "=" not in text:
        return None, options.duration("--max-age", text)
    tier, seconds = options.pair("--max-age", text, parse_duration)
    return run.tier(options.name(tier)).name, seconds


def _end(text: str, policy: Policy) -> datetime:
    with suppress(ValueError, OverflowError):
        return datetime.now(timezone.utc) + timedelta(seconds=parse_duration(text))
    with suppress(ValueError):
        return options.moment(text, policy.zone)
    raise UsageError(f"--until: {text!r} is neither a date like 2027-03-01 nor a duration like 90d")


def _give_metrics(run: Run, view: Overview, textfile: Textfile | None) -> None:
    from tierctl.tools.metrics import metrics_text  # Its library is slow to import.

    text = metrics_text(view, run.tiers)
    if textfile:
        textfile.replace(text, view.ledger)
    else:
        sys.stdout.buffer.write(text.encode())  # The format is UTF-8 in any locale.
        sys.stdout.flush()
