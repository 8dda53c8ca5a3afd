"""Formats a `RunStatus` as tables and as JSON."""

import math
from typing import Any

from tierctl.engine.operations.checkpoints import share_as_data
from tierctl.engine.operations.drives import Drive
from tierctl.engine.operations.health import TierHealth
from tierctl.engine.operations.save_stats import SaveStats
from tierctl.engine.operations.status import RunStatus
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.visibility import describe_share
from tierctl.policies.config.units import format_duration, format_size
from tierctl.policies.planning.room import room_on
from tierctl.tools import changes, render
from tierctl.tools.views.checkpoints import brief, loss_as_data


def show(status: RunStatus) -> None:
    render.line(
        f"{status.policy.run}: {_describe_latest(status)}" + (f"; {status.job}" if status.job else "")
    )
    if diverged := status.diverged:
        render.line(f"step {diverged.step} diverged: {diverged.diverged} holds a NaN or an infinity")
    render.line(_describe_saves(status.saves))
    header = ["TIER", "COPIES", "USED", "FREE", "NEWEST", "AGE", "LAG", "PENDING", "LAST DRILL", "LAST ERROR"]
    render.table(header, (_row(status, tier) for tier in status.tiers))
    if status.hidden:
        render.line(status.hidden)
    for loss in status.losses:
        if loss.reported:  # The command prints the others as errors.
            render.line(f"lost earlier: {loss}")
    if drill := status.last_drill(None):
        render.line(f"the last drill of the script: {_describe_drill(status, drill)}")
    if status.drives:
        render.line()
        header = ["DRIVE", "TIERS", "WEAR", "AT THE END", "LIFE LEFT", "SPARE", "TEMPERATURE", "NOTES"]
        render.table(header, map(_drive_row, status.drives))


def _describe_latest(status: RunStatus) -> str:
    if status.latest:
        return f"{'latest visible' if status.hidden else 'latest'} is step {status.latest.step}"
    if any(tier.weights_only for tier in status.tiers):
        return "only weights are visible, from which no job can resume"
    return "no checkpoint is visible"


def _describe_saves(saves: SaveStats) -> str:
    every = f"{format_duration(saves.interval or 0)} (auto)" if saves.every == "auto" else saves.every
    known = {
        "a save costs": saves.cost,
        "drains in": saves.drain,
        "mtbf is": saves.mtbf,
        "Daly gives": saves.daly,
    }
    inputs = ", ".join(f"{words} {format_duration(value)}" for words, value in known.items() if value)
    seen = f", an MTBF of {format_duration(saves.mtbf_seen)}" if saves.mtbf_seen is not None else ""
    failures = f"{render.count(saves.failures, 'failure')} so far{seen}"
    return "; ".join(filter(None, [f"saves every {every}", inputs, failures]))


def _describe_drill(status: RunStatus, drill: Event) -> str:
    rto = status.policy.rto_of(status.policy.tier(drill.tier)) if drill.tier else None
    took = format_duration(drill.seconds or 0) + (f" (rto {format_duration(rto)})" if rto else "")
    return f"{render.moment(drill.time, status.policy)}: {'failed' if drill.error else f'ok in {took}'}"


def _row(status: RunStatus, tier: TierHealth) -> list[object]:
    error = f"{tier.kind_of_outage} now" if tier.outage else None
    if tier.last_error and not error:
        when = render.moment(tier.last_error.time, status.policy)
        error = f"{when}{' (recovered)' if tier.recovered else ''}: {tier.last_error.error}"
    drill = status.last_drill(tier.name)
    history = [drill and _describe_drill(status, drill), error]
    if tier.is_hidden:
        return [tier.name, None, None, None, "not visible", None, None, None, *history]
    room = room_on(status.policy.tier(tier.name), status.inventory)
    lacking = ", replicas missing" if tier.lacks_replicas else ""
    share = f" [{describe_share(tier.newest)}{lacking}]" if tier.newest and tier.newest.is_share else ""
    newest = [f"step {tier.newest.step}{share}"] if tier.newest else []
    newest += [f"weights of step {tier.newest_weights.step}"] if tier.newest_weights else []
    return [
        tier.name,
        f"{tier.copies} + {tier.weights_only} as weights" if tier.weights_only else tier.copies,
        format_size(tier.bytes),
        None if tier.outage or room == math.inf else format_size(room),
        ", ".join(newest),
        ", ".join(format_duration(age) for age in (tier.age, tier.weights_age) if age is not None),
        None if tier.lag is None else format_duration(tier.lag),
        tier.pending,
        *history,
    ]


def _drive_row(drive: Drive) -> list[object]:
    named = [drive.name, ", ".join(drive.tiers)]
    if not (smart := drive.smart):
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


def as_data(status: RunStatus, problems: list[str]) -> dict[str, Any]:
    diverged = status.diverged
    return {
        "run": status.policy.run,
        "latest": status.latest and brief(status.latest),
        "diverged": diverged and {**brief(diverged), "parameter": diverged.diverged},
        "lost": list(map(loss_as_data, status.losses)),
        "unseen": list(map(brief, status.lineage.unseen.values())),
        "job": status.job,
        "healthy": not problems,
        **changes.hidden_as_data(status.hidden),
        "pacing": _saves_as_data(status.saves),
        "problems": problems,
        "tiers": [_tier_as_data(status, tier) for tier in status.tiers],
        "last_drill": _drill_as_data(status.last_drill(None)),
        "drives": list(map(_drive_as_data, status.drives)),
    }


def _saves_as_data(saves: SaveStats) -> dict[str, Any]:
    not_times = ("every", "failures")
    return {name if name in not_times else f"{name}_seconds": value for name, value in vars(saves).items()}


def _tier_as_data(status: RunStatus, tier: TierHealth) -> dict[str, Any]:
    error = tier.last_error
    return {
        "name": tier.name,
        "reachable": tier.outage is None,
        "outage": tier.outage,
        "copies": tier.copies,
        "weights_only": tier.weights_only,
        "newest_weights": tier.newest_weights and brief(tier.newest_weights),
        "bytes": tier.bytes,
        "free": tier.space.free if tier.space else None,
        "total": tier.space.total if tier.space else None,
        "newest": tier.newest and brief(tier.newest),
        "share": share_as_data(tier.newest) if tier.newest and tier.newest.is_share else None,
        "age_seconds": tier.age,
        "lag_seconds": tier.lag,
        "pending": tier.pending,
        "last_error": error and {"time": error.time, "message": error.error, "recovered": tier.recovered},
        "last_drill": _drill_as_data(status.last_drill(tier.name)),
        "rto_seconds": status.policy.rto_of(status.policy.tier(tier.name)),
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
