"""The one way to make a copy: checked bytes first, and the manifest last."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from tierctl.engine.reader import Reader
from tierctl.errors import Corrupt, TierError, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block
from tierctl.tiers.driver import Stream
from tierctl.tiers.manifest import File, Manifest
from tierctl.tiers.threads import for_each
from tierctl.tiers.tier import Tier

Progress = Callable[[int], None]
"""Told of each further count of bytes."""


class Pace:
    """Holds a flow of blocks to so many bytes a second, and reports it."""

    def __init__(self, rate: float | None = None, progress: Progress | None = None) -> None:
        self._rate = rate
        self._progress = progress
        self._lock = threading.Lock()
        self._free_at = time.monotonic()

    def __call__(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            if self._rate:
                with self._lock:
                    # A little credit makes up for the time that reading the block took.
                    self._free_at = max(self._free_at, time.monotonic() - 0.1) + len(block.data) / self._rate
                    delay = self._free_at - time.monotonic()
                time.sleep(max(0, delay))
            if self._progress:
                self._progress(len(block.data))
            yield block


def transfer(
    reader: Reader, to: Tier, pace: Pace, *, read_back: bool = False, rewrite: bool = False
) -> Manifest:
    """Seal the reader's checkpoint on `to`, unless it is there already and not to be rewritten.

    With `read_back`, what the store did not check itself is read and checked before it is sealed.
    """
    id = reader.checkpoint.id
    with to.writing(id):
        rewrite = rewrite or bool(to.lasting(id, "damage"))
        if not rewrite and to.has(id):
            return to.manifest(id)
        found = to.files(id)
        to.delete_files(id, list(filter(layout.is_temporary, found)))  # Of a writer that was killed.
        # A file is whole or absent, so one that the store has checked need not be sent twice.
        present = set(
            found if to.driver.checks_writes and not rewrite and layout.MANIFEST not in found else ()
        )

        def send(file: File) -> None:
            if file.name not in present:
                to.write(f"{id}/{file.name}", Stream(pace(reader.blocks(file)), file.size))

        for part in range(len(reader.checkpoint.parts)):
            record = reader.record_bytes(part)
            files = reader.parse_record(part, record).files
            small = [file for file in files if len(file.checksums) < 2]
            for_each(send, small, min(to.driver.parallelism, len(small)))
            for_each(send, (file for file in files if len(file.checksums) >= 2), 1)
            to.write(f"{id}/{layout.record_name(part)}", record)

        copy = reader.checkpoint.model_copy(update={"compression": None, "stored_bytes": None})
        if read_back and not to.driver.checks_writes:
            _read_back(copy, to)
        to.seal(copy)
        if rewrite:
            to.lift(id, "damage")
        return copy


def read_all(reader: Reader, pace: Pace) -> None:
    for record in reader.records():
        for file in record.files:
            for _ in pace(reader.blocks(file)):
                pass


def _read_back(copy: Manifest, tier: Tier) -> None:
    try:
        with Reader(copy, [tier], unsealed=True) as reader:
            read_all(reader, Pace())
    except Corrupt as error:
        with suppress(TierError):
            tier.erase(copy.id)
        raise Unreachable(f'tier "{tier.name}" gave back other bytes than it was sent: {error}') from None
