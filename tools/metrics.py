"""A run's overview in Prometheus's text format. What is not known is left out, and never given as 0."""

from collections.abc import Iterable
from datetime import datetime

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from tierctl.engine.operations.drives import Drive
from tierctl.engine.operations.health import TierHealth, is_out_of_sight
from tierctl.engine.operations.status import Overview
from tierctl.tiers.drivers.smart import WARNINGS
from tierctl.tiers.format.leases import node_name
from tierctl.tools import render

HELP = {
    "status_timestamp_seconds": "When these metrics were taken.",
    "job_state": "1 for the state of the newest job.",
    "job_failures": "The jobs of the run that have failed.",
    "mtbf_seconds": "The mean time between those failures.",
    "latest_step": "The step of the latest checkpoint in sight; a diverged one only if there is no other.",
    "latest_timestamp_seconds": "When that checkpoint was saved.",
    "latest_bytes": "Its size.",
    "diverged": "Whether a parameter holds a NaN or an infinity in the newest checkpoint.",
    "lost_checkpoints": "Those that a full tier gave up, and that another tier's rules would still keep.",
    "unseen_checkpoints": "Those that a job could not see when it went on without them.",
    "last_save_timestamp_seconds": "When the last save was made, even if its copies are out of sight.",
    "last_save_stall_seconds": "For how long it held up the slowest rank.",
    "save_cost_seconds": "The typical stall of the recent saves.",
    "save_drain_seconds": "From a save's return until the tiers that take every checkpoint had it.",
    "save_interval_seconds": "The time between saves; measured, if the policy counts in steps.",
    "saves_total": "The saves that were sealed.",
    "failed_saves_total": "The saves that were sealed on no tier.",
    "save_stall_seconds_total": "For how long saves have held up training.",
    "copies_total": "The copies that the whole run has made on the tier.",
    "copied_bytes_total": "Their size, before compression.",
    "copy_seconds_total": "The time that they took.",
    "errors_total": "The failures that the whole run has met on the tier.",
    "last_error_timestamp_seconds": "When the tier last failed.",
    "drill_timestamp_seconds": "When the last drill of the tier ended; without a tier, that of the script.",
    "drill_duration_seconds": "How long it took.",
    "drill_success": "Whether it passed.",
    "rto_seconds": "How long the policy allows for a restore from the tier.",
    "tier_info": "What the policy says of the tier.",
    "tier_up": "Whether this node could list the tier.",
    "tier_copies": "The sealed copies on the tier.",
    "tier_damaged_copies": "The copies with known bad bytes or an unreadable manifest.",
    "tier_pending_copies": "The copies that the policy wants on the tier and that are not made yet.",
    "tier_used_bytes": "What the run's copies take up.",
    "tier_capacity_bytes": "The capacity that the policy gives the tier.",
    "tier_free_bytes": "The free space of its file system or quota.",
    "tier_size_bytes": "The size of its file system or quota.",
    "tier_newest_step": "The step of the newest healthy live copy on the tier.",
    "tier_newest_timestamp_seconds": "When that copy's checkpoint was saved.",
    "tier_newest_bytes": "What that copy takes up.",
    "tier_lag_seconds": "By how much it is older than the latest checkpoint in sight.",
    "drive_info": "1 for each tier that lies on the drive.",
    "drive_up": "Whether the drive's SMART log could be read.",
    "drive_wear_ratio": "The share of the drive's rated life that is used.",
    "drive_projected_wear_ratio": "The same at the end of the run, if only this run writes.",
    "drive_life_left_seconds": "The time until this run would use up the rated life.",
    "drive_run_bytes_per_second": "How fast this run writes to the drive, on average.",
    "drive_spare_ratio": "The share of the drive's spare blocks that is left.",
    "drive_spare_threshold_ratio": "The share below which the drive warns.",
    "drive_temperature_celsius": "The drive's temperature.",
    "drive_warning": "Whether the drive gives that critical warning.",
    "drive_written_bytes_total": "All that was ever written to the drive.",
    "drive_media_errors_total": "The errors that the drive could not correct.",
}


class _Samples(Collector):
    def __init__(self, run: str) -> None:
        self._own = {"run": run, "node": node_name()}
        self._families: dict[str, Metric] = {}

    def add(self, labels: dict[str, str], /, **values: float | datetime | None) -> None:
        spelled = {label: render.plain(text) for label, text in (self._own | labels).items()}
        for name, value in values.items():
            if value is not None:
                number = value.timestamp() if isinstance(value, datetime) else value
                self._family(name).add_sample(f"tierctl_{name}", spelled, number)

    def collect(self) -> Iterable[Metric]:
        return (self._families[name] for name in HELP if name in self._families)

    def _family(self, name: str) -> Metric:
        kind = "counter" if name.endswith("_total") else "gauge"
        return self._families.setdefault(
            name, Metric(f"tierctl_{name.removesuffix('_total')}", HELP[name], kind)
        )


