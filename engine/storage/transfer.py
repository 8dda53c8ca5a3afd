"""Copies a checkpoint from a reader to a tier, at a limited rate."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator

from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.reader import Reader
from tierctl.tiers.blocks import Block
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.tier import Tier

Progress = Callable[[int], None]
"""Called with the size of each block that has been transferred."""


class RateLimiter:
    """Limits a flow of blocks to `rate` bytes a second, across threads, and reports their sizes."""

    def __init__(self, rate: float | None = None, progress: Progress | None = None) -> None:
        self._rate = rate
        self._progress = progress
        self._lock = threading.Lock()
        self._free_at = time.monotonic()

    def __call__(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            if self._rate:
                with self._lock:
                    # Up to 0.1 s of idle time is credited, for the time that reading the block took.
                    self._free_at = max(self._free_at, time.monotonic() - 0.1) + len(block.data) / self._rate
                    delay = self._free_at - time.monotonic()
                time.sleep(max(0, delay))
            if self._progress:
                self._progress(len(block.data))
            yield block


def transfer(
    reader: Reader, to: Tier, limiter: RateLimiter, *, read_back: bool = False, rewrite: bool = False
) -> Manifest:
    """Copy the reader's checkpoint to a tier and seal it. An existing copy is repaired if it is damaged.

    If the reader's manifest is one node's share, so is the copy. `rewrite` says that the existing copy is
    damaged. With `read_back`, files that the store did not verify are read and checked before sealing.
    """
    with CopyWriter.of(to, reader.checkpoint, read_back=read_back) as writer:
        sealed = writer.resume(suspect=rewrite)
        if sealed and not writer.is_suspect:
            return sealed
        for part in (sealed or reader.checkpoint).parts_here:
            writer.write_part(part, reader, limiter)
        share = sealed if sealed and sealed.is_share else None
        copy = share or writer.files.manifest(reader.checkpoint, writer.saved, writer.stored)
        writer.seal(copy)
        if writer.is_suspect:
            to.clear_damage(copy)
        return copy


def read_all(reader: Reader, limiter: RateLimiter) -> None:
    """Read every file of the reader's checkpoint, which verifies its checksums."""
    for record in reader.records():
        for file in reader.checkpoint.files_of(record):
            for _ in limiter(reader.blocks(file)):
                pass
