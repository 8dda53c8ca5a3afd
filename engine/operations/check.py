"""Tests each tier in the way that a job would use it, and leaves nothing behind."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from tierctl.engine.storage.run import Run
from tierctl.errors import Corrupt, Error, TierError
from tierctl.policies.config.schema import DEFAULT_WEIGHTS, Policy
from tierctl.tiers import layout
from tierctl.tiers.blocks import BLOCK, Block, Buffers, block_ranges
from tierctl.tiers.driver import Space, Stream
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import pipeline

_SMALL_FILE = 4096
_LARGE_FILE = 2 * BLOCK + _SMALL_FILE + 1
"""Several blocks, to test parallel, direct and multipart writes, and a last one that ends within a page."""
_SUSPICIOUS_CAPACITY = 1_000_000


@dataclass
class TierCheck:
    """The result of testing one tier."""

    tier: str
    error: str | None = None
    space: Space | None = None
    warnings: list[str] = field(default_factory=list)


def check_tiers(run: Run) -> list[TierCheck]:
    """Tests all tiers in parallel. Raises PolicyError if two of them are the same location."""
    results = list(pipeline(partial(_check_tier, run), run.tiers.values(), len(run.tiers)))
    run.locations.check_all(result.tier for result in results if not result.error)
    return results


def policy_warnings(policy: Policy) -> list[str]:
    """Returns warnings about a policy that is valid but probably not what the user meant."""
    filled = [tier for tier in policy.tiers if tier.promote != "manual"]
    found = []
    if all(tier.is_memory for tier in filled):
        found.append("checkpoints stay in memory only, so a reboot loses them; add a tier on a disk")
    elif all(tier.per_node for tier in filled):
        found.append("checkpoints stay on this node only, and are lost with it; add a shared or s3 tier")
    elif all(tier.per_node or tier.takes_only_weights for tier in filled):
        found.append(
            "only weights leave this node, so training cannot resume once it is lost; add a keep such as "
            "{last: 1} to a shared tier"
        )
    if policy.save.incremental and sum(not tier.is_memory for tier in filled) == 1:
        found.append(
            "all checkpoints share one base on one tier, so damage to it could not be repaired; add a tier"
        )
    if policy.weights != DEFAULT_WEIGHTS and not policy.keeps_weights:
        found.append("weights has no effect, since no tier has keep_weights")
    return found


def _check_tier(run: Run, tier: Tier) -> TierCheck:
    result = TierCheck(tier.name)
    settings = run.policy.tier(tier.name)
    try:
        tier.require_residency()
        result.space = tier.space()
        _round_trip(tier, settings.timeout, result.space)
        result.warnings += tier.watchdog.call(tier.driver.inspect)
    except Error as error:
        result.error = str(error)
    if capacity := settings.capacity:
        if result.space and capacity > result.space.total:
            result.warnings.append(f"its capacity is more than all the space at {tier.driver.path}")
        if capacity < _SUSPICIOUS_CAPACITY:
            result.warnings.append(f"its capacity is only {capacity} bytes; did you mean {capacity}GB?")
    return result


def _round_trip(tier: Tier, timeout: float, space: Space | None) -> None:
    """Writes and reads back a small file like a manifest, then replaces it with a large one like a part.

    It works inside the run's folder if that exists, because that folder may have its own permissions.
    """
    scratch = layout.temporary_name()
    folder = f"{tier.run}/{scratch}" if tier.list_folder() else scratch
    scratch_tier = Tier(tier.name, tier.driver, folder, timeout)
    # Keep the file small where a running job may need all the room that is left.
    is_short_of_room = tier.driver.in_memory or (space is not None and space.free < 4 * _LARGE_FILE)
    small = secrets.token_bytes(_SMALL_FILE)
    large = secrets.token_bytes(_SMALL_FILE if is_short_of_room else _LARGE_FILE)
    # Avoid a storage class with a minimum time, which bills for months and may freeze the file.
    part = Stream(_blocks_of(large), len(large), bulk=not tier.driver.minimum_storage)
    try:
        for data, content in ((small, Stream.of(small)), (large, part)):
            scratch_tier.write("probe", content)
            names = [entry.name for entry in scratch_tier.list_folder()]
            if scratch_tier.read("probe", _LARGE_FILE) != data or names != ["probe"]:
                raise Corrupt(f'tier "{tier.name}" returned other data than was written to it')
        scratch_tier.delete("probe")
    finally:
        with ignoring(TierError, doing="deleting the test file of a check"):
            scratch_tier.delete("probe")
            scratch_tier.tidy()


def _blocks_of(data: bytes) -> Iterator[Block]:
    """Copies the data into aligned buffers, which direct I/O needs."""
    buffers = Buffers()
    for offset, size in block_ranges(0, len(data)):
        buffer = buffers.take(size)
        buffer[:] = memoryview(data)[offset : offset + size]
        yield Block.of(buffer)
