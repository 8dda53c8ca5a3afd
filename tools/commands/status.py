"""tierctl status"""

import math
import sys
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Annotated, Any

import typer

from tierctl.engine.journal import Event
from tierctl.engine.operations.drives import Drive
from tierctl.engine.operations.health import TierHealth, is_out_of_sight, problems
from tierctl.engine.operations.ledger import Ledger
from tierctl.engine.operations.overview import Overview, as_far_as_allowed, overview
from tierctl.engine.operations.pacing import Pacing
from tierctl.engine.run import Run
from tierctl.engine.sight import describe_share
from tierctl.errors import UsageError
from tierctl.policies.planner import room_on
from tierctl.policies.schema import Policy
from tierctl.policies.units import format_duration, format_size, parse_duration
from tierctl.tiers.manifest import Manifest
from tierctl.tools import changes, options, render
from tierctl.tools.commands.ls import share_as_data, warn_of_gaps
from tierctl.tools.textfile import Textfile

_METRICS_PATIENCE = 30.0

MaxAge = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[TIER=]DURATION",
        help="Exit 1 if a tier is unreachable or the newest copy is older. Without a tier, the newest "
        "that is safe from the loss of a node counts. May be repeated.",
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
    patience = None if timeout is None else options.duration("--timeout", timeout)
    textfile = Textfile(to) if to else None

    if prometheus:
        patience = patience or _METRICS_PATIENCE
        run, inventory = as_far_as_allowed(run, patience)
    else:
        inventory = run.survey(patience)
    view = overview(run, inventory, textfile.ledger(run) if textfile else Ledger.empty(run), end, patience)
    found = problems(run.policy, view.tiers, limits, view.unseen)
    if prometheus:
        _give_metrics(run, view, textfile)
    elif as_json:
        render.as_json(_as_data(view, found))
    else:
        _show(view)
    if limits:
        changes.exit_for(found)
    warn_of_gaps(run, inventory)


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


def _show(view: Overview) -> None:
    latest, unseen = view.latest, view.unseen
    at = f"latest {'in sight ' * bool(unseen)}is step {latest.step}" if latest else "no checkpoint in sight"
    render.line(f"{view.policy.run}: {at}" + (f"; {view.job}" if view.job else ""))
    render.line(_describe_pacing(view.pacing))
    header = ["TIER", "COPIES", "USED", "FREE", "NEWEST", "AGE", "LAG", "PENDING", "LAST DRILL", "LAST ERROR"]
    render.table(header, (_row(view, tier) for tier in view.tiers))
    if unseen:
        render.line(unseen)
    if drill := view.last_drill(None):
        render.line(f"the last drill of the script: {_describe_drill(view, drill)}")
    if view.drives:
        render.line()
        header = ["DRIVE", "TIERS", "WEAR", "AT THE END", "LIFE LEFT", "SPARE", "TEMPERATURE", "NOTES"]
        render.table(header, map(_drive_row, view.drives))


def _describe_pacing(pace: Pacing) -> str:
    every = f"{format_duration(pace.interval or 0)} (auto)" if pace.every == "auto" else pace.every
    known = {
        "a save costs": pace.cost,
        "drains in": pace.drain,
        "mtbf is": pace.mtbf,
        "Daly gives": pace.daly,
    }
    inputs = ", ".join(f"{words} {format_duration(value)}" for words, value in known.items() if value)
    seen = f", an MTBF of {format_duration(pace.mtbf_seen)}" if pace.mtbf_seen is not None else ""
    failures = f"{render.count(pace.failures, 'failure')} so far{seen}"
    return "; ".join(filter(None, [f"saves every {every}", inputs, failures]))


def _describe_drill(view: Overview, drill: Event) -> str:
    rto = view.policy.rto_of(view.policy.tier(drill.tier)) if drill.tier else None
    took = format_duration(drill.seconds or 0) + (f" (rto {format_duration(rto)})" if rto else "")
    return f"{render.moment(drill.time, view.policy)}: {'failed' if drill.error else took}"


