"""A rank's snapshot as the part of a commit: one safetensors file, or one for each of its sections."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from tierctl._native import CHUNK, Arena, chunk_checksums, crc32c
from tierctl.engine.save.staged_part import StagedPart
from tierctl.engine.state.snapshot.file_layout import SectionRange
from tierctl.engine.state.snapshot.part_metadata import PartMetadata
from tierctl.engine.state.snapshot.tensor_copy import copy_threads
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import SaveFailed
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, block_ranges, chunk_count
from tierctl.tiers.driver import Stream
from tierctl.tiers.format.manifest import File, Manifest, Record
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import pipeline

_MAX_HASHING_THREADS = 4


class SnapshotPart(StagedPart):
    """A rank's tensors. `blocks` gives their bytes, and `link` hard-links their slot, if they have one."""

    kind = "state"

    def __init__(
        self,
        metadata: PartMetadata,
        blocks: Callable[[], Iterable[Block]],
        link: Callable[[str], None] | None = None,
    ) -> None:
        self._ranges = metadata.layout.sections
        self.sections = {each.name: each.size for each in self._ranges}
        self.size = sum(self.sections.values())
        self.weights = metadata.weights
        self.is_checked = metadata.parameters is not None
        self.tensor_paths = paths = metadata.layout.spec.paths
        self.parameter_paths = [paths[index] for index in metadata.parameters or ()]
        self._metadata = metadata
        self._blocks = blocks
        self._link = link

    def can_commit_to(self, tier: Tier) -> bool:
        return self._link is not None or not tier.driver.in_memory

    def base_digest(self) -> str | None:
        return self._base[0] if "base" in self.sections else None

    @cached_property
    def _base(self) -> tuple[str, list[int]]:
        """The SHA-256 of the SHA-256 of each of the base's blocks, and the checksums of its chunks."""

        def digest(block: Block) -> tuple[bytes, list[int]]:
            return hashlib.sha256(block.data).digest(), chunk_checksums(block.data)

        blocks = _Sections(self._blocks()).blocks_of(self._ranges[0])
        found = list(pipeline(digest, blocks, min(copy_threads(), _MAX_HASHING_THREADS) + 1))
        whole = hashlib.sha256(b"".join(each for each, _ in found)).hexdigest()
        return whole, [checksum for _, checksums in found for checksum in checksums]

    def write(
        self, writer: CopyWriter, checkpoint: Manifest, part: int, limiter: RateLimiter
    ) -> tuple[Record, Counter[str]]:
        metadata, files = self._metadata, writer.files
        stream, stored = _Sections(metadata.digesting(self._blocks())), Counter[str]()
        is_linked = self._link is not None and files.tier.driver.in_memory
        if self._link and is_linked:
            self._link(f"{files.checkpoint}/{layout.tensors_name(part)}")
        for section in self._ranges:
            name, blocks = layout.tensors_name(part, section.name), stream.blocks_of(section)
            if is_linked:
                stored[section.name] = section.size
            elif section.name == "base":
                base = File.model_construct(name=name, size=section.size, checksums=self._base[1])
                stored["base"] = writer.write_file(base, limiter(blocks), checkpoint)
            else:
                stored[section.name] = files.write(name, Stream(limiter(blocks), section.size))
            if metadata.digested or len(self._ranges) > 1 or not metadata.checksums:
                for _ in blocks:  # Iterating computes the record's checksums and digests.
                    pass
        if metadata.digested or not metadata.checksums:
            stream.finish()
        written = [self._file(part, section, stream) for section in self._ranges]
        metadata.report()
        return Record.model_construct(files=written, state=metadata.description), stored

    def _file(self, part: int, section: SectionRange, stream: "_Sections") -> File:
        checksums = self._metadata.checksums[section.start // CHUNK : chunk_count(section.end)]
        checksums[-1] = stream.last_checksums.get(section.name, checksums[-1])
        if section.name == "base" and checksums != self._base[1]:
            raise SaveFailed("a tensor of the state was changed while it was being saved")
        name = layout.tensors_name(part, section.name)
        return File.model_construct(name=name, size=section.size, checksums=checksums)

    def nonfinite_parameters(self) -> list[tuple[int, str, bool]]:
        parameters = self._metadata.parameters or {}
        return [(index, self.tensor_paths[index], parameters[index]) for index in self._metadata.nonfinite]

    def has_nan(self, index: int) -> bool:
        return self._metadata.has_nan(index, self._blocks())


class _Sections:
    """Divides the blocks of a snapshot among its sections, which must be read in order."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.last_checksums: dict[str, int] = {}
        """For a section that ends within a block: the checksum of its last chunk, without the padding."""
        self._blocks = iter(blocks)
        self._block = Block(memoryview(b""), 0)
        self._start = 0

    def blocks_of(self, section: SectionRange) -> Iterator[Block]:
        position = section.start
        while position < section.end:
            while self._start + len(self._block.data) <= position:
                self._start += len(self._block.data)
                self._block = next(self._blocks)
            data = self._block.data[position - self._start : section.end - self._start]
            position += len(data)
            if position < self._start + len(self._block.data):
                self.last_checksums[section.name] = crc32c(data[(len(data) - 1) // CHUNK * CHUNK :])
            yield self._block if len(data) == len(self._block.data) else Block.of(data)

    def finish(self) -> None:
        for _ in self._blocks:
            pass


def blocks_in(arena: Arena, metadata: PartMetadata) -> Iterable[Block]:
    """The blocks of a snapshot that is complete in `arena`."""
    for offset, size in block_ranges(0, metadata.size):
        checksums = metadata.checksums[offset // CHUNK : chunk_count(offset + size)]
        yield Block.from_chunks(memoryview(arena)[offset : offset + size], checksums)
