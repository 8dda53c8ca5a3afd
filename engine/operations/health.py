"""Computes the state of each tier of a run, and finds the problems that a health check reports."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from tierctl.engine.operations.components import bytes_used, copies_on, damaged_copies, lineage_with_weights
from tierctl.engine.operations.save_stats import outcome_of
from tierctl.engine.storage.journal import ADDING_ACTIONS, Event
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import HiddenTiers, hidden_tiers
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import format_duration
from tierctl.policies.planning.actions import Copy
from tierctl.policies.planning.context import ClusterState, Request
from tierctl.policies.planning.eviction import Loss
from tierctl.policies.planning.generations import finish_of, newest_start
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import plan
from tierctl.tiers.driver import Space
from tierctl.tiers.format.leases import is_running
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.residency import ResidencyViolation


@dataclass(frozen=True)
class TierHealth:
    """The state of one tier."""

    name: str
    outage: str | None
    """Why the tier could not be listed."""
    violates_residency: bool
    """Whether the outage is a refusal by the policy's `residency`."""
    is_hidden: bool
    """Whether the tier is on the job's nodes only, and so not visible from this node."""
    copies: int
    """The number of whole copies."""
    weights_only: int
    """The number of checkpoints of which it has only the weights."""
    bytes: int
    newest: Manifest | None
    """Its newest copy that is on the live line, has not diverged, and is not known to be damaged."""
    newest_weights: Manifest | None
    """Its newest such weights without a checkpoint, if the tier keeps weights and has no newer whole copy."""
    weights_age: float | None
    age: float | None
    lag: float | None
    """Seconds between its newest copy and the run's latest healthy checkpoint."""
    pending: int
    """The number of copies that the policy wants here and that have not been made yet."""
    lacks_replicas: bool
    """Whether this node's share of `newest` has no replicas of other nodes' parts, although it should."""
    space: Space | None
    last_error: Event | None
    recovered: bool
    """Whether the tier has received a copy since that error."""

    @property
    def kind_of_outage(self) -> str:
        return "refused for residency" if self.violates_residency else "unreachable"


def tier_health(
    policy: Policy, inventory: Inventory, journal: list[Event], now: datetime
) -> list[TierHealth]:
    """Returns the state of each tier, in the policy's order."""
    lineage = Lineage(inventory)
    hidden = hidden_tiers(policy, inventory)
    not_visible = hidden.tiers if hidden and not hidden.is_on_job_node else []
    pending = Counter(a.tier for a in plan(policy, inventory, now).actions if isinstance(a, Copy))
    if inventory.shares:  # A copy that needs every node's share is planned only for a whole cluster.
        gathered = plan(policy, inventory, now, Request(cluster=ClusterState())).actions
        pending.update(a.tier for a in gathered if isinstance(a, Copy) and a.needs_all_nodes)
    healthy = [id for id, checkpoint in reversed(lineage.live.items()) if not checkpoint.diverged]
    live = lineage_with_weights(policy, inventory).live
    with_weights = [id for id, checkpoint in reversed(live.items()) if not checkpoint.diverged]
    latest = lineage.latest_healthy
    found = []
    for name, listing in inventory.listings.items():
        copies = inventory.copies[name]
        stored, damaged = copies_on(inventory, name), {copy.id for copy in damaged_copies(inventory, name)}
        newest = next((copies[id] for id in healthy if id in copies and id not in damaged), None)
        intact = (stored[id] for id in with_weights if id in stored and stored[id].id not in damaged)
        weights = next(intact, None) if policy.tier(name).keep_weights else None
        weights = weights if weights and weights.is_weights_only else None
        events = [e for e in journal if (e.tier == name and e.error) or is_new_copy(e, name)]
        last_error = next((event for event in reversed(events) if event.error), None)
        is_own_share = bool(newest and newest.held and len(newest.held) < len(newest.parts))
        lacks_replicas = bool(newest and is_own_share and policy.tier(name).replicas > 1 and not newest.spare)
        health = TierHealth(
            name=name,
            outage=str(listing.error) if listing.error else None,
            violates_residency=isinstance(listing.error, ResidencyViolation),
            is_hidden=name in not_visible and not stored,
            copies=len(copies),
            weights_only=len(stored) - len(copies),
            bytes=bytes_used(inventory, name),
            newest=newest,
            newest_weights=weights,
            weights_age=_seconds(weights.time, now) if weights else None,
            age=_seconds(newest.time, now) if newest else None,
            lag=_seconds(newest.time, latest.time) if newest and latest else None,
            pending=pending[name] + lacks_replicas,
            lacks_replicas=lacks_replicas,
            space=listing.space,
            last_error=last_error,
            recovered=last_error is not None and last_error is not events[-1],
        )
        found.append(health)
    return found


