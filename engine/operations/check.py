"""Tries out each tier as a job would use it, and leaves nothing behind."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tierctl.engine.storage.run import Run
from tierctl.errors import Corrupt, Error, TierError
from tierctl.policies.config.schema import Policy
from tierctl.tiers import layout
from tierctl.tiers.blocks import BLOCK, Block, Buffers, block_ranges
from tierctl.tiers.driver import Space, Stream
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import pipeline

_SMALL_FILE = 4096
_LARGE_FILE = 2 * BLOCK + _SMALL_FILE + 1
"""Several blocks, which go in parallel and by direct I/O or as parts, and an end that fills no page."""
_DOUBTFUL_CAPACITY = 1_000_000


@dataclass
class Probe:
    tier: str
    error: str | None = None
    space: Space | None = None
    warnings: list[str] = field(default_factory=list)


def probe(run: Run) -> list[Probe]:
    """Raises PolicyError if two tiers are one location."""
    probes = list(pipeline(partial(_probe, run), run.tiers.values(), len(run.tiers)))
    run.locations.check_all(found.tier for found in probes if not found.error)
    return probes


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
        found.space = tier.space()
        _round_trip(tier, settings.timeout, found.space)
        found.warnings += tier.watchdog.call(tier.driver.inspect)
    except Error as error:
        found.error = str(error)
    if settings.capacity and found.space and settings.capacity > found.space.total:
        found.warnings.append(f"its capacity is more than all the space at {tier.driver.path}")
    if settings.capacity and settings.capacity < _DOUBTFUL_CAPACITY:
        found.warnings.append(
            f"its capacity is only {settings.capacity} bytes; if {settings.capacity}GB is meant, add the unit"
        )
    return found


def _round_trip(tier: Tier, timeout: float, space: Space | None) -> None:
    """Writes a file as a manifest is written, and replaces it with one written as a part is.

    It works within the run's folder if there is one, whose permissions may be its own.
    """
    scratch = layout.temporary_name()
    folder = f"{tier.run}/{scratch}" if tier.list_folder() else scratch
    trial = Tier(tier.name, tier.driver, folder, timeout)
    # A running job may need the last room there is.
    is_tight = tier.driver.in_memory or (space is not None and space.free < 4 * _LARGE_FILE)
    small, large = (
        secrets.token_bytes(size) for size in (_SMALL_FILE, _SMALL_FILE if is_tight else _LARGE_FILE)
    )
    # A storage class with a minimum time would bill the file for months, and might freeze it.
    part = Stream(_blocks_of(large), len(large), bulk=not tier.driver.minimum_storage)
    try:
        for data, content in ((small, Stream.of(small)), (large, part)):
            trial.write("probe", content)
            names = [entry.name for entry in trial.list_folder()]
            if trial.read("probe", _LARGE_FILE) != data or names != ["probe"]:
                raise Corrupt(f'tier "{tier.name}" does not give back what was written to it')
        trial.delete("probe")
    finally:
        with suppress(TierError):
            trial.delete("probe")
            trial.tidy()


def _blocks_of(data: bytes) -> Iterator[Block]:
    """In aligned buffers, without which a write is never direct."""
    buffers = Buffers()
    for offset, size in block_ranges(0, len(data)):
        buffer = buffers.take(size)
        buffer[:] = memoryview(data)[offset : offset + size]
        yield Block.of(buffer)