def _row(view: Overview, tier: TierHealth) -> list[object]:
    error = "unreachable now" if tier.outage else None
    if tier.last_error and not error:
        when = render.moment(tier.last_error.time, view.policy)
        error = f"{when}{' (recovered)' if tier.recovered else ''}: {tier.last_error.error}"
    drill = view.last_drill(tier.name)
    history = [drill and _describe_drill(view, drill), error]
    if is_out_of_sight(tier, view.unseen):
        return [tier.name, None, None, None, "out of sight", None, None, None, *history]
    share = f" [{describe_share(tier.newest)}]" if tier.newest and tier.newest.is_share else ""
    return [
        tier.name,
        tier.copies,
        format_size(tier.bytes),
        _room(view, tier),
        tier.newest and f"step {tier.newest.step}{share}",
        None if tier.age is None else format_duration(tier.age),
        None if tier.lag is None else format_duration(tier.lag),
        tier.pending,
        *history,
    ]


def _drive_row(drive: Drive) -> list[object]:
    named, smart = [drive.name, ", ".join(drive.tiers)], drive.smart
    if not smart:
        return [*named, None, None, None, None, None, drive.error]
    notes = [f"warning: {warning}" for warning in smart.warnings]
    notes += [render.count(smart.media_errors, "media error")] if smart.media_errors else []
    return [
        *named,
        f"{smart.wear:.0%}",
        None if drive.projected_wear is None else f"{drive.projected_wear:.0%}",
        None if drive.life_left is None else format_duration(drive.life_left),
        f"{smart.spare:.0%}",
        None if smart.celsius is None else f"{smart.celsius:.0f} C",
        "; ".join(notes),
    ]


def _as_data(view: Overview, found: list[str]) -> dict[str, Any]:
    return {
        "run": view.policy.run,
        "latest": _brief(view.latest),
        "job": view.job,
        "healthy": not found,
        "out_of_sight": changes.unseen_as_data(view.unseen),
        "pacing": _pacing_as_data(view.pacing),
        "problems": found,
        "tiers": [_tier_as_data(view, tier) for tier in view.tiers],
        "last_drill": _drill_as_data(view.last_drill(None)),
        "drives": list(map(_drive_as_data, view.drives)),
    }


def _pacing_as_data(pace: Pacing) -> dict[str, Any]:
    plain = ("every", "failures")
    return {name if name in plain else f"{name}_seconds": value for name, value in vars(pace).items()}


def _brief(checkpoint: Manifest | None) -> dict[str, Any] | None:
    return {"id": checkpoint.id, "step": checkpoint.step, "time": checkpoint.time} if checkpoint else None


def _tier_as_data(view: Overview, tier: TierHealth) -> dict[str, Any]:
    error = tier.last_error
    return {
        "name": tier.name,
        "reachable": tier.outage is None,
        "outage": tier.outage,
        "copies": tier.copies,
        "bytes": tier.bytes,
        "free": tier.space.free if tier.space else None,
        "total": tier.space.total if tier.space else None,
        "newest": _brief(tier.newest),
        "share": share_as_data(tier.newest) if tier.newest and tier.newest.is_share else None,
        "age_seconds": tier.age,
        "lag_seconds": tier.lag,
        "pending": tier.pending,
        "last_error": error and {"time": error.time, "message": error.error, "recovered": tier.recovered},
        "last_drill": _drill_as_data(view.last_drill(tier.name)),
        "rto_seconds": view.policy.rto_of(view.policy.tier(tier.name)),
    }


def _drill_as_data(drill: Event | None) -> dict[str, Any] | None:
    return {"time": drill.time, "seconds": drill.seconds, "error": drill.error} if drill else None


def _drive_as_data(drive: Drive) -> dict[str, Any]:
    return {
        "name": drive.name,
        "tiers": drive.tiers,
        "smart": vars(drive.smart) if drive.smart else None,
        "error": drive.error,
        "run_bytes_per_second": drive.rate,
        "projected_wear": drive.projected_wear,
        "life_left_seconds": drive.life_left,
    }


def _room(view: Overview, tier: TierHealth) -> str | None:
    """Within its capacity."""
    room = room_on(view.policy.tier(tier.name), view.inventory)
    return None if tier.outage or room == math.inf else format_size(room)
