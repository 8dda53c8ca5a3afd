"""Formats a `RunStatus` in Prometheus's text format. An unknown value is left out, never reported as 0."""

from collections.abc import Container, Iterable
from datetime import datetime
from functools import partial

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from tierctl.engine.operations.components import bytes_without_base, damaged_copies
from tierctl.engine.operations.drives import Drive
from tierctl.engine.operations.health import TierHealth
from tierctl.engine.operations.status import RunStatus
from tierctl.tiers import layout
from tierctl.tiers.drivers.smart import WARNINGS
from tierctl.tiers.format.leases import node_name
from tierctl.tools import render

HELP = {
    "status_timestamp_seconds": "When these metrics were collected.",
    "job_state": "1 for the state of the newest job.",
    "job_failures": "The number of the run's jobs that have failed.",
    "mtbf_seconds": "The mean time between the failures of the run's jobs.",
    "latest_step": "The step of the latest visible checkpoint; a diverged one only if there is no other.",
    "latest_timestamp_seconds": "When the latest checkpoint was saved.",
    "latest_bytes": "The size of the latest checkpoint.",
    "diverged": "Whether a parameter holds a NaN or an infinity in the newest checkpoint.",
    "lost_checkpoints": "Checkpoints lost to eviction that another tier's rules would still keep.",
    "unseen_checkpoints": "Checkpoints that a job could not see when it started.",
    "last_save_timestamp_seconds": "When the last save was made, even if its copies are not visible.",
    "last_save_stall_seconds": "How long the last save stalled the slowest rank.",
    "save_cost_seconds": "The typical stall of the recent saves.",
    "save_drain_seconds": "The typical time for a save to reach the tiers that take every checkpoint.",
    "save_interval_seconds": "The time between saves; measured, if the policy counts in steps.",
    "saves_total": "The saves that were sealed.",
    "failed_saves_total": "The saves that were sealed on no tier.",
    "save_stall_seconds_total": "How long saves have stalled training.",
    "copies_total": "The copies that the whole run has made on the tier.",
    "copied_bytes_total": "The size of the copies made, before compression.",
    "copy_seconds_total": "The time that the copies took.",
    "errors_total": "The failures of the whole run on the tier.",
    "last_error_timestamp_seconds": "When the tier last failed.",
    "drill_timestamp_seconds": "When the last drill ended. A drill of the training script has no tier.",
    "drill_duration_seconds": "How long the last drill took.",
    "drill_success": "Whether the last drill passed.",
    "rto_seconds": "How long the policy allows for a restore from the tier.",
    "tier_info": "The tier's settings, as labels.",
    "tier_up": "Whether this node could list the tier.",
    "tier_copies": "The sealed copies on the tier.",
    "tier_weights_only_copies": "The checkpoints of which the tier has only the weights.",
    "tier_damaged_copies": "The copies with known bad bytes, a missing component or an unreadable manifest.",
    "tier_pending_copies": "The copies that the policy wants on the tier and that are not made yet.",
    "tier_used_bytes": "The space that the run's copies use.",
    "tier_capacity_bytes": "The capacity that the policy gives the tier.",
    "tier_free_bytes": "The free space of the tier's file system or quota.",
    "tier_size_bytes": "The size of the tier's file system or quota.",
    "tier_newest_step": "The step of the newest healthy live copy on the tier.",
    "tier_newest_timestamp_seconds": "When the checkpoint of the tier's newest copy was saved.",
    "tier_newest_bytes": "The space that the tier's newest copy uses, without a shared base.",
    "tier_newest_weights_timestamp_seconds": "When its newest copy was saved, if that is only weights.",
    "tier_lag_seconds": "How much older the tier's newest copy is than the latest visible checkpoint.",
    "drive_info": "1 for each tier that is stored on the drive.",
    "drive_up": "Whether the drive's SMART log could be read.",
    "drive_wear_ratio": "The fraction of the drive's rated life that is used.",
    "drive_projected_wear_ratio": "The wear at the end of the run, if only this run writes.",
    "drive_life_left_seconds": "The time until this run would use up the rated life.",
    "drive_run_bytes_per_second": "How fast this run writes to the drive, on average.",
    "drive_spare_ratio": "The fraction of the drive's spare blocks that is left.",
    "drive_spare_threshold_ratio": "The fraction of spare blocks below which the drive warns.",
    "drive_temperature_celsius": "The drive's temperature.",
    "drive_warning": "Whether the drive reports this critical warning.",
    "drive_written_bytes_total": "The bytes ever written to the drive.",
    "drive_media_errors_total": "The errors that the drive could not correct.",
}


class _Samples(Collector):
    """Collects samples, and gives each the labels `run` and `node`."""

    def __init__(self, run: str) -> None:
        self._common_labels = {"run": run, "node": node_name()}
        self._families: dict[str, Metric] = {}

    def add(self, labels: dict[str, str], /, **values: float | datetime | None) -> None:
        """Adds a sample for each value that is not None. The keyword is its name in `HELP`."""
        escaped = {label: render.plain(text) for label, text in (self._common_labels | labels).items()}
        for name, value in values.items():
            if value is not None:
                number = value.timestamp() if isinstance(value, datetime) else value
                self._family(name).add_sample(f"tierctl_{name}", escaped, number)

    def collect(self) -> Iterable[Metric]:
        return (self._families[name] for name in HELP if name in self._families)

    def _family(self, name: str) -> Metric:
        kind = "counter" if name.endswith("_total") else "gauge"
        family = Metric(f"tierctl_{name.removesuffix('_total')}", HELP[name], kind)
        return self._families.setdefault(name, family)


