"""Gathers everything that `tierctl status` reports about a run, as this node sees it."""

from dataclasses import dataclass
from datetime import datetime, timezone

from tierctl.engine.operations.counters import Counters
from tierctl.engine.operations.drives import Drive, examine_drives, write_rate
from tierctl.engine.operations.health import TierHealth, job_state, tier_health
from tierctl.engine.operations.save_stats import SaveStats, save_stats
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.visibility import HiddenTiers, hidden_tiers, jobs_ran_only_elsewhere
from tierctl.policies.capacity.wear import typical_gap
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.eviction import Loss, losses
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Start
from tierctl.tiers.inventory import Inventory

_DRIVE_TIMEOUT = 10.0


@dataclass(frozen=True)
class RunStatus:
    """The state of a run at one time."""

    policy: Policy
    time: datetime
    inventory: Inventory
    counters: Counters
    latest: Manifest | None
    """The checkpoint that a restore would take. It is a diverged one only if there is no other."""
    diverged: Manifest | None
    """The newest checkpoint, if it diverged."""
    lineage: Lineage
    losses: list[Loss]
    job: str | None
    """The state of the newest job."""
    hidden: HiddenTiers | None
    """The tiers and nodes that are not visible from this node."""
    tiers: list[TierHealth]
    saves: SaveStats
    interval: float | None
    """The seconds between saves. It is measured if the policy counts in steps."""
    drives: list[Drive]

    @property
    def last_save(self) -> Event | None:
        return next((e for e in reversed(self.counters.recent) if e.action == "save" and not e.error), None)

    def last_drill(self, tier: str | None) -> Event | None:
        """Returns the last drill of that tier, or for None the last drill of the user's script."""
        return next(
            (e for e in reversed(self.counters.recent) if (e.action, e.tier) == ("drill", tier)), None
        )


def list_for_metrics(run: Run, timeout: float | None) -> tuple[Run, Inventory]:
    """Lists the tiers. On a node of the run's jobs, it does not contact those without `training_access`.

    Returns the run to use from then on, and the inventory. On such a node, the run has only training tiers.
    """
    inventory = run.list_tiers(timeout, [tier.name for tier in run.policy.training_tiers])
    restricted = [tier.name for tier in run.policy.tiers if not tier.training_access]
    has_trained = any(start.by == "job" for start in inventory.marks.of(Start))
    if restricted and has_trained and not jobs_ran_only_elsewhere(inventory):
        return Run(run.policy, training=True), inventory
    rest = run.list_tiers(timeout, restricted)
    return run, Inventory({**inventory.listings, **{name: rest[name] for name in restricted}})


def run_status(
    run: Run, inventory: Inventory, counters: Counters, end: datetime | None, timeout: float | None
) -> RunStatus:
    """Gathers the status.

    `end` is when the run will end. `timeout` is for reading the journal, and again for the drives.
    """
    policy, now = run.policy, datetime.now(timezone.utc)
    counters = counters.updated(run, run.listed(inventory), now, timeout)
    journal = list(counters.recent)
    tiers = tier_health(policy, inventory, journal, now)
    saves = save_stats(policy, inventory, journal)
    interval = saves.interval or typical_gap(e.time for e in journal if e.action == "save" and not e.error)
    lineage = Lineage(inventory)

    # A node's tier may be down because its drive failed, so that drive is still examined. A shared tier that
    # is down is probably a dead mount, which must not be touched.
    rates = {
        tier.name: write_rate(tier, health, journal, interval)
        for tier, health in zip(policy.tiers, tiers, strict=True)
        if issubclass(tier.driver_type, PosixDriver)
        and not (tier.is_memory or health.is_hidden)
        and (tier.per_node or not health.outage)
    }
    seconds_left = (end - now).total_seconds() if end else None
    return RunStatus(
        policy=policy,
        time=now,
        inventory=inventory,
        counters=counters,
        latest=lineage.latest_healthy or lineage.latest,
        diverged=lineage.latest if lineage.latest and lineage.latest.diverged else None,
        lineage=lineage,
        losses=losses(policy, inventory, now),
        job=job_state(inventory),
        hidden=hidden_tiers(policy, inventory),
        tiers=tiers,
        saves=saves,
        interval=interval,
        drives=examine_drives(policy, rates, seconds_left, min(timeout or _DRIVE_TIMEOUT, _DRIVE_TIMEOUT)),
    )
