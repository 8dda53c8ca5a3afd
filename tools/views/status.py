"""A run's overview as tables, and as JSON."""

import math
from typing import Any

from tierctl.engine.operations.drives import Drive
from tierctl.engine.operations.health import TierHealth, is_out_of_sight
from tierctl.engine.operations.save_stats import SaveStats
from tierctl.engine.operations.status import Overview
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.visibility import describe_share
from tierctl.policies.config.units import format_duration, format_size
from tierctl.policies.planning.planner import room_on
from tierctl.tiers.format.manifest import Manifest
from tierctl.tools import changes, render
from tierctl.tools.views.checkpoints import loss_as_data, share_as_data


def show(view: Overview) -> None:
    latest, unseen = view.latest, view.unseen
    at = f"latest {'in sight ' * bool(unseen)}is step {latest.step}" if latest else "no checkpoint in sight"
    render.line(f"{view.policy.run}: {at}" + (f"; {view.job}" if view.job else ""))
    if view.diverged:
        render.line(
            f"step {view.diverged.step} diverged: {view.diverged.diverged} holds a NaN or an infinity"
        )
    render.line(_describe_pacing(view.pacing))
    header = ["TIER", "COPIES", "USED", "FREE", "NEWEST", "AGE", "LAG", "PENDING", "LAST DRILL", "LAST ERROR"]
    render.table(header, (_row(view, tier) for tier in view.tiers))
    if unseen:
        render.line(unseen)
    for loss in view.losses:
        if loss.reported:  # The others are errors.
            render.line(f"lost earlier: {loss}")
    if drill := view.last_drill(None):
        render.line(f"the last drill of the script: {_describe_drill(view, drill)}")
    if view.drives:
        render.line()
        header = ["DRIVE", "TIERS", "WEAR", "AT THE END", "LIFE LEFT", "SPARE", "TEMPERATURE", "NOTES"]
        render.table(header, map(_drive_row, view.drives))


def _describe_pacing(limiter: SaveStats) -> str:
    every = f"{format_duration(limiter.interval or 0)} (auto)" if limiter.every == "auto" else limiter.every
    known = {
        "a save costs": limiter.cost,
        "drains in": limiter.drain,
        "mtbf is": limiter.mtbf,
        "Daly gives": limiter.daly,
    }
    inputs = ", ".join(f"{words} {format_duration(value)}" for words, value in known.items() if value)
    seen = f", an MTBF of {format_duration(limiter.mtbf_seen)}" if limiter.mtbf_seen is not None else ""
    failures = f"{render.count(limiter.failures, 'failure')} so far{seen}"
    return "; ".join(filter(None, [f"saves every {every}", inputs, failures]))


def _describe_drill(view: Overview, drill: Event) -> str:
    rto = view.policy.rto_of(view.policy.tier(drill.tier)) if drill.tier else None
    took = format_duration(drill.seconds or 0) + (f" (rto {format_duration(rto)})" if rto else "")
    return f"{render.moment(drill.time, view.policy)}: {'failed' if drill.error else took}"


def _row(view: Overview, tier: TierHealth) -> list[object]:
    error = f"{tier.kind_of_outage} now" if tier.outage else None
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


def _room(view: Overview, tier: TierHealth) -> str | None:
    """Within its capacity."""
    room = room_on(view.policy.tier(tier.name), view.inventory)
    return None if tier.outage or room == math.inf else format_size(room)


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


def as_data(view: Overview, problems: list[str]) -> dict[str, Any]:
    return {
        "run": view.policy.run,
        "latest": _brief(view.latest),
        "diverged": _diverged_as_data(view.diverged),
        "lost": list(map(loss_as_data, view.losses)),
        "unseen": list(map(_brief, view.lineage.unseen.values())),
        "job": view.job,
        "healthy": not problems,
        "out_of_sight": changes.unseen_as_data(view.unseen),
        "pacing": _pacing_as_data(view.pacing),
        "problems": problems,
        "tiers": [_tier_as_data(view, tier) for tier in view.tiers],
        "last_drill": _drill_as_data(view.last_drill(None)),
        "drives": list(map(_drive_as_data, view.drives)),
    }


def _pacing_as_data(limiter: SaveStats) -> dict[str, Any]:
    plain = ("every", "failures")
    return {name if name in plain else f"{name}_seconds": value for name, value in vars(limiter).items()}


def _brief(checkpoint: Manifest | None) -> dict[str, Any] | None:
    return {"id": checkpoint.id, "step": checkpoint.step, "time": checkpoint.time} if checkpoint else None


def _diverged_as_data(checkpoint: Manifest | None) -> dict[str, Any] | None:
    return {**(_brief(checkpoint) or {}), "parameter": checkpoint.diverged} if checkpoint else None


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