def metrics_text(status: RunStatus, tried: Container[str]) -> str:
    """Returns all metrics as text. `tried` names the tiers that this node has tried to list."""
    samples = _Samples(status.policy.run)
    _add_run(samples, status)
    _add_drill(samples, status, None)
    for tier in status.tiers:
        _add_history(samples, status, tier)
        _add_drill(samples, status, tier.name)
        if not tier.is_hidden:
            _add_tier(samples, status, tier, tier.name in tried)
    for drive in status.drives:
        _add_drive(samples, drive)
    return generate_latest(samples).decode()


def _add_run(samples: _Samples, status: RunStatus) -> None:
    latest, save, stats = status.latest, status.last_save, status.saves
    save_times = [each.time for each in (latest, status.diverged, save) if each]
    samples.add(
        {},
        status_timestamp_seconds=status.time,
        last_save_timestamp_seconds=max(save_times, default=None),
        last_save_stall_seconds=save.stall if save else None,
        save_cost_seconds=stats.cost,
        save_drain_seconds=stats.drain,
        save_interval_seconds=status.interval,
        diverged=status.diverged is not None if latest else None,
        lost_checkpoints=len(status.losses),
        unseen_checkpoints=len(status.lineage.unseen),
    )
    if status.job:
        samples.add({"state": status.job}, job_state=1)
        samples.add({}, job_failures=stats.failures, mtbf_seconds=stats.mtbf_seen)
    if latest:
        samples.add({}, latest_step=latest.step, latest_bytes=latest.bytes)
        samples.add({}, latest_timestamp_seconds=latest.time)
    if status.counters.is_complete:
        totals = status.counters.of("")
        samples.add({}, saves_total=totals.saves, failed_saves_total=totals.failed_saves)
        samples.add({}, save_stall_seconds_total=totals.stall)


def _add_history(samples: _Samples, status: RunStatus, tier: TierHealth) -> None:
    """Adds the metrics of a tier that come from the journal and the policy, and so are known on any node."""
    add = partial(samples.add, {"tier": tier.name})
    add(last_error_timestamp_seconds=tier.last_error.time if tier.last_error else None)
    add(rto_seconds=status.policy.rto_of(status.policy.tier(tier.name)))
    if status.counters.is_complete:
        totals = status.counters.of(tier.name)
        add(copies_total=totals.copies, copied_bytes_total=totals.bytes, copy_seconds_total=totals.seconds)
        add(errors_total=totals.errors)


def _add_drill(samples: _Samples, status: RunStatus, tier: str | None) -> None:
    if drill := status.last_drill(tier):
        add = partial(samples.add, {"tier": tier} if tier else {})
        add(drill_timestamp_seconds=drill.time, drill_duration_seconds=drill.seconds)
        add(drill_success=not drill.error)


def _add_tier(samples: _Samples, status: RunStatus, tier: TierHealth, was_tried: bool) -> None:
    settings, listing = status.policy.tier(tier.name), status.inventory[tier.name]
    labels = {"tier": tier.name, "scope": "node" if settings.per_node else "shared"}
    access = str(settings.training_access).lower()
    info = {"driver": settings.driver, "promote": settings.promote, "training_access": access}
    samples.add(labels | info, tier_info=1)
    add = partial(samples.add, labels)
    add(tier_up=not tier.outage if was_tried else None, tier_capacity_bytes=settings.capacity)
    # The home tier has receipts for the copies on a tier that training cannot reach.
    has_receipts = not settings.training_access and not status.inventory[status.policy.home.name].error
    if not tier.outage or has_receipts:
        add(tier_copies=tier.copies, tier_used_bytes=tier.bytes, tier_pending_copies=tier.pending)
        add(
            tier_weights_only_copies=tier.weights_only if settings.keep_weights or tier.weights_only else None
        )
    if not tier.outage:
        damaged = [
            *(copy.id for copy in damaged_copies(status.inventory, tier.name)),
            *listing.with_weights.unreadable,
        ]
        add(tier_damaged_copies=len(set(map(layout.checkpoint_of, damaged))))
    if tier.space:
        add(tier_free_bytes=tier.space.free, tier_size_bytes=tier.space.total)
    if tier.newest_weights:
        add(tier_newest_weights_timestamp_seconds=tier.newest_weights.time)
    if tier.newest:
        add(tier_newest_step=tier.newest.step, tier_newest_bytes=bytes_without_base(tier.newest))
        add(tier_newest_timestamp_seconds=tier.newest.time, tier_lag_seconds=tier.lag)


def _add_drive(samples: _Samples, drive: Drive) -> None:
    labels, smart = {"drive": drive.name}, drive.smart
    for tier in drive.tiers:
        samples.add(labels | {"tier": tier}, drive_info=1)
    samples.add(labels, drive_up=smart is not None, drive_run_bytes_per_second=drive.rate)
    if not smart:
        return
    samples.add(
        labels,
        drive_wear_ratio=smart.wear,
        drive_projected_wear_ratio=drive.projected_wear,
        drive_life_left_seconds=drive.life_left,
        drive_spare_ratio=smart.spare,
        drive_spare_threshold_ratio=smart.spare_threshold,
        drive_temperature_celsius=smart.celsius,
        drive_written_bytes_total=smart.written_bytes,
        drive_media_errors_total=smart.media_errors,
    )
    for warning in WARNINGS:
        samples.add(labels | {"warning": warning}, drive_warning=warning in smart.warnings)
