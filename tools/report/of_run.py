"""The sheet of a real run."""

from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from statistics import median

from tierctl.engine.operations.health import TierHealth, is_out_of_sight, job_state, tier_health
from tierctl.engine.operations.history import UNRECORDED, chronicle, last_drills, node_count
from tierctl.engine.operations.save_stats import SaveStats, pacing
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import Unseen, out_of_sight
from tierctl.policies.capacity.history import History
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import format_duration, format_size
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers import layout
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.util.urls import without_password
from tierctl.tools import render
from tierctl.tools.render import count
from tierctl.tools.report.sheet import Checkpoint, Drill, Figure, Notice, Place, Sheet, stall_figure
from tierctl.tools.views.checkpoints import describe_all, fate


def sheet_of_run(run: Run, inventory: Inventory, journal: list[Event], now: datetime) -> Sheet:
    policy, entries = run.policy, describe_all(run, inventory)
    fates = {(tier, entry["id"]): fate(entry, tier) for entry in entries for tier in entry["tiers"]}
    history = chronicle(policy, inventory, journal, fates, now)
    unseen, limiter = out_of_sight(policy, inventory), pacing(policy, inventory, journal)
    drills, nodes = _drills(policy, journal), node_count(inventory)
    summary = [
        job_state(inventory),
        count(nodes, "node") * (nodes > 1),
        f"as of {render.moment(now, policy)}",
    ]
    return Sheet(
        policy=policy,
        history=history,
        nodes=nodes,
        summary=" · ".join(filter(None, summary)),
        figures=[
            _latest(inventory, run.is_new(inventory) and not unseen, now),
            _saves(history, journal),
            stall_figure(history),
            _stored(history),
            _failures(history, limiter),
            _last_drill(drills, now),
        ],
        notices=list(_notices(run, inventory, history, journal, unseen)),
        places={t.name: _place(run, t, unseen) for t in tier_health(policy, inventory, journal, now)},
        checkpoints=_checkpoints(inventory, history),
        rollbacks=[event.time for event in journal if event.action == "rollback" and not event.error],
        drills=drills,
    )


def _checkpoints(inventory: Inventory, history: History) -> dict[str, Checkpoint]:
    """Of one that is out of sight, only the journal and the marks tell."""
    lineage, marks, found = Lineage(inventory), inventory.marks, dict[str, Checkpoint]()
    for stay in history.stays:
        id, pins = stay.checkpoint, marks.labels.get(stay.checkpoint, ())
        if saved := inventory.checkpoints.get(id):
            found[id] = Checkpoint(saved.time, render.metrics(marks.metrics(saved)), pins, id in lineage.live)
        elif id not in found:
            found[id] = Checkpoint(stay.began, "", pins, lineage.on_line(layout.parse_id(id)[1]))
    return found


def _ago(time: datetime, now: datetime) -> str:
    return f"{format_duration(max(0, (now - time).total_seconds()))} ago"


def _latest(inventory: Inventory, is_new: bool, now: datetime) -> Figure:
    if (latest := Lineage(inventory).latest) and latest.diverged:
        healthy = Lineage(inventory).latest_healthy
        note = f"step {latest.step:,} diverged" if healthy else "it diverged, and none is healthy"
        return Figure("Latest step", f"{(healthy or latest).step:,}", note, "bad")
    if latest:
        return Figure("Latest step", f"{latest.step:,}", f"saved {_ago(latest.time, now)}")
    if is_new:
        return Figure("Latest step", "–", "no checkpoints yet")
    return Figure("Latest step", "unknown", "no checkpoint is in sight", "bad")


def _saves(history: History, journal: list[Event]) -> Figure:
    imports = sum(event.action == "import" and not event.error for event in journal)
    if imports and not history.stalls:
        return Figure("Imports", f"{imports:,}", "of another tool's folders")
    gaps = [(later.time - save.time).total_seconds() for save, later in pairwise(history.stalls)]
    every = f"about every {format_duration(median(gaps))}" if gaps else ""
    return Figure("Saves", f"{len(history.stalls):,}", every)


