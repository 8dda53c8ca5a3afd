"""Measures a tier through its driver and the verified reader, beside a running job if there is one."""

import os
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
from tierctl.policies.planning.planner import room_on
from tierctl.tiers import layout
from tierctl.tiers.blocks import BLOCK, Block, Buffers, block_ranges
from tierctl.tiers.driver import Stream
from tierctl.tiers.format.manifest import Digest, File, Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier

_SHARE_OF_ROOM = 0.25
_DISTINCT_BLOCKS = 8
_SMALL_FILES = 5


@dataclass
class BenchResult:
    """Rates are in bytes a second."""

    name: str
    bytes: int | None = None
    write_rate: float | None = None
    read_rate: float | None = None
    seal_seconds: float | None = None
    """To store one small file durably."""
    total: int | None = None
    """The size of the file system."""
    error: str | None = None


def gauge(run: Run, tier: Tier, most: int, meter: Meter) -> BenchResult:
    """With at most that many bytes, and a quarter of the tier's room."""
    found = BenchResult(tier.name)
    try:
        if (listing := run.listing(tier.name)).error:
            raise listing.error
        room = room_on(run.policy.tier(tier.name), Inventory({tier.name: listing}))
        if not (size := int(min(most, _SHARE_OF_ROOM * room))):
            raise Full(f'tier "{tier.name}" has only {format_size(room)} free')
        found.bytes, found.total = size, listing.space.total if listing.space else None
        with _scratch(tier) as id, meter(f"measuring {tier.name}", 2 * size) as progress:
            file, blocks = _noise(size)
            # A cold storage class would bill its minimum time, and could not be read back.
            stream = Stream(RateLimiter(None, progress)(blocks), size, bulk=not tier.driver.minimum_storage)
            found.write_rate = size / _timed(partial(tier.write, f"{id}/{file.name}", stream))
            found.read_rate = size / _timed(partial(_read, tier, id, file, RateLimiter(None, progress)))
            names = (f"{id}/{layout.record_name(number)}" for number in range(_SMALL_FILES))
            found.seal_seconds = statistics.median(_timed(partial(tier.write, n, b"{}")) for n in names)
    except Error as error:
        found.error = str(error)
    return found


@contextmanager
def _scratch(tier: Tier) -> Iterator[str]:
    """Should this process be killed, the folder goes as any unsealed copy does."""

    def quietly(call: Callable[[], None]) -> None:
        with suppress(TierError):
            call()

    id = layout.scratch_id(secrets.token_hex(4))
    with ExitStack() as stack:
        if not tier.list_folder():
            stack.callback(quietly, tier.tidy)
        stack.enter_context(tier.writing(id))
        stack.callback(quietly, partial(tier.erase, id))
        yield id


def _noise(size: int) -> tuple[File, list[Block]]:
    """Random, so that no file system compresses it; and made beforehand, so that only the tier is timed."""
    buffers, patterns, blocks, checksums = Buffers(), [], [], []
    for _ in range(min(_DISTINCT_BLOCKS, -(-size // BLOCK))):
        patterns.append(buffers.take(BLOCK))
        patterns[-1][:] = os.urandom(BLOCK)
    for number, (_, length) in enumerate(block_ranges(0, size)):
        data = patterns[number % len(patterns)][:length]
        checksums += (own := chunk_checksums(data))
        blocks.append(Block.from_chunks(data, own))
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
