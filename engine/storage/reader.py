"""Reads a checkpoint, verifies every byte, and takes bad chunks from the next copy. All reads use it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import starmap
from typing import Any

from tierctl._native import CHUNK, chunk_checksums
from tierctl.engine.storage.leased_copies import LeasedCopies
from tierctl.engine.storage.read_ahead import ReadAhead, Span, aligned_spans
from tierctl.engine.storage.read_errors import combined_error
from tierctl.engine.storage.weights_only import only_weights_left
from tierctl.errors import Corrupt, Error, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.blocks import BLOCK, Block, Buffers, Source, block_ranges, chunk_count
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import Digest, File, JoinedFile, Manifest, Record
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import pipeline

_MAX_OPEN_FILES = 16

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
        self._ahead: dict[tuple[str, str], ReadAhead] = {}

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *failure: object) -> None:
        self._sources.clear()
        self.stop_reading_ahead()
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

    def read_ahead(self, part: int) -> None:
        """Start to read a large part's tensors from a file system, once its record has been read."""
        checkpoint = self.checkpoint
        size = checkpoint.bytes // len(checkpoint.parts)
        if size >= 4 * BLOCK and not (checkpoint.base or checkpoint.weights):
            file = File.model_construct(name=layout.tensors_name(part), size=size, checksums=[])
            self._parts[file.name] = part
            with suppress(Error):  # `read` reports it.
                if (tier := self._file_system_with(file)) and not tier.driver.in_memory:
                    self._reading_ahead(tier, file).start(size // 2)

    def stop_reading_ahead(self) -> None:
        self._ahead = {}

    def use_unchecked(self, file: File, ranges: Sequence[tuple[int, int]], use: CheckAndUse) -> list[Span]:
        """Pass ranges of whole chunks to `use`, as far as they are large and on a file system.

        Returns the spans that are left for `read`: the bad chunks, and whatever `use` has not got.
        """
        left: list[Span] = []
        for at, section in file.sections if isinstance(file, JoinedFile) else [(0, file)]:
            inner = ((max(start - at, 0), min(stop - at, section.size)) for start, stop in ranges)
            for (first, size), found in self._unchecked(section, [(a, b) for a, b in inner if a < b]):
                if not found or len(found[1]) != size:
                    left += self.spans(at + first, at + first + size)
                    continue
                bad = use(found[1], at + first, section.checksums[first // CHUNK : chunk_count(first + size)])
                spans = [(at + first + i * CHUNK, min(CHUNK, size - i * CHUNK)) for i in bad]
                self._count(found[0], size - sum(size for _, size in spans))
                left += spans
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
        ahead = self._ahead.get((tier.name, file.name))
        found = ahead.find(offset, size) if ahead else None
        return self._source(tier, file)(offset, size) if found is None else found

    def _with_checksums(self, data: memoryview) -> tuple[memoryview, list[int]]:
        """Checksum the bytes. If they are mapped, the same pass copies them into the caller's buffers."""
        if not (self._has_callers_buffers and data.readonly):
            return data, chunk_checksums(data)
        copy = self._buffers.take(len(data))
        return copy, chunk_checksums(data, into=copy)

    def _unchecked(
        self, file: File, ranges: list[tuple[int, int]]
    ) -> Iterator[tuple[Span, tuple[Tier, memoryview] | None]]:
        """Yield spans that make up the ranges, each with its tier and its bytes unless `read` must get it."""
        is_large = sum(stop - start for start, stop in ranges) > self._buffers.block
        tier = self._file_system_with(file) if is_large else None
        spans, done = [(start, stop - start) for start, stop in ranges], 0
        if tier and (self._mapped or not tier.driver.in_memory):
            try:
                if tier.driver.in_memory:
                    found: Iterator[memoryview] = starmap(self._source(tier, file), spans)
                else:
                    spans = [span for each in ranges for span in aligned_spans(*each)]
                    found = self._reading_ahead(tier, file).read(spans)
                for data in found:
                    yield spans[done], (tier, data)
                    done += 1
            except Unreachable as error:  # `read` need not wait for that tier again.
                self._record_fault(tier, error, file)
            except Error as error:
                log.debug("a large read failed, and is repeated in blocks: %s", error)
            self._ahead.pop((tier.name, file.name), None)
        yield from ((span, None) for span in spans[done:])

    def _reading_ahead(self, tier: Tier, file: File) -> ReadAhead:
        if (key := (tier.name, file.name)) not in self._ahead:
            self._ahead[key] = ReadAhead(self._source(tier, file), file.size, tier.driver.parallelism)
        return self._ahead[key]

    def _file_system_with(self, file: File) -> Tier | None:
        """The first tier that is known to have the file, if it is a file system and has not compressed it."""
        part = self._part_of(file)
        for tier in self._tiers_for(part):
            if (copy := self._copies.get(tier.name)) and part in copy.parts_here:
                is_usable = isinstance(tier.driver, PosixDriver) and tier.name not in self._down
                return tier if is_usable and not copy.compression else None
        return None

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
