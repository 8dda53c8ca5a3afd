"""Reads a checkpoint, verifies every byte, and takes bad chunks from the next copy. All reads use it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from tierctl._native import CHUNK, chunk_checksums
from tierctl.engine.storage.read_errors import OnAnotherNode, combined_error
from tierctl.engine.storage.weights_only import only_weights_left
from tierctl.errors import Corrupt, Denied, Error, Full, Missing, NewerFormat, TierError, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, Buffers, Source, block_ranges, chunk_count
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format import document
from tierctl.tiers.format.leases import Purpose
from tierctl.tiers.format.manifest import Digest, File, JoinedFile, Manifest, Record
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import pipeline

_MAX_OPEN_FILES = 16
_DELETER_TIMEOUT = 10.0
_LAG_TIMEOUT = 5.0

T = TypeVar("T")


class Reader:
    """Reads a checkpoint from the first of `tiers` that has good bytes. It is thread-safe.

    Each copy is leased when it is first needed. If no tier can supply some bytes, the error is Corrupt only
    if every copy could be read, since an unreachable copy may be good.
    """

    def __init__(
        self,
        checkpoint: Manifest,
        tiers: Sequence[Tier],
        *,
        purpose: Purpose = "read",
        mapped: bool = False,
        unsealed: bool = False,
        records_damage: bool = True,
        route: Callable[[int], Sequence[Tier]] | None = None,
        leased: Mapping[str, Manifest] | None = None,
        same_base: Mapping[Tier, str] | None = None,
    ) -> None:
        """With `mapped`, files in memory are mapped instead of copied. With `records_damage`, a damaged copy
        gets a "damage" lease when the reader closes.

        `unsealed` reads back a copy that the caller is writing, with `checkpoint` as its manifest. `route`
        returns the tiers for a part, if they differ by part. `leased` has the copies that another rank has
        leased for this one. `same_base` has, for other tiers, the id of a copy with this checkpoint's base.
        """
        self.checkpoint = checkpoint
        self.served: Counter[str] = Counter()
        """The bytes that were read from each tier."""
        self.faults: dict[str, Error] = {}
        """The first fault of each tier that had one."""
        self.tiers = list(tiers)
        """The tiers, including those that `route` has added so far."""
        self.same_base = same_base or {}
        self._route = route
        self._leased = leased or {}
        self._lag_deadline: float | None = None
        self._purpose: Purpose = purpose
        self._mapped = mapped
        self._records_damage = records_damage and not unsealed
        self._buffers = Buffers(block=tiers[0].driver.read_size)
        self._has_callers_buffers = False
        self._lock = threading.Lock()
        self._leases = ExitStack()
        self._copies = {tier.name: checkpoint for tier in tiers if unsealed} | dict(self._leased)
        self._parts: dict[str, int] = {}
        """The part of each file whose record has been read."""
        self._starts: dict[str, int] = {}
        """The offset of each section in its part's joined file."""
        self._damaged: set[tuple[Tier, str]] = set()
        """The tier and the folder of each file that had bad bytes."""
        self._down: dict[str, Error] = {}
        self._sources: dict[tuple[str, str], Source] = {}

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self._sources.clear()
        for tier, folder in self._damaged if self._records_damage else ():
            if not tier.driver.in_memory:
                with ignoring(TierError, doing="recording that a copy is damaged"):
                    tier.note_damage(folder)
        self._leases.close()

    def damaged_folders(self, tier: Tier) -> set[str]:
        """The ids of the copy and the components in which it has found bad bytes on that tier."""
        return {folder for other, folder in self._damaged if other is tier}

    @property
    def parallelism(self) -> int:
        return self.tiers[0].driver.parallelism

    @property
    def is_from_memory(self) -> bool:
        return self.tiers[0].driver.in_memory

    def read_into(self, new_buffers: Callable[[], Buffers]) -> None:
        """Read all further bytes into the buffers from `new_buffers`. Only the first call has an effect."""
        if not self._has_callers_buffers:
            self._buffers = new_buffers()
            self._has_callers_buffers = True
            self._mapped = False
            self._sources.clear()

    def lease_copies(self, tiers: Sequence[Tier]) -> dict[str, Manifest]:
        """Lease the copies on these tiers now, and return their manifests.

        It raises only if every tier of this reader has failed.
        """
        copies, failures = {}, []
        for tier in tiers:
            try:
                copies[tier.name] = self._copy_on(tier)
            except Error as error:
                failures.append(self._record_fault(tier, error))
        if len(failures) == len(self.tiers):
            raise combined_error(self.checkpoint.step, failures)
        return copies

    def record_bytes(self, part: int) -> bytes:
        """Read a part's record and verify it against the manifest."""
        if part >= len(self.checkpoint.parts):
            raise Corrupt(f"the manifest of step {self.checkpoint.step} lists no part {part}")
        digest = self.checkpoint.parts[part]
        failures = []
        for tier in self._tiers_for(part):
            try:
                name = CopyFiles.of(tier, self._copy_with_part(tier, part)).record_path(part)
                data = self._retry_missing(tier, partial(tier.read, name, digest.size))
                if Digest.of(data) == digest:
                    return data
                raise Corrupt(f"{tier.describe(name)} does not match its checksum")
            except Error as error:
                failures.append(self._record_fault(tier, error, part))
        raise combined_error(self.checkpoint.step, failures)

    def record(self, part: int) -> Record:
        return self.parse_record(part, self.record_bytes(part))

    def parse_record(self, part: int, data: bytes) -> Record:
        record = document.parse(Record, data, f"{self.checkpoint.id}/{layout.record_name(part)}")
        self._parts.update((file.name, part) for file in record.files)
        if record.joined:
            self._starts.update((file.name, start) for start, file in record.joined.sections)
        return record

    def records(self) -> Iterator[Record]:
        """The records of all parts or, if the manifest is that of a share, of the share's parts."""
        return pipeline(self.record, self.checkpoint.parts_here, self.parallelism)

    def read(self, file: File, offset: int, size: int) -> Block:
        """Read a range of whole chunks. Each bad chunk is taken from the next tier that has it intact."""
        if isinstance(file, JoinedFile):
            return self._read_sections(file, offset, size)
        self.require_stored(file, offset)
        expected = file.checksums[offset // CHUNK : chunk_count(offset + size)]
        lacking = set(range(len(expected)))
        patched: memoryview | None = None
        failures = []
        others = self.same_base if layout.section_of(file.name) == "base" else ()
        for tier in (*self._tiers_for(self._part_of(file)), *others):
            try:
                data = self._retry_missing(tier, partial(self._read_from, tier, file, offset, size))
            except Error as error:
                fault = self._record_fault(tier, error, file)
                if tier not in others:  # No fallback should wait for another checkpoint's thaw or tier.
                    failures.append(fault)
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
            failures.append(self._record_fault(tier, Corrupt(bad), file))
        raise combined_error(self.checkpoint.step, failures)

    def require_stored(self, file: File, offset: int) -> None:
        """Raise OnlyWeights if this reader has only weights, and that byte of the file is not among them."""
        if self.checkpoint.is_weights_only:
            start, last = file.sections[-1] if isinstance(file, JoinedFile) else (0, file)
            if offset >= start and layout.section_of(last.name) == "rest":
                raise only_weights_left(self.checkpoint, [tier.name for tier in self.tiers])

    def spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The (offset, size) of each read for a range, for a caller that reads them in any order."""
        return block_ranges(start, stop, self._buffers.block)

    def blocks(self, file: File) -> Iterator[Block]:
        """The blocks of a whole file in order, read ahead in parallel."""
        ranges = block_ranges(0, file.size)
        if len(ranges) < 2 or self._mapped:
            return (self.read(file, *span) for span in ranges)
        return pipeline(lambda span: self.read(file, *span), ranges, self.parallelism)

    def warn_of_faults(self) -> None:
        """Log a warning for each tier that had a fault. Call it after all reads have succeeded."""
        for fault in self.faults.values():
            advice = '; run "tierctl verify --repair" to repair this one'
            log.warning("%s; read from another copy%s", fault, advice if isinstance(fault, Corrupt) else "")

    def _read_sections(self, file: JoinedFile, offset: int, size: int) -> Block:
        """Read a range of a joined file from the sections that it overlaps."""
        data = None
        for start, section in file.sections:
            first, end = max(offset, start), min(offset + size, start + section.size)
            if first >= end:
                continue
            self._starts[section.name] = start
            block = self.read(section, first - start, end - first)
            if end - first == size:
                return block
            data = self._buffers.take(size) if data is None else data
            data[first - offset : end - offset] = block.data
            gap = data[end - offset : chunk_count(end) * CHUNK - offset]
            gap[:] = bytes(len(gap))
        assert data is not None
        return Block.of(data)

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

    def _retry_missing(self, tier: Tier, read: Callable[[], T]) -> T:
        """Call `read`, and retry a missing file for a few seconds if another rank has seen the copy.

        On a shared file system, a file may become visible later on this node than on another.
        """
        while True:
            try:
                return read()
            except Missing as error:
                if tier.name not in self._leased:
                    raise
                self._lag_deadline = self._lag_deadline or time.monotonic() + _LAG_TIMEOUT
                if time.monotonic() > self._lag_deadline:
                    raise
                log.debug("retrying a read, since another rank has seen the copy: %s", error)
            time.sleep(0.1)

    def _read_from(self, tier: Tier, file: File, offset: int, size: int) -> memoryview:
        return self._source(tier, file)(offset, size)

    def _copy_with_part(self, tier: Tier, part: int) -> Manifest:
        if part not in (copy := self._copy_on(tier)).parts_here:
            raise OnAnotherNode(f'tier "{tier.name}" has the part of rank {part} on another node')
        return copy

    def _part_of(self, file: File) -> int:
        """The part that has the file.

        For an unsealed copy the records may be missing, and any part will do.
        """
        return self._parts.get(file.name, 0)

    def _source(self, tier: Tier, file: File) -> Source:
        copy = self._copy_with_part(tier, self._part_of(file))
        key = tier.name, file.name
        with self._lock:
            if key not in self._sources:
                if len(self._sources) >= _MAX_OPEN_FILES:
                    del self._sources[next(iter(self._sources))]
                files, start = CopyFiles.of(tier, copy), self._starts.get(file.name, 0)
                self._sources[key] = files.open(file, self._buffers, mapped=self._mapped, start=start)
            return self._sources[key]

    def _copy_on(self, tier: Tier) -> Manifest:
        """The manifest of the copy on that tier. The first call also leases the copy."""
        with self._lock:
            if tier.name in self._down:
                raise self._down[tier.name]
            if tier.name not in self._copies:
                try:
                    copy = tier.manifest(self.same_base.get(tier, self.checkpoint.id))
                    self._lease(tier, CopyFiles.of(tier, copy).checkpoint)
                except Unreachable as error:
                    self._down[tier.name] = error
                    raise
                self._copies[tier.name] = copy
            return self._copies[tier.name]

    def _lease(self, tier: Tier, id: str) -> None:
        """Lease the copy's own folder. No component is deleted while a sealed copy needs it."""
        with ignoring(Denied, Full, doing="taking a read lease"):  # The checksums protect a read without one.
            others = self._leases.enter_context(tier.leased(id, self._purpose))
            if any(lease.purpose == "delete" for lease in others):
                deadline = time.monotonic() + _DELETER_TIMEOUT
                tier.wait_for_leases(id, lambda lease: lease.purpose == "delete", deadline)

    def _record_fault(self, tier: Tier, error: Error, item: File | int | None = None) -> Error:
        """Record a tier's failure to give a file or a part's record, and return the error to report for it.

        A file that is missing from a sealed copy counts as damage, unless the whole copy was deleted
        meanwhile.
        """
        if isinstance(error, OnAnotherNode):
            return error
        is_first_fault = tier.name in self._copies and tier.name not in self.faults
        if is_first_fault and isinstance(error, Missing | Corrupt):
            with ignoring(TierError, NewerFormat, doing="checking whether a copy has been deleted"):
                if (own := self._copies[tier.name]) is not self.checkpoint and not tier.has(own.id):
                    error = self._down[tier.name] = Missing(f'tier "{tier.name}": the copy has been deleted')
        if isinstance(error, Missing):
            if tier.name not in self._copies or tier.name in self._down:
                return error
            error = Corrupt(str(error))
        if isinstance(error, Corrupt) and item is not None and (copy := self._copies.get(tier.name)):
            self._damaged.add((tier, CopyFiles.of(tier, copy).folder_of(item)))
        if isinstance(error, Unreachable):
            self._down.setdefault(tier.name, error)
        if self.faults.setdefault(tier.name, error) is error:
            log.debug("a read of step %d failed: %s", self.checkpoint.step, error)
        return error
