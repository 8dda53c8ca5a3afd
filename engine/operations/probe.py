"""Tries out each tier as a job would use it, and leaves nothing behind."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tierctl.engine.run import Run
from tierctl.errors import Corrupt, Error, TierError
from tierctl.policies.schema import Policy
from tierctl.tiers import layout
from tierctl.tiers.driver import Space
from tierctl.tiers.threads import pipeline
from tierctl.tiers.tier import Tier


@dataclass
class Probe:
    tier: str
    error: str | None = None
    space: Space | None = None
    warnings: list[str] = field(default_factory=list)


def probe(run: Run) -> list[Probe]:
    return list(pipeline(partial(_probe, run), run.tiers.values(), len(run.tiers)))


def advice(policy: Policy) -> list[str]:
    """What is allowed, but rarely meant."""
    filled = [tier for tier in policy.tiers if tier.promote != "manual"]
    if all(tier.is_memory for tier in filled):
        return ["checkpoints stay in memory only, so a reboot loses them; add a tier on a disk"]
    if all(tier.per_node for tier in filled):
        return ["checkpoints stay on this node only, and are lost with it; add a shared or s3 tier"]
    return []


def _probe(run: Run, tier: Tier) -> Probe:
    found, settings = Probe(tier.name), run.policy.tier(tier.name)
    try:
        tier.require_residency()
        _round_trip(tier, settings.timeout)
        found.space = tier.space()
        found.warnings += tier.watchdog.call(tier.driver.inspect)
    except Error as error:
        found.error = str(error)
    if settings.capacity and found.space and settings.capacity > found.space.total:
        found.warnings.append(f"its capacity is more than all the space at {tier.driver.path}")
    return found


def _round_trip(tier: Tier, timeout: float) -> None:
    """Within the run's folder if there is one, whose permissions may be its own."""
    scratch = layout.temporary_name()
    folder = f"{tier.run}/{scratch}" if tier.list_folder() else scratch
    trial = Tier(tier.name, tier.driver, folder, timeout)
    data = secrets.token_bytes(4096)
    try:
        trial.write("probe", data)
        if trial.read("probe") != data or [entry.name for entry in trial.list_folder()] != ["probe"]:
            raise Corrupt(f'tier "{tier.name}" does not give back what was written to it')
        trial.delete("probe")
    finally:
        with suppress(TierError):
            trial.delete("probe")
            trial.tidy()
