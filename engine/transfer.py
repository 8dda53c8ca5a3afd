"""The one way to make a copy: checked bytes first, and the manifest last."""

import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress

from tierctl.engine.reader import Reader
from tierctl.errors import Corrupt, Denied, Frozen, TierError, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block
from tierctl.tiers.copies import CopyFiles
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

    If that manifest is one node's share, so is the copy. With `read_back`, what the store did not check
    itself is read and checked before it is sealed.
    """
    id = reader.checkpoint.id
    with to.writing(id):
        rewrite = rewrite or bool(to.lasting(id, "damage"))
        sealed = to.manifest(id) if to.has(id) else None
        if sealed and not rewrite:
            to.finish_seal(id)
            return sealed
        found = set(to.files(id))
        to.delete_files(id, list(filter(layout.is_temporary, found)))  # Of a writer that was killed.
        # A file is whole or absent, so one that the store has checked need not be sent twice.
        checked = to.driver.checks_writes and not to.driver.checks_late
        trusted = checked and not rewrite and layout.MANIFEST not in found
        files = CopyFiles.of(to, sealed) if sealed else CopyFiles.new(to, id)
        sender = Sender(reader, files, pace, found if trusted else ())
        for part in (sealed or reader.checkpoint).parts_here:
            sender.send(part)
        # An interrupted copy may have had another form.
        to.delete_files(
            id, [n for n in found - {*sender.names, layout.MANIFEST} if not layout.is_temporary(n)]
        )

        copy = sealed if sealed and sealed.is_share else files.manifest(reader.checkpoint, sender.saved)
        if read_back and not to.driver.checks_writes:
            _read_back(copy, to)
        to.seal(copy)
        if rewrite:
            to.lift(id, "damage")
        return copy


class Sender:
    """Writes parts into a copy, other than the files that are `present` there."""

    def __init__(self, reader: Reader, files: CopyFiles, pace: Pace, present: Container[str] = ()) -> None:
        self.names: list[str] = []
        """Of all that the parts so far have in the copy's folder."""
        self.size = 0
        """Of those parts, before compression."""
        self._saved: list[int] = []
        self._reader = reader
        self._files = files
        self._pace = pace
        self._present = present

    @property
    def saved(self) -> int:
        """The bytes that compression has saved."""
        return sum(self._saved)

    def send(self, part: int) -> None:
        to, record = self._files.tier, self._reader.record_bytes(part)
        files = self._reader.parse_record(part, record).files
        small = [file for file in files if len(file.checksums) < 2]
        for_each(self._send_file, small, min(to.driver.parallelism, len(small)))
        for_each(self._send_file, (file for file in files if len(file.checksums) >= 2), 1)
        to.write(f"{self._reader.checkpoint.id}/{layout.record_name(part)}", record)
        self.size += len(record) + sum(file.size for file in files)
        self.names.append(layout.record_name(part))

    def _send_file(self, file: File) -> None:
        names = self._files.names(file.name, file.size)
        if all(name in self._present for name in names):
            stored = self._files.footprint(file)
        else:
            stored = self._files.write(file.name, Stream(self._pace(self._reader.blocks(file)), file.size))
        self.names += names
        self._saved.append(file.size - stored)


def read_all(reader: Reader, pace: Pace) -> None:
    for record in reader.records():
        for file in record.files:
            for _ in pace(reader.blocks(file)):
                pass


def _read_back(copy: Manifest, tier: Tier) -> None:
    try:
        with Reader(copy, [tier], unsealed=True) as reader:
            read_all(reader, Pace())
    except (Corrupt, Frozen) as error:
        with suppress(TierError):
            tier.erase(copy.id)
        if isinstance(error, Frozen):
            raise Denied(
                f'tier "{tier.name}" checks nothing that it is sent, and froze step {copy.step} before it '
                "could be read back, so that copy was not sealed; store data in a class that can be read at "
                "once, and let a rule of the store freeze it later"
            ) from None
        raise Unreachable(f'tier "{tier.name}" gave back other bytes than it was sent: {error}') from None
