"""Reads and writes the data files of one copy, compressed or not."""

from dataclasses import replace

from tierctl.tiers import layout
from tierctl.tiers.blocks import Buffers, Source
from tierctl.tiers.driver import Stream
from tierctl.tiers.format import codec
from tierctl.tiers.format.manifest import Compression, File, Manifest
from tierctl.tiers.tier import Tier


class CopyFiles:
    """The data files of one copy. Callers see the original bytes, whatever the copy's compression."""

    def __init__(self, tier: Tier, checkpoint: str, compression: Compression | None) -> None:
        self.tier = tier
        self.compression = compression
        self.checkpoint = checkpoint

    @classmethod
    def of(cls, tier: Tier, copy: Manifest) -> "CopyFiles":
        """The files of a sealed copy."""
        return cls(tier, copy.id, copy.compression)

    @classmethod
    def new(cls, tier: Tier, checkpoint: str) -> "CopyFiles":
        """The files of a new copy, which gets the tier's compression."""
        return cls(tier, checkpoint, tier.compression)

    def names(self, name: str, size: int) -> tuple[str, ...]:
        """The stored names of a file: its own name or, if it is compressed, those of its frames and index."""
        if self.compression and size >= codec.MIN_FILE_SIZE:
            return f"{layout.COMPRESSED}/{name}", f"{layout.INDEXES}/{name}"
        return (name,)

    def names_of(self, item: File | int) -> tuple[str, ...]:
        """The stored names of a data file or, if `item` is a part number, of that part's record."""
        return (layout.record_name(item),) if isinstance(item, int) else self.names(item.name, item.size)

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

    def open(self, file: File, buffers: Buffers, *, mapped: bool) -> Source:
        data, *indexed = self._paths(file.name, file.size)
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

    def manifest(self, checkpoint: Manifest, saved: int) -> Manifest:
        """The manifest for this copy. `saved` is the number of bytes that compression saved."""
        plain = checkpoint.limited_to(checkpoint.held, checkpoint.held_bytes)
        stored = plain.footprint - saved if self.compression else None
        return plain.model_copy(update={"compression": self.compression, "stored_bytes": stored})

    def _paths(self, name: str, size: int) -> list[str]:
        return [f"{self.checkpoint}/{inner}" for inner in self.names(name, size)]

    def _index(self, file: File) -> bytes:
        return self.tier.read(self._paths(file.name, file.size)[1], codec.index_size(file.size))
