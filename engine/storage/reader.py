"""The one way to read a checkpoint: every byte checked, and what is bad taken from the next copy."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from tierctl._native import CHUNK, chunk_checksums
from tierctl.errors import Corrupt, Denied, Error, Frozen, Full, Missing, NewerFormat, TierError, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, Buffers, block_ranges, chunk_count
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format import document
from tierctl.tiers.format.leases import Purpose
from tierctl.tiers.format.manifest import Digest, File, Manifest, Record
from tierctl.tiers.source import Source
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import pipeline

_OPEN_FILES = 16
_DELETER_TIMEOUT = 10.0
_LAG_TIMEOUT = 5.0

T = TypeVar("T")


class _Elsewhere(Unreachable):
    """No fault of the copy: it is one node's share."""


class Reader:
    """Reads from the first of `tiers` that has good bytes. Safe for several threads.

    Each copy is leased when it is first needed. Where no tier can give some bytes, the error is
    Corrupt only if every copy could be read, since one that is out of reach may be good.
    """

    def __init__(
        self,
        checkpoint: Manifest,
        tiers: Sequence[Tier],
        *,
        purpose: Purpose = "read",
        mapped: bool = False,
        unsealed: bool = False,
        notes_damage: bool = True,
        route: Callable[[int], Sequence[Tier]] | None = None,
        secured: Mapping[str, Manifest] | None = None,
    ) -> None:
        """`unsealed` reads back a copy that the caller is writing, with `checkpoint` as its manifest.

        `route` gives the tiers for each part, where they differ. `secured` are the copies that another
        rank has leased for this one.
        """
        self.checkpoint = checkpoint
        self.served: Counter[str] = Counter()
        """The bytes that each tier gave."""
        self.faults: dict[str, Error] = {}
        """The first fault of each tier that had one."""
        self.tiers = list(tiers)
        """With those that `route` has added so far."""
        self._route = route
        self._secured = secured or {}
        self._patient_until: float | None = None
        self._purpose: Purpose = purpose
        self._mapped = mapped
        self._notes_damage = notes_damage and not unsealed
        self._buffers = Buffers(block=tiers[0].driver.read_size)
        self._has_callers_buffers = False
        self._lock = threading.Lock()
        self._leases = ExitStack()
        self._copies = {tier.name: checkpoint for tier in tiers if unsealed} | dict(self._secured)
        self._parts: dict[str, int] = {}
        """The part of each file whose record has been read."""
        self._down: dict[str, Error] = {}
        self._sources: dict[tuple[str, str], Source] = {}

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self._sources.clear()
        for tier in self.tiers if self._notes_damage else ():
            is_damaged = isinstance(self.faults.get(tier.name), Corrupt) and tier.name in self._copies
            if is_damaged and not tier.driver.in_memory:
                with suppress(TierError):
                    tier.note_damage(self.checkpoint.id)
        self._leases.close()

    @property
    def parallelism(self) -> int:
        return self.tiers[0].driver.parallelism

    @property
    def is_from_memory(self) -> bool:
        return self.tiers[0].driver.in_memory

    def read_into(self, new_buffers: Callable[[], Buffers]) -> None:
        """Have all further bytes arrive in such buffers. Only the first call counts."""
        if not self._has_callers_buffers:
            self._buffers, self._mapped, self._has_callers_buffers = new_buffers(), False, True
            self._sources.clear()

    def secure(self, tiers: Sequence[Tier]) -> dict[str, Manifest]:
        """Lease the copies on these tiers now. Raises only if the reader is left with no tier at all."""
        copies, failures = {}, []
        for tier in tiers:
            try:
                copies[tier.name] = self._copy_on(tier)
            except Error as error:
                failures.append(self._note(tier, error))
        if len(failures) == len(self.tiers):
            raise self._verdict(failures)
        return copies

    def record_bytes(self, part: int) -> bytes:
        if part >= len(self.checkpoint.parts):
            raise Corrupt(f"the manifest of step {self.checkpoint.step} lists no part {part}")
        name, digest = f"{self.checkpoint.id}/{layout.record_name(part)}", self.checkpoint.parts[part]
        failures = []
        for tier in self._tiers_for(part):
            try:
                self._copy_with(tier, part)
                data = self._patiently(tier, partial(tier.read, name, digest.size))
                if Digest.of(data) == digest:
                    return data
                raise Corrupt(f"{tier.describe(name)} does not match its checksum")
            except Error as error:
                failures.append(self._note(tier, error))
        raise self._verdict(failures)

    def record(self, part: int) -> Record:
        return self.parse_record(part, self.record_bytes(part))

    def parse_record(self, part: int, data: bytes) -> Record:
        record = document.parse(Record, data, f"{self.checkpoint.id}/{layout.record_name(part)}")
        self._parts.update((file.name, part) for file in record.files)
        return record

    def records(self) -> Iterator[Record]:
        return pipeline(self.record, self.checkpoint.parts_here, self.parallelism)

    def read(self, file: File, offset: int, size: int) -> Block:
        """Whole chunks: `offset` is the start of one, and the range ends with one."""
        expected = file.checksums[offset // CHUNK : chunk_count(offset + size)]
        lacking = set(range(len(expected)))
        patched: memoryview | None = None
        failures = []
        for tier in self._tiers_for(self._part_of(file)):
            try:
                data = self._patiently(tier, partial(self._read_from, tier, file, offset, size))
            except Error as error:
                failures.append(self._note(tier, error))
                continue
            found = chunk_checksums(data)
            if found == expected and len(data) == size and patched is None:
                self._count(tier, size)
                return Block.from_chunks(data, expected)
            patched = self._buffers.take(size) if patched is None else patched
            for index in [i for i in lacking if found[i : i + 1] == expected[i : i + 1]]:
                chunk = slice(index * CHUNK, min(size, (index + 1) * CHUNK))
                if len(data) >= chunk.stop:
                    patched[chunk] = data[chunk]
                    lacking.remove(index)
                    self._count(tier, chunk.stop - chunk.start)
            if not lacking:
                return Block.from_chunks(patched, expected)
            where = CopyFiles.of(tier, self._copies[tier.name]).describe(file)
            bad = f"{where} is damaged or cut short in the MiB from byte {offset + min(lacking) * CHUNK}"
            failures.append(self._note(tier, Corrupt(bad)))
        raise self._verdict(failures)

    def spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The offset and size of each read, for a caller that takes them in any order."""
        return block_ranges(start, stop, self._buffers.block)

    def blocks(self, file: File) -> Iterator[Block]:
        ranges = block_ranges(0, file.size)
        if len(ranges) < 2 or self._mapped:
            return (self.read(file, *span) for span in ranges)
        return pipeline(lambda span: self.read(file, *span), ranges, self.parallelism)

    def warn_of_faults(self) -> None:
        """For a caller that has got all it needs."""
        for fault in self.faults.values():
            advice = ', and "tierctl verify --repair" mends this one' if isinstance(fault, Corrupt) else ""
            log.warning("%s; another copy stood in%s", fault, advice)

    def _count(self, tier: Tier, size: int) -> None:
        with self._lock:
            self.served[tier.name] += size

    def _tiers_for(self, part: int) -> Sequence[Tier]:
        if self._route is None:
            return self.tiers
        with self._lock:
            tiers = self._route(part)
            self.tiers += [tier for tier in tiers if tier not in self.tiers]
        return tiers

    def _patiently(self, tier: Tier, read: Callable[[], T]) -> T:
        """A client of a shared file system can be slow to see a copy that another has seen."""
        while True:
            try:
                return read()
            except Missing:
                if tier.name not in self._secured:
                    raise
                self._patient_until = self._patient_until or time.monotonic() + _LAG_TIMEOUT
                if time.monotonic() > self._patient_until:
                    raise
            time.sleep(0.1)

    def _read_from(self, tier: Tier, file: File, offset: int, size: int) -> memoryview:
        return self._source(tier, file)(offset, size)

    def _copy_with(self, tier: Tier, part: int) -> Manifest:
        if part not in (copy := self._copy_on(tier)).parts_here:
            raise _Elsewhere(f'tier "{tier.name}" has the part of rank {part} on another node')
        return copy

    def _part_of(self, file: File) -> int:
        """Any will do for a copy that is being written, whose records may not be there yet."""
        return self._parts.get(file.name, 0)

    def _source(self, tier: Tier, file: File) -> Source:
        copy = self._copy_with(tier, self._part_of(file))
        key = tier.name, file.name
        with self._lock:
            if key not in self._sources:
                if len(self._sources) >= _OPEN_FILES:
                    del self._sources[next(iter(self._sources))]
                self._sources[key] = CopyFiles.of(tier, copy).open(file, self._buffers, mapped=self._mapped)
            return self._sources[key]

    def _copy_on(self, tier: Tier) -> Manifest:
        with self._lock:
            if tier.name in self._down:
                raise self._down[tier.name]
            if tier.name not in self._copies:
                try:
                    copy = tier.manifest(self.checkpoint.id)
                    self._lease(tier)
                except Unreachable as error:
                    self._down[tier.name] = error
                    raise
                self._copies[tier.name] = copy
            return self._copies[tier.name]

    def _lease(self, tier: Tier) -> None:
        id = self.checkpoint.id
        with suppress(Denied, Full):  # Reading needs no write access; the checksums still hold.
            if any(
                rival.purpose == "delete"
                for rival in self._leases.enter_context(tier.leased(id, self._purpose))
            ):
                tier.wait_for_leases(
                    id, lambda lease: lease.purpose == "delete", time.monotonic() + _DELETER_TIMEOUT
                )

    def _note(self, tier: Tier, error: Error) -> Error:
        """Bytes that went wrong because their copy was deleted meanwhile are not damage."""
        if isinstance(error, _Elsewhere):
            return error
        if (
            isinstance(error, Missing | Corrupt)
            and tier.name in self._copies
            and tier.name not in self.faults
        ):
            with suppress(TierError, NewerFormat):
                if self._copies[tier.name] is not self.checkpoint and not tier.has(self.checkpoint.id):
                    error = self._down[tier.name] = Missing(f'tier "{tier.name}": the copy has been deleted')
        if isinstance(error, Missing):
            if tier.name not in self._copies or tier.name in self._down:
                return error
            error = Corrupt(str(error))
        if isinstance(error, Unreachable):
            self._down.setdefault(tier.name, error)
        self.faults.setdefault(tier.name, error)
        return error

    def _verdict(self, failures: list[Error]) -> Error:
        present = [error for error in failures if not isinstance(error, Missing)]
        telling = [error for error in present if not isinstance(error, _Elsewhere)] or present or failures
        kinds = (Frozen, Unreachable, Denied, NewerFormat, Corrupt)
        kind = next((kind for kind in kinds if any(isinstance(error, kind) for error in telling)), Missing)
        return kind(f"step {self.checkpoint.step} cannot be read: {'; '.join(map(str, telling))}")