def _stored(history: History) -> Figure:
    sizes = [stay.bytes for stay in history.stays if not stay.ended]
    return Figure("Stored", format_size(sum(sizes)), f"in {count(len(sizes), 'copy', 'copies')}")


def _failures(history: History, limiter: SaveStats) -> Figure:
    total = len(history.incidents)
    detail = f"{limiter.failures:,} of the job" if total else "none recorded"
    if limiter.mtbf_seen is not None:
        detail += f"; MTBF {format_duration(limiter.mtbf_seen)}"
    return Figure("Failures", f"{total:,}", detail, "doubtful" if total else "")


def _last_drill(drills: list[Drill], now: datetime) -> Figure:
    """By the worst of the latest drills, since a tier's failure stands until that tier passes."""
    done = [(drill.time, drill) for drill in drills if drill.time]
    if not done:
        return Figure("Last drill", "never", "run tierctl drill", "doubtful")
    time, drill = max(done, key=lambda each: (each[1].tone == "bad", each[0]))
    return Figure("Last drill", drill.verdict, _ago(time, now), drill.tone)


def _drills(policy: Policy, journal: list[Event]) -> list[Drill]:
    last = last_drills(journal)
    limits: dict[str | None, float | None] = {tier.name: policy.rto_of(tier) for tier in policy.tiers}
    return [_drill(tier, last.get(tier), limits.get(tier)) for tier in {**limits, **last}] if last else []


def _drill(tier: str | None, event: Event | None, limit: float | None) -> Drill:
    if event is None:
        return Drill(tier, "not drilled", "", limit)
    id, is_slow = event.checkpoint or "", limit and (event.seconds or 0) > limit
    return Drill(
        tier=tier,
        verdict="failed" if event.error else "too slow" if is_slow else "passed",
        tone="bad" if event.error or is_slow else "good",
        limit=limit,
        time=event.time,
        step=layout.parse_id(id)[0] if layout.is_id(id) else None,
        bytes=event.bytes,
        seconds=event.seconds,
        detail=event.error or event.reason,
    )


def _place(run: Run, tier: TierHealth, unseen: Unseen | None) -> Place:
    folder, free = without_password(run.tiers[tier.name].locate()), tier.space.free if tier.space else None
    if tier.outage:
        is_needed = run.policy.tier(tier.name).training_access
        return Place(folder, tier.kind_of_outage, "bad" if is_needed else "doubtful")
    if is_out_of_sight(tier, unseen):
        return Place(folder, "out of sight")
    if tier.last_error and not tier.recovered:
        return Place(folder, "no copy since an error", "doubtful", free)
    return Place(folder, f"{tier.pending:,} pending" if tier.pending else "ok", "good", free)


def _notices(
    run: Run, inventory: Inventory, history: History, journal: list[Event], unseen: Unseen | None
) -> Iterator[Notice]:
    for outage in run.outages(inventory):
        yield Notice(f"{outage}. Its copies are shown as last recorded.", "bad")
    for tier, listing in inventory.listings.items():
        for id in sorted(listing.damaged):
            yield Notice(f'{id} is damaged on "{tier}"; run "tierctl verify --repair {id}".', "bad")
        yield from (Notice(str(error), "bad") for error in listing.unreadable.values())
    yield from (Notice(str(error), "bad") for error in inventory.unreadable_marks.values())
    if unseen:
        yield Notice(f"Note: {unseen}; it is shown as the journal has it.", "")
    if gaps := sum(UNRECORDED in (stay.why_taken, stay.fate) for stay in history.stays):
        copies = count(gaps, "copy", "copies")
        yield Notice(
            f"The journal lacks the beginning or the end of {copies}, whose times are estimates.", ""
        )
    if others := sorted({event.tier for event in journal if event.tier and event.tier not in run.tiers}):
        yield Notice(f"Copies on tiers that this policy does not name are left out: {', '.join(others)}.", "")
