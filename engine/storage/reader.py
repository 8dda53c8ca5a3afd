"""Reads a checkpoint, verifies every byte, and takes bad chunks from the next copy. All reads use it."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from tierctl._native import CHUNK, chunk_checksums
from tierctl.engine.storage.leased_copies import LeasedCopies
from tierctl.engine.storage.read_errors import combined_error
from tierctl.engine.storage.weights_only import only_weights_left
from tierctl.errors import Corrupt, Error
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, Buffers, Source, block_ranges, chunk_count
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import Digest, File, JoinedFile, Manifest, Record
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import pipeline, spawn

_MAX_OPEN_FILES = 16
READ_AHEAD = 128 << 20
"""About what a fast disk delivers while a restore is planned."""

Span = tuple[int, int]
"""The offset and the size of one read."""
CheckAndUse = Callable[[memoryview, int, Sequence[int]], Sequence[int]]
"""Takes unchecked bytes, their offset and their chunks' checksums. Returns the indices of the bad chunks."""


class Reader(LeasedCopies):
    """Reads a checkpoint from the first of `tiers` that has good bytes. It is thread-safe.

    If no tier can supply some bytes, the error is Corrupt only if every copy could be read, since an
    unreachable copy may be good.
    """

    def __init__(
        self, checkpoint: Manifest, tiers: Sequence[Tier], *, mapped: bool = False, **options: Any
    ) -> None:
        """With `mapped`, files in memory are mapped instead of copied. `LeasedCopies` has the options."""
        super().__init__(checkpoint, tiers, **options)
        self._mapped = mapped
        self._buffers = Buffers(block=tiers[0].driver.read_size)
        self._has_callers_buffers = False
        self._parts: dict[str, int] = {}
        """The part of each file whose record has been read."""
        self._starts: dict[str, int] = {}
        """The offset of each section in its part's joined file."""
        self._sources: dict[tuple[str, str], Source] = {}
        self._ahead: dict[tuple[str, str], tuple[int, Future[memoryview]]] = {}
        """By tier and file: how many of its first bytes are being read ahead, and those bytes."""

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *failure: object) -> None:
        self._sources.clear()
        self._ahead.clear()
        super().__exit__(*failure)

    @property
    def parallelism(self) -> int:
        return self.tiers[0].driver.parallelism

    @property
    def is_from_memory(self) -> bool:
        return self.tiers[0].driver.in_memory

    def read_into(self, new_buffers: Callable[[int], Buffers]) -> None:
        """Return all further bytes in buffers from `new_buffers`, which is given the size of a read.

        Only the first call has an effect.
        """
        if not self._has_callers_buffers:
            self._buffers = new_buffers(self._buffers.block)
            self._has_callers_buffers = True
            self._sources.clear()

    def stop_mapping(self) -> None:
        """Copy all further bytes. Each page that is read from a mapping counts as this process's memory."""
        self._mapped = False
        self._sources.clear()

    def read_ahead(self, file: File) -> None:
        """Start to read the beginning of a large file from a file system, for the reads that will follow."""
        file = file.sections[0][1] if isinstance(file, JoinedFile) else file
        size = min(READ_AHEAD, file.size // 4 // self._buffers.block * self._buffers.block)
        if size and (tier := self._first_tier_with(file)) and not tier.driver.in_memory:
            files = CopyFiles.of(tier, self._copies[tier.name])
            if isinstance(tier.driver, PosixDriver) and not files.compression:
                reading = spawn(lambda: files.open(file, Buffers(block=size), mapped=False)(0, size))
                self._ahead = {(tier.name, file.name): (size, reading)}

    def stop_reading_ahead(self) -> None:
        self._ahead = {}

    def use_mapped(self, file: File, start: int, stop: int, use: CheckAndUse) -> list[Span]:
        """Pass a range of whole chunks to `use` without a copy, as far as it is in this node's memory.

        Returns the spans that are left for `read`: the bad chunks, or else the whole range.
        """
        left: list[Span] = []
        for at, section in file.sections if isinstance(file, JoinedFile) else [(0, file)]:
            first, end = max(start - at, 0), min(stop - at, section.size)
            if end - first > self._buffers.block and (found := self._map(section, first, end)):
                tier, data = found
                bad = use(data, at + first, section.checksums[first // CHUNK : chunk_count(end)])
                spans = [(at + first + i * CHUNK, min(CHUNK, len(data) - i * CHUNK)) for i in bad]
                self._count(tier, len(data) - sum(size for _, size in spans))
                left += spans
            else:
                left += self.spans(at + first, at + end)
        return left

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
            data, found = self._with_checksums(data)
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

    def spans(self, start: int, stop: int) -> list[Span]:
        """The reads for a range, for a caller that reads them in any order."""
        return block_ranges(start, stop, self._buffers.block)

    def blocks(self, file: File) -> Iterator[Block]:
        """The blocks of a whole file in order, read ahead in parallel."""
        ranges = block_ranges(0, file.size)
        if len(ranges) < 2 or self._mapped:
            return (self.read(file, *span) for span in ranges)
        return pipeline(lambda span: self.read(file, *span), ranges, self.parallelism)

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

    def _read_from(self, tier: Tier, file: File, offset: int, size: int) -> memoryview:
        ahead_size, ahead = self._ahead.get((tier.name, file.name), (0, None))
        if ahead and offset + size <= ahead_size:
            return ahead.result()[offset : offset + size]
        return self._source(tier, file)(offset, size)

    def _with_checksums(self, data: memoryview) -> tuple[memoryview, list[int]]:
        """Checksum the bytes. If they are mapped, the same pass copies them into the caller's buffers."""
        if not (self._has_callers_buffers and data.readonly):
            return data, chunk_checksums(data)
        copy = self._buffers.take(len(data))
        return copy, chunk_checksums(data, into=copy)

    def _map(self, file: File, start: int, stop: int) -> tuple[Tier, memoryview] | None:
        """A range of the file and its tier, if it is whole in this node's memory. `read` reports faults."""
        tier = self._first_tier_with(file) if self._mapped else None
        with suppress(Error):
            if tier and tier.driver.in_memory and isinstance(tier.driver, PosixDriver):
                data = self._source(tier, file)(start, stop - start)
                return (tier, data) if len(data) == stop - start else None
        return None

    def _first_tier_with(self, file: File) -> Tier | None:
        """The first tier that is known to have a copy with this file."""
        part = self._part_of(file)
        copies = ((tier, self._copies.get(tier.name)) for tier in self._tiers_for(part))
        return next((tier for tier, copy in copies if copy and part in copy.parts_here), None)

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
