"""tierctl status"""

from datetime import datetime, timezone
from typing import Annotated, Any

import typer

from tierctl.engine.journal import read_journal
from tierctl.engine.operations.health import TierHealth, job_state, problems, tier_health
from tierctl.engine.operations.pacing import Pacing, pacing
from tierctl.engine.run import Run
from tierctl.engine.sight import Unseen, describe_share, out_of_sight
from tierctl.policies.lineage import Lineage
from tierctl.policies.units import format_duration, format_size
from tierctl.tiers.manifest import Manifest
from tierctl.tools import changes, options, render
from tierctl.tools.commands.ls import share_as_data, warn_of_gaps

MaxAge = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[TIER=]DURATION",
        help="Exit 1 if a tier is unreachable or the newest copy is older. Without a tier, the newest "
        "that is safe from the loss of a node counts. May be repeated.",
    ),
]


def command(context: typer.Context, max_age: MaxAge = None, as_json: options.Json = False) -> None:
    """Show each tier's newest copy, its age and lag, the space, and the last error."""
    run = options.run_of(context)
    limits = dict(_limit(run, text) for text in max_age or [])
    inventory = run.survey()
    journal = read_journal(run, [t for t in run.tiers if not inventory[t].error and t not in run.foreign])
    tiers = tier_health(run.policy, inventory, journal, datetime.now(timezone.utc))
    unseen, latest, job = out_of_sight(run.policy, inventory), Lineage(inventory).latest, job_state(inventory)
    found, pace = problems(run.policy, tiers, limits, unseen), pacing(run.policy, inventory, journal)
    if as_json:
        facts = {"run": run.policy.run, "latest": _brief(latest), "job": job, "healthy": not found}
        facts |= {"out_of_sight": changes.unseen_as_data(unseen), "pacing": _pacing_as_data(pace)}
        render.as_json(facts | {"problems": found, "tiers": list(map(_as_data, tiers))})
    else:
        at = (
            f"latest {'in sight ' * bool(unseen)}is step {latest.step}"
            if latest
            else "no checkpoint in sight"
        )
        render.line(f"{run.policy.run}: {at}" + (f"; {job}" if job else ""))
        render.line(_describe_pacing(pace))
        header = ["TIER", "COPIES", "USED", "FREE", "NEWEST", "AGE", "LAG", "PENDING", "LAST ERROR"]
        render.table(header, (_row(run, tier, unseen) for tier in tiers))
        if unseen:
            render.line(unseen)
    if limits:
        changes.exit_for(found)
    warn_of_gaps(run, inventory)


def _limit(run: Run, text: str) -> tuple[str | None, float]:
    tier, _, duration = text.rpartition("=")
    return run.tier(tier).name if tier else None, options.duration("--max-age", duration)


def _pacing_as_data(pace: Pacing) -> dict[str, Any]:
    plain = ("every", "failures")
    return {name if name in plain else f"{name}_seconds": value for name, value in vars(pace).items()}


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


def _brief(checkpoint: Manifest | None) -> dict[str, Any] | None:
    return {"id": checkpoint.id, "step": checkpoint.step, "time": checkpoint.time} if checkpoint else None


def _as_data(tier: TierHealth) -> dict[str, Any]:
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
    }


def _row(run: Run, tier: TierHealth, unseen: Unseen | None) -> list[object]:
    error = "unreachable now" if tier.outage else None
    if tier.last_error and not error:
        when = render.moment(tier.last_error.time, run.policy)
        error = f"{when}{' (recovered)' if tier.recovered else ''}: {tier.last_error.error}"
    if unseen and tier.name in unseen.tiers and not (unseen.from_inside or tier.copies):
        return [tier.name, None, None, None, "out of sight", None, None, None, error]
    share = f" [{describe_share(tier.newest)}]" if tier.newest and tier.newest.is_share else ""
    return [
        tier.name,
        tier.copies,
        format_size(tier.bytes),
        tier.space and format_size(tier.space.free),
        tier.newest and f"step {tier.newest.step}{share}",
        None if tier.age is None else format_duration(tier.age),
        None if tier.lag is None else format_duration(tier.lag),
        tier.pending,
        error,
    ]
