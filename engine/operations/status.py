"""All that `status` tells of a run, as this node sees it."""

from dataclasses import dataclass
from datetime import datetime, timezone

from tierctl.engine.operations.counters import Counters, catch_up
from tierctl.engine.operations.drives import Drive, examine_drives, write_rate
from tierctl.engine.operations.health import TierHealth, is_out_of_sight, job_state, tier_health
from tierctl.engine.operations.save_stats import SaveStats, pacing
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import Unseen, is_outsider, out_of_sight
from tierctl.policies.capacity.wear import typical_gap
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.eviction import Loss, losses
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.drivers.smart import find_tools
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Start
from tierctl.tiers.inventory import Inventory

_DRIVE_TIMEOUT = 10.0


@dataclass(frozen=True)
class Overview:
    policy: Policy
    time: datetime
    inventory: Inventory
    ledger: Counters
    latest: Manifest | None
    """What a restore would take: a diverged checkpoint only if there is no other."""
    diverged: Manifest | None
    """The newest checkpoint, if it diverged."""
    lineage: Lineage
    losses: list[Loss]
    job: str | None
    unseen: Unseen | None
    tiers: list[TierHealth]
    pacing: SaveStats
    interval: float | None
    """The pacing's, or where the policy counts in steps, the one that recent saves have kept."""
    drives: list[Drive]

    @property
    def last_save(self) -> Event | None:
        return next((e for e in reversed(self.ledger.recent) if e.action == "save" and not e.error), None)

    def last_drill(self, tier: str | None) -> Event | None:
        """Under None is the drill of the user's script."""
        return next((e for e in reversed(self.ledger.recent) if e.action == "drill" and e.tier == tier), None)


def as_far_as_allowed(run: Run, timeout: float | None) -> tuple[Run, Inventory]:
    """A survey that, on a node of the run's jobs, leaves shut the tiers that training cannot reach."""
    inventory = run.list_tiers(timeout, [tier.name for tier in run.policy.training_tiers])
    closed = [tier.name for tier in run.policy.tiers if not tier.training_access]
    has_trained = any(start.by == "job" for start in inventory.marks.of(Start))
    if closed and has_trained and not is_outsider(inventory):
        return Run(run.policy, training=True), inventory
    rest = run.list_tiers(timeout, closed)
    return run, Inventory({**inventory.listings, **{name: rest[name] for name in closed}})


def overview(
    run: Run, inventory: Inventory, ledger: Counters, end: datetime | None, timeout: float | None
) -> Overview:
    """`end` is the run's. `timeout` is for the journal, and again for the drives."""
    policy, now = run.policy, datetime.now(timezone.utc)
    ledger = catch_up(ledger, run, run.listed(inventory), now, timeout)
    journal = list(ledger.recent)
    tiers, limiter = tier_health(policy, inventory, journal, now), pacing(policy, inventory, journal)
    interval = limiter.interval or typical_gap(e.time for e in journal if e.action == "save" and not e.error)
    unseen, lineage = out_of_sight(policy, inventory), Lineage(inventory)

    # A node's tier may be down just because its drive is; a shared one is then likely a dead mount.
    rates = {
        tier.name: write_rate(tier, health, journal, interval)
        for tier, health in zip(policy.tiers, tiers, strict=True)
        if issubclass(tier.driver_type, PosixDriver)
        and not (tier.is_memory or is_out_of_sight(health, unseen))
        and (tier.per_node or not health.outage)
    }
    drives = examine_drives(
        map(policy.tier, rates),
        rates,
        find_tools(),
        (end - now).total_seconds() if end else None,
        min(timeout or _DRIVE_TIMEOUT, _DRIVE_TIMEOUT),
    )
    return Overview(
        policy=policy,
        time=now,
        inventory=inventory,
        ledger=ledger,
        latest=lineage.latest_healthy or lineage.latest,
        diverged=lineage.latest if lineage.latest and lineage.latest.diverged else None,
        lineage=lineage,
        losses=losses(policy, inventory, now),
        job=job_state(inventory),
        unseen=unseen,
        tiers=tiers,
        pacing=limiter,
        interval=interval,
        drives=drives,
    )