def is_new_copy(event: Event, tier: str) -> bool:
    """Whether the event records that a copy was put on that tier."""
    return event.tier == tier and event.action in ADDING_ACTIONS and not event.error


def job_state(inventory: Inventory) -> str | None:
    """Returns the state of the job, rollback or import that began the run's highest generation."""
    start = newest_start(inventory)
    if start is None:
        return None
    if start.by != "job":
        return {"rollback": "rolled back", "import": "imported"}.get(start.by, start.by)
    if finish := finish_of(inventory, start):
        return outcome_of(finish)
    return {True: "running", False: "crashed", None: "running or crashed"}[is_running(start.process or "")]


def run_problems(inventory: Inventory) -> list[str]:
    """Returns the problems that do not depend on age: divergence, damage, and a failed job."""
    lineage, found = Lineage(inventory), []
    if (newest := lineage.latest) and newest.diverged:
        healthy = lineage.latest_healthy
        remedy = f"a restart resumes from step {healthy.step}" if healthy else "no checkpoint is healthy"
        found.append(f"step {newest.step} diverged: {newest.diverged} holds a NaN or an infinity; {remedy}")
    both = inventory.with_weights
    for id in sorted({copy.id for tier in both.listings for copy in damaged_copies(inventory, tier)}):
        if all(id in both[tier].damaged for tier in both.holders(id)) and not both.is_split(id):
            found.append(f'every copy of {id} is damaged; run "tierctl verify --repair" or "tierctl rm"')
    finish = finish_of(inventory, start) if (start := newest_start(inventory)) else None
    if finish and finish.outcome == "failed":  # A mark without an outcome may be that of a preemption.
        found.append('the last job failed; its output or "tierctl log" says why')
    return found


def replica_problems(inventory: Inventory, tiers: list[TierHealth]) -> list[str]:
    """Describes the replicas that this node lacks, if no job is making them and no tier has a whole copy."""
    if (job_state(inventory) or "").startswith("running"):
        return []
    return [
        f'this node has no replicas of step {tier.newest.step} on tier "{tier.name}", so the loss of another '
        "node may lose that step; the next job rebuilds them"
        for tier in tiers
        if tier.lacks_replicas and tier.newest and inventory.is_split(tier.newest.id)
    ]


def lost_work(run: Run, inventory: Inventory, losses: list[Loss]) -> list[str]:
    """Describes what the policy promises but the run has lost, except what `archive` has reported."""
    hidden = hidden_tiers(run.policy, inventory)
    elsewhere = f". It may have been moved, since {hidden}" if hidden else ""
    return [*(f"{loss}{elsewhere}" for loss in losses if not loss.reported), *run.lost_pins(inventory)]


def tier_problems(
    policy: Policy,
    tiers: list[TierHealth],
    max_ages: Mapping[str | None, float],
    hidden: HiddenTiers | None,
    has_diverged: bool,
) -> list[str]:
    """Checks the age of each tier's newest copy against `max_ages`, and returns the problems.

    The limit under the key None applies to the newest copy that would survive the loss of a node.
    Weights without their checkpoint count only for a limit that names their tier.
    An unreachable tier is a problem too, unless it has `training_access: false` and no age limit.
    """
    kind = "healthy checkpoint" if has_diverged else "checkpoint"
    expected = {*max_ages, *(tier.name for tier in policy.training_tiers)}
    found = [tier.outage for tier in tiers if tier.outage and tier.name in expected]
    for name, limit in max_ages.items():
        checked = [tier for tier in tiers if tier.name == name] or tiers[_first_safe_tier(policy) :]
        where = f'tier "{checked[0].name}"' + (" or below" if len(checked) > 1 else "")
        ages = [tier.age for tier in checked] + [tier.weights_age for tier in checked if tier.name == name]
        age = min((age for age in ages if age is not None), default=None)
        but = f", but {hidden}" if hidden and checked[0].name in hidden.tiers else ""
        if age is None:
            found.append(f"there is no {'visible ' if but else ''}{kind} on {where}{but}")
        elif age > limit:
            too_old = f"{format_duration(age)} old, which is more than {format_duration(limit)}"
            found.append(f"the newest {kind} on {where} is {too_old}{but}")
    return found


def _first_safe_tier(policy: Policy) -> int:
    """Returns the index of the first shared auto tier, or if there is none, of the lowest auto tier."""
    auto = [index for index, tier in enumerate(policy.tiers) if tier.promote == "auto"]
    return next((index for index in auto if not policy.tiers[index].per_node), max(auto, default=0))


def _seconds(start: datetime, end: datetime) -> float:
    return max(0.0, (end - start).total_seconds())
