"""How each tier of a run is doing, and whether that is good enough."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from tierctl.engine.operations.save_stats import outcome_of
from tierctl.engine.storage.journal import ARRIVALS, Event
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import Unseen, out_of_sight
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import format_duration
from tierctl.policies.planning.actions import Copy
from tierctl.policies.planning.context import ClusterState, Request
from tierctl.policies.planning.eviction import Loss
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.succession import finish_of, newest_start
from tierctl.tiers.driver import Space
from tierctl.tiers.format.leases import is_running
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.residency import ResidencyViolation


@dataclass(frozen=True)
class TierHealth:
    name: str
    outage: str | None
    violates_residency: bool
    """Whether that outage is a refusal by `residency`."""
    copies: int
    bytes: int
    newest: Manifest | None
    """Of the healthy ones on the live line that are not known to be damaged."""
    age: float | None
    lag: float | None
    """Seconds between its newest copy and the run's latest healthy checkpoint."""
    pending: int
    """The copies that the policy wants here and that are not made yet."""
    space: Space | None
    last_error: Event | None
    recovered: bool
    """Whether the tier has taken a copy since that error."""

    @property
    def kind_of_outage(self) -> str:
        return "refused for residency" if self.violates_residency else "unreachable"


def tier_health(
    policy: Policy, inventory: Inventory, journal: list[Event], now: datetime
) -> list[TierHealth]:
    lineage = Lineage(inventory)
    pending = Counter(a.tier for a in plan(policy, inventory, now).actions if isinstance(a, Copy))
    if inventory.shares:
        gathered = plan(policy, inventory, now, Request(crew=ClusterState())).actions
        pending.update(a.tier for a in gathered if isinstance(a, Copy) and a.needs_all_nodes)
    healthy, latest = [id for id, c in lineage.live.items() if not c.diverged], lineage.latest_healthy
    found = []
    for name, listing in inventory.listings.items():
        copies = inventory.copies[name]
        newest = next(
            (copies[id] for id in reversed(healthy) if id in copies and id not in listing.damaged), None
        )
        events = [e for e in journal if (e.tier == name and e.error) or committed_on(e, name)]
        last_error = next((event for event in reversed(events) if event.error), None)
        found.append(
            TierHealth(
                name=name,
                outage=str(listing.error) if listing.error else None,
                violates_residency=isinstance(listing.error, ResidencyViolation),
                copies=len(copies),
                bytes=sum(copy.footprint for copy in copies.values()),
                newest=newest,
                age=_seconds(newest.time, now) if newest else None,
                lag=_seconds(newest.time, latest.time) if newest and latest else None,
                pending=pending[name],
                space=listing.space,
                last_error=last_error,
                recovered=last_error is not None and last_error is not events[-1],
            )
        )
    return found


def committed_on(event: Event, tier: str) -> bool:
    """Whether it tells of a new copy there."""
    return event.tier == tier and event.action in ARRIVALS and not event.error


def is_out_of_sight(tier: TierHealth, unseen: Unseen | None) -> bool:
    """Whether it is a tier of the job's nodes, of which this machine has no share."""
    return unseen is not None and tier.name in unseen.tiers and not (unseen.from_inside or tier.copies)


def job_state(inventory: Inventory) -> str | None:
    """Of whatever took the run's highest generation."""
    start = newest_start(inventory)
    if start is None:
        return None
    if start.by != "job":
        return {"rollback": "rolled back", "import": "imported"}.get(start.by, start.by)
    if finish := finish_of(inventory, start):
        return outcome_of(finish)
    return {True: "running", False: "crashed", None: "running or crashed"}[is_running(start.process or "")]


def run_problems(inventory: Inventory) -> list[str]:
    """What is wrong with the training and its checkpoints, whatever their age."""
    lineage, start, found = Lineage(inventory), newest_start(inventory), []
    if (newest := lineage.latest) and newest.diverged:
        healthy = lineage.latest_healthy
        way_back = f"a restart resumes from step {healthy.step}" if healthy else "no checkpoint is healthy"
        found.append(f"step {newest.step} diverged: {newest.diverged} holds a NaN or an infinity; {way_back}")
    for id in sorted({id for listing in inventory.listings.values() for id in listing.damaged}):
        holders = inventory.holders(id)
        if all(id in inventory[tier].damaged for tier in holders) and not inventory.is_split(id):
            found.append(
                f'every copy of {id} is damaged; run "tierctl verify --repair", or else "tierctl rm"'
            )
    finish = finish_of(inventory, start) if start else None
    if finish and finish.outcome == "failed":  # A mark without an outcome may be that of a preemption.
        found.append('the last job failed; its output or "tierctl log" says why')
    return found


def lost_work(run: Run, inventory: Inventory, losses: list[Loss]) -> list[str]:
    """What the policy promises and the run no longer has. A loss drops out once `archive` has reported it."""
    unseen = out_of_sight(run.policy, inventory)
    elsewhere = f". It may have been moved, since {unseen}" if unseen else ""
    return [*(f"{loss}{elsewhere}" for loss in losses if not loss.reported), *run.lost_pins(inventory)]


def problems(
    policy: Policy,
    tiers: list[TierHealth],
    max_ages: Mapping[str | None, float],
    unseen: Unseen | None = None,
    has_diverged: bool = False,
) -> list[str]:
    """A limit under None is for the newest copy that is safe from the loss of a node.

    An unreachable tier is a problem too, unless training cannot reach it either and it has no limit.
    """
    kind = "healthy checkpoint" if has_diverged else "checkpoint"
    expected = {*max_ages, *(tier.name for tier in policy.training_tiers)}
    found = [tier.outage for tier in tiers if tier.outage and tier.name in expected]
    for name, limit in max_ages.items():
        judged = [tier for tier in tiers if tier.name == name] or tiers[_first_safe_tier(policy) :]
        where = f'tier "{judged[0].name}"' + (" or below" if len(judged) > 1 else "")
        age = min((tier.age for tier in judged if tier.age is not None), default=None)
        hidden = f", but {unseen}" if unseen and judged[0].name in unseen.tiers else ""
        if age is None:
            found.append(f"there is no {kind} {'in sight ' * bool(hidden)}on {where}{hidden}")
        elif age > limit:
            found.append(
                f"the newest {kind} on {where} is {format_duration(age)} old, "
                f"which is more than {format_duration(limit)}{hidden}"
            )
    return found


def _first_safe_tier(policy: Policy) -> int:
    """Of those that training fills; the lowest of them, if each belongs to a node."""
    auto = [index for index, tier in enumerate(policy.tiers) if tier.promote == "auto"]
    return next((index for index in auto if not policy.tiers[index].per_node), max(auto, default=0))


def _seconds(start: datetime, end: datetime) -> float:
    return max(0.0, (end - start).total_seconds())
