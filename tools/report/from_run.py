"""Gathers a page's content from a real run."""

from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from statistics import median

from tierctl.engine.operations.components import (
    all_checkpoints,
    damaged_copies,
    lineage_with_weights,
    metrics_of,
)
from tierctl.engine.operations.health import TierHealth, job_state, tier_health
from tierctl.engine.operations.history import UNRECORDED, build_history, last_drills, node_count
from tierctl.engine.operations.save_stats import SaveStats, save_stats
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import HiddenTiers, hidden_tiers
from tierctl.policies.capacity.history import History
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import format_duration, format_size
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers import layout
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.util.urls import without_password
from tierctl.tools import render
from tierctl.tools.render import count
from tierctl.tools.report.content import Checkpoint, Content, Drill, Figure, Notice, TierState, stall_figure
from tierctl.tools.views.checkpoints import describe_all, holders_of, reason_on


def content_of_run(run: Run, inventory: Inventory, journal: list[Event], now: datetime) -> Content:
    policy = run.policy
    reasons = {
        (tier, layout.weights_id(entry["id"]) if tier in entry["weights_only"] else entry["id"]): reason_on(
            entry, tier
        )
        for entry in describe_all(run, inventory)
        for tier in holders_of(entry)
    }
    history = build_history(policy, inventory, journal, reasons, now)
    hidden = hidden_tiers(policy, inventory)
    drills = _drills(policy, journal)
    nodes = node_count(inventory)
    summary = [
        job_state(inventory),
        f"{nodes:,} nodes" if nodes > 1 else "",
        f"as of {render.moment(now, policy)}",
    ]
    return Content(
        policy=policy,
        history=history,
        nodes=nodes,
        summary=" · ".join(filter(None, summary)),
        figures=[
            _latest(inventory, run.is_new(inventory.with_weights) and not hidden, now),
            _saves(history, journal),
            stall_figure(history),
            _stored(history),
            _failures(history, save_stats(policy, inventory, journal)),
            _last_drill(drills, now),
        ],
        notices=list(_notices(run, inventory, history, journal, hidden)),
        tiers={t.name: _tier_state(run, t) for t in tier_health(policy, inventory, journal, now)},
        checkpoints=_checkpoints(policy, inventory, history),
        rollbacks=[event.time for event in journal if event.action == "rollback" and not event.error],
        drills=drills,
    )


def _checkpoints(policy: Policy, inventory: Inventory, history: History) -> dict[str, Checkpoint]:
    """Describes each checkpoint. One that no tier lists is described from the journal and the marks."""
    lineage, marks = lineage_with_weights(policy, inventory), inventory.marks
    listed = {each.checkpoint_id: each for each in all_checkpoints(inventory)}
    found: dict[str, Checkpoint] = {}
    for stay in history.stays:
        id = layout.checkpoint_of(stay.checkpoint)
        pins = marks.labels.get(id, ())
        if saved := listed.get(id):
            found[id] = Checkpoint(
                saved.time, render.metrics(metrics_of(inventory, saved)), pins, id in lineage.live
            )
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
    return Figure("Latest step", "unknown", "no checkpoint is visible", "bad")


def _saves(history: History, journal: list[Event]) -> Figure:
    imports = sum(event.action == "import" and not event.error for event in journal)
    if imports and not history.stalls:
        return Figure("Imports", f"{imports:,}", "of another tool's folders")
    gaps = [(later.time - save.time).total_seconds() for save, later in pairwise(history.stalls)]
    every = f"about every {format_duration(median(gaps))}" if gaps else ""
    return Figure("Saves", f"{len(history.stalls):,}", every)


def _stored(history: History) -> Figure:
    copies = count(sum(not stay.ended for stay in history.stays), "copy", "copies")
    return Figure("Stored", format_size(sum(map(history.left, history.tiers))), f"in {copies}")


def _failures(history: History, stats: SaveStats) -> Figure:
    total = len(history.incidents)
    detail = count(stats.failures, "job failure") if total else "none recorded"
    if stats.mtbf_seen is not None:
        detail += f"; MTBF {format_duration(stats.mtbf_seen)}"
    return Figure("Failures", f"{total:,}", detail, "doubtful" if total else "")


def _last_drill(drills: list[Drill], now: datetime) -> Figure:
    """Returns the newest drill's result, but prefers a failed or slow drill until its tier passes again."""
    done = [(drill.event.time, drill) for drill in drills if drill.event]
    if not done:
        return Figure("Last drill", "never", "run tierctl drill", "doubtful")
    time, drill = max(done, key=lambda each: (each[1].tone == "bad", each[0]))
    return Figure("Last drill", drill.verdict, _ago(time, now), drill.tone)


def _drills(policy: Policy, journal: list[Event]) -> list[Drill]:
    last = last_drills(journal)
    rtos: dict[str | None, float | None] = {tier.name: policy.rto_of(tier) for tier in policy.tiers}
    return [_drill(tier, last.get(tier), rtos.get(tier)) for tier in {**rtos, **last}] if last else []


def _drill(tier: str | None, event: Event | None, rto: float | None) -> Drill:
    if event is None:
        return Drill(tier, "not drilled", "", rto)
    is_slow = rto and (event.seconds or 0) > rto
    verdict = "failed" if event.error else "too slow" if is_slow else "passed"
    return Drill(tier, verdict, "good" if verdict == "passed" else "bad", rto, event, event.step)


def _tier_state(run: Run, tier: TierHealth) -> TierState:
    folder = without_password(run.tiers[tier.name].locate())
    free = tier.space.free if tier.space else None
    if tier.outage:
        is_needed = run.policy.tier(tier.name).training_access
        return TierState(folder, tier.kind_of_outage, "bad" if is_needed else "doubtful")
    if tier.is_hidden:
        return TierState(folder, "not visible")
    if tier.last_error and not tier.recovered:
        return TierState(folder, "no copy since an error", "doubtful", free)
    return TierState(folder, f"{tier.pending:,} pending" if tier.pending else "ok", "good", free)


def _notices(
    run: Run, inventory: Inventory, history: History, journal: list[Event], hidden: HiddenTiers | None
) -> Iterator[Notice]:
    for outage in run.outages(inventory):
        yield Notice(f"{outage}. Its copies are shown as last recorded.", "bad")
    for tier, listing in inventory.listings.items():
        for id in sorted(copy.id for copy in damaged_copies(inventory, tier)):
            yield Notice(f'{id} is damaged on "{tier}"; run "tierctl verify --repair {id}".', "bad")
        yield from (Notice(str(error), "bad") for error in listing.with_weights.unreadable.values())
    yield from (Notice(str(error), "bad") for error in inventory.unreadable_marks.values())
    if hidden:
        yield Notice(f"Note: {hidden}; it is shown as the journal recorded it.")
    if gaps := sum(UNRECORDED in (stay.copy_reason, stay.fate) for stay in history.stays):
        copies = count(gaps, "copy", "copies")
        yield Notice(f"The journal lacks the beginning or the end of {copies}, whose times are estimates.")
    if others := sorted({event.tier for event in journal if event.tier and event.tier not in run.tiers}):
        yield Notice(f"Copies on tiers that this policy does not name are left out: {', '.join(others)}.")
