"""Measures a tier's speed through its driver and the verifying reader. It is safe while a job is running."""

import os
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial

from tierctl._native import chunk_checksums
from tierctl.engine.mover.executor import Meter
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Error, Full, TierError
from tierctl.policies.config.units import format_size
from tierctl.policies.planning.room import room_in
from tierctl.tiers import layout
from tierctl.tiers.blocks import BLOCK, Block, Buffers, block_ranges
from tierctl.tiers.driver import Stream
from tierctl.tiers.format.manifest import Digest, File, Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring

_MAX_FRACTION_OF_ROOM = 0.25
_DISTINCT_BLOCKS = 8
_SMALL_FILES = 5


@dataclass
class BenchResult:
    """The measurements of one tier. Rates are in bytes a second."""

    name: str
    bytes: int | None = None
    write_rate: float | None = None
    read_rate: float | None = None
    seal_seconds: float | None = None
    """The time to store one small file durably."""
    total: int | None = None
    """The size of the file system."""
    error: str | None = None


def measure(run: Run, tier: Tier, max_bytes: int, meter: Meter) -> BenchResult:
    """Writes and reads back one file of at most `max_bytes`, and at most a quarter of the tier's room."""
    result = BenchResult(tier.name)
    try:
        if (listing := run.listing(tier.name)).error:
            raise listing.error
        room = room_in(run.policy.tier(tier.name), listing)
        if not (size := int(min(max_bytes, _MAX_FRACTION_OF_ROOM * room))):
            raise Full(f'tier "{tier.name}" has only {format_size(room)} free')
        result.bytes = size
        result.total = listing.space.total if listing.space else None
        with _scratch(tier) as id, meter(f"measuring {tier.name}", 2 * size) as progress:
            file, blocks = _random_file(size)
            # Avoid a cold storage class, which bills for a minimum time and cannot be read back.
            stream = Stream(RateLimiter(None, progress)(blocks), size, bulk=not tier.driver.minimum_storage)
            result.write_rate = size / _timed(partial(tier.write, f"{id}/{file.name}", stream))
            result.read_rate = size / _timed(partial(_read, tier, id, file, RateLimiter(None, progress)))
            names = (f"{id}/{layout.record_name(number)}" for number in range(_SMALL_FILES))
            result.seal_seconds = statistics.median(_timed(partial(tier.write, n, b"{}")) for n in names)
    except Error as error:
        result.error = str(error)
    return result


@contextmanager
def _scratch(tier: Tier) -> Iterator[str]:
    """Yields the id of a temporary copy. After a kill, the copy is deleted like any unsealed copy."""
    id = layout.scratch_id(secrets.token_hex(4))
    was_empty = not tier.list_folder()
    try:
        with tier.writing(id):
            try:
                yield id
            finally:
                with ignoring(TierError, doing="deleting the files of a benchmark"):
                    tier.erase(id)
    finally:
        if was_empty:
            with ignoring(TierError, doing="removing the empty folders of a benchmark"):
                tier.tidy()


def _random_file(size: int) -> tuple[File, list[Block]]:
    """Generates a file's incompressible data in advance, so that only the tier is timed."""
    buffers = Buffers()
    patterns, blocks, checksums = [], [], []
    for _ in range(min(_DISTINCT_BLOCKS, -(-size // BLOCK))):
        patterns.append(buffers.take(BLOCK))
        patterns[-1][:] = os.urandom(BLOCK)
    for number, (_, length) in enumerate(block_ranges(0, size)):
        data = patterns[number % len(patterns)][:length]
        block_checksums = chunk_checksums(data)
        checksums += block_checksums
        blocks.append(Block.from_chunks(data, block_checksums))
    return File(name=layout.tensors_name(0), size=size, checksums=checksums), blocks


def _read(tier: Tier, id: str, file: File, limiter: RateLimiter) -> None:
    now = datetime.now(timezone.utc)
    copy = Manifest(run=tier.run, id=id, step=0, time=now, bytes=file.size, parts=(Digest(0, 0),))
    with Reader(copy, [tier], unsealed=True) as reader:
        for _ in limiter(reader.blocks(file)):
            pass


def _timed(call: Callable[[], None]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
