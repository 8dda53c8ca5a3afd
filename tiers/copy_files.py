"""Reads and writes the data files of one copy, compressed or not, in its own folder or in components."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tierctl.tiers import layout
from tierctl.tiers.blocks import Buffers, Source
from tierctl.tiers.driver import Stream
from tierctl.tiers.format import codec
from tierctl.tiers.format.manifest import Compression, File, Manifest, Record
from tierctl.tiers.tier import Tier


class Sections(NamedTuple):
    """The components in which a checkpoint has tensors, by their ids."""

    base: str | None = None
    weights: str | None = None

    @classmethod
    def of(cls, checkpoint: Manifest) -> "Sections":
        weights = layout.weights_id(checkpoint.id) if checkpoint.weights else None
        return cls(checkpoint.base.id if checkpoint.base else None, weights)


_NO_SECTIONS = Sections()


def is_in_component(stored_name: str) -> bool:
    """Whether a stored name is that of a file outside the copy's own folder."""
    return stored_name.startswith("/")


class CopyFiles:
    """The data files of one copy. Callers see the original bytes, whatever the copy's compression.

    A stored name is relative to the copy's folder. That of a component's file begins with a slash, and is
    relative to the run's folder. A `joined` copy has all its sections in its own folder.
    """

    def __init__(
        self,
        tier: Tier,
        checkpoint: str,
        compression: Compression | None,
        sections: Sections = _NO_SECTIONS,
        *,
        joined: bool = False,
    ) -> None:
        self.tier = tier
        self.compression = compression
        self.is_joined = joined and any(sections)
        self.checkpoint = layout.checkpoint_of(checkpoint) if joined else checkpoint
        """The copy's own folder."""
        self._sections = _NO_SECTIONS if joined else sections
        self.components = [id for id in self._sections if id and id != checkpoint]
        """The other folders in which it has files."""

    @classmethod
    def of(cls, tier: Tier, copy: Manifest) -> "CopyFiles":
        """The files of a sealed copy."""
        return cls(tier, copy.id, copy.compression, Sections.of(copy), joined=bool(copy.joined))

    @classmethod
    def new(cls, tier: Tier, checkpoint: str, sections: Sections = _NO_SECTIONS) -> "CopyFiles":
        """The files of a new copy, which gets the tier's compression."""
        return cls(tier, checkpoint, tier.compression, sections, joined=tier.driver.in_memory)

    def data_files(self, record: Record, checkpoint: Manifest) -> list[File]:
        """The files in which this copy stores the data of a part."""
        return [record.joined] if self.is_joined and record.joined else checkpoint.files_of(record)

    def section_of(self, item: File | int) -> layout.Section:
        """The section that has a data file or a part's record. Records are stored with the weights."""
        if isinstance(item, int):
            return "weights" if self._sections.weights else "rest"
        return "rest" if self.is_joined else layout.section_of(item.name)

    def folder_of(self, item: File | int) -> str:
        return self._folder(self.section_of(item))

    def names(self, name: str, size: int) -> tuple[str, ...]:
        """The stored names of a file: its own name or, if it is compressed, those of its frames and index."""
        if (section := layout.section_of(name)) != "rest":
            name = name.partition("/")[2]
        is_compressed = self.compression and size >= codec.MIN_FILE_SIZE
        inner = (f"{layout.COMPRESSED}/{name}", f"{layout.INDEXES}/{name}") if is_compressed else (name,)
        return tuple(self._stored_name(section, each) for each in inner)

    def names_of(self, item: File | int) -> tuple[str, ...]:
        """The stored names of a data file or, if `item` is a part number, of that part's record."""
        if isinstance(item, int):
            return (self._stored_name(self.section_of(item), layout.record_name(item)),)
        return self.names(item.name, item.size)

    def listing(self) -> set[str]:
        """The stored names of the files in the copy's folder and in those of its components.

        The copy's folder is listed last, so a note that was written before a record is never missed.
        """
        others = [f"/{id}/{name}" for id in self.components for name in self.tier.files(id)]
        return {*self.tier.files(self.checkpoint), *others}

    def path_of(self, stored_name: str) -> str:
        return layout.path_of(self.checkpoint, stored_name)

    def record_path(self, part: int) -> str:
        return self.path_of(self.names_of(part)[0])

    def path(self, name: str) -> str:
        """The driver's name for a file that is stored uncompressed."""
        return f"{self.tier.run}/{self.checkpoint}/{name}"

    def describe(self, file: File) -> str:
        return self.tier.describe(self._paths(file.name, file.size)[0])

    def write(self, name: str, stream: Stream) -> int:
        """Write a file. Returns the bytes that it takes up on the tier."""
        data, *indexed = self._paths(name, stream.size)
        if not indexed:
            self.tier.write(data, stream)
            return stream.size
        index = bytearray()
        self.tier.write(data, replace(stream, blocks=codec.compress(stream, index)))
        self.tier.write(indexed[0], bytes(index))
        return codec.stored_size(bytes(index)) + len(index)

    def open(self, file: File, buffers: Buffers, *, mapped: bool, start: int = 0) -> Source:
        """Open a file. `start` is its offset in its part's joined file."""
        data, *indexed = self._paths(file.name, file.size)
        if self.is_joined:
            whole = self.tier.open(data, buffers, mapped=mapped)
            return lambda offset, size: whole(start + offset, size)
        if not indexed:
            return self.tier.open(data, buffers, mapped=mapped)
        frames = self.tier.open(data, Buffers(block=buffers.block))
        return codec.decompressing(frames, self._index(file), file.size, buffers)

    def footprint(self, file: File) -> int:
        """The bytes that a file takes up on the tier."""
        if len(self.names_of(file)) == 1:
            return file.size
        index = self._index(file)
        return codec.stored_size(index) + len(index)

    def has_trailing_bytes(self, file: File) -> bool:
        """Whether the stored file is longer than it should be."""
        data, *indexed = self._paths(file.name, file.size)
        end = codec.stored_size(self._index(file)) if indexed else file.size
        return bool(self.tier.open(data)(end, 1))

    def manifest(self, checkpoint: Manifest, saved: int, stored: Mapping[str, int] | None = None) -> Manifest:
        """The manifest for this copy.

        `saved` is the number of bytes that compression saved, and `stored` has the bytes in each section.
        """
        plain = checkpoint.limited_to(checkpoint.held, checkpoint.held_bytes)
        fields = {"compression": self.compression, "joined": self.is_joined or None}
        size = plain.footprint - saved if self.compression else None
        copy = plain.model_copy(update=fields | {"stored_bytes": size})
        return self.with_sizes(copy, stored) if stored and any(self._sections) else copy

    def with_sizes(self, copy: Manifest, stored: Mapping[str, int]) -> Manifest:
        """Sets the sizes in the manifest of a copy with components, from the bytes in each section."""
        sections = Counter(stored)
        in_components = {
            name: sections[name] for name in Sections._fields if self._folder(name) in self.components
        }
        return copy.model_copy(update={"stored_bytes": sections.total(), "in_components": in_components})

    def _folder(self, section: str) -> str:
        return self._sections._asdict().get(section) or self.checkpoint

    def _stored_name(self, section: layout.Section, name: str) -> str:
        folder = self._folder(section)
        return name if folder == self.checkpoint else f"/{folder}/{name}"

    def _paths(self, name: str, size: int) -> list[str]:
        return list(map(self.path_of, self.names(name, size)))

    def _index(self, file: File) -> bytes:
        return self.tier.read(self._paths(file.name, file.size)[1], codec.index_size(file.size))