def metrics_text(view: Overview, tried: Iterable[str]) -> str:
    """`tried` are the tiers that this node has tried to list."""
    samples, tried = _Samples(view.policy.run), set(tried)
    _add_run(samples, view)
    _add_drill(samples, view, None)
    for tier in view.tiers:
        _add_history(samples, view, tier)
        _add_drill(samples, view, tier.name)
        if not is_out_of_sight(tier, view.unseen):
            _add_tier(samples, view, tier, tier.name in tried)
    for drive in view.drives:
        _add_drive(samples, drive)
    registry = CollectorRegistry()
    registry.register(samples)
    return generate_latest(registry).decode()


def _add_run(samples: _Samples, view: Overview) -> None:
    latest, save, limiter = view.latest, view.last_save, view.pacing
    samples.add(
        {},
        status_timestamp_seconds=view.time,
        last_save_timestamp_seconds=max(
            (each.time for each in (latest, view.diverged, save) if each), default=None
        ),
        last_save_stall_seconds=save.stall if save else None,
        save_cost_seconds=limiter.cost,
        save_drain_seconds=limiter.drain,
        save_interval_seconds=view.interval,
        diverged=view.diverged is not None if latest else None,
        lost_checkpoints=len(view.losses),
        unseen_checkpoints=len(view.lineage.unseen),
    )
    if view.job:
        samples.add({"state": view.job}, job_state=1)
        samples.add({}, job_failures=limiter.failures, mtbf_seconds=limiter.mtbf_seen)
    if latest:
        samples.add(
            {}, latest_step=latest.step, latest_timestamp_seconds=latest.time, latest_bytes=latest.bytes
        )
    if view.ledger.is_complete:
        totals = view.ledger.of("")
        samples.add(
            {},
            saves_total=totals.saves,
            failed_saves_total=totals.failed_saves,
            save_stall_seconds_total=totals.stall,
        )


def _add_history(samples: _Samples, view: Overview, tier: TierHealth) -> None:
    labels, totals = {"tier": tier.name}, view.ledger.of(tier.name)
    samples.add(
        labels,
        last_error_timestamp_seconds=tier.last_error.time if tier.last_error else None,
        rto_seconds=view.policy.rto_of(view.policy.tier(tier.name)),
    )
    if view.ledger.is_complete:
        samples.add(
            labels,
            copies_total=totals.copies,
            copied_bytes_total=totals.bytes,
            copy_seconds_total=totals.seconds,
            errors_total=totals.errors,
        )


def _add_drill(samples: _Samples, view: Overview, tier: str | None) -> None:
    if drill := view.last_drill(tier):
        samples.add(
            {"tier": tier} if tier else {},
            drill_timestamp_seconds=drill.time,
            drill_duration_seconds=drill.seconds,
            drill_success=not drill.error,
        )


def _add_tier(samples: _Samples, view: Overview, tier: TierHealth, was_tried: bool) -> None:
    settings, listing = view.policy.tier(tier.name), view.inventory[tier.name]
    labels = {"tier": tier.name, "scope": "node" if settings.per_node else "shared"}
    access = str(settings.training_access).lower()
    samples.add(
        labels | {"driver": settings.driver, "promote": settings.promote, "training_access": access},
        tier_info=1,
    )
    samples.add(labels, tier_up=not tier.outage if was_tried else None, tier_capacity_bytes=settings.capacity)
    has_receipts = not settings.training_access and not view.inventory[view.policy.home.name].error
    if not tier.outage or has_receipts:
        samples.add(
            labels, tier_copies=tier.copies, tier_used_bytes=tier.bytes, tier_pending_copies=tier.pending
        )
    if not tier.outage:
        samples.add(labels, tier_damaged_copies=len({*listing.damaged, *listing.unreadable}))
    if tier.space:
        samples.add(labels, tier_free_bytes=tier.space.free, tier_size_bytes=tier.space.total)
    if tier.newest:
        samples.add(
            labels,
            tier_newest_step=tier.newest.step,
            tier_newest_timestamp_seconds=tier.newest.time,
            tier_newest_bytes=tier.newest.footprint,
            tier_lag_seconds=tier.lag,
        )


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
