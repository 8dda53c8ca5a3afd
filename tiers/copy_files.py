"""The data files of one copy, in the form in which its tier stores them."""

from dataclasses import replace

from tierctl.tiers import layout
from tierctl.tiers.blocks import Buffers
from tierctl.tiers.driver import Stream
from tierctl.tiers.format import codec
from tierctl.tiers.format.manifest import Compression, File, Manifest
from tierctl.tiers.source import Source, open_source
from tierctl.tiers.tier import Tier


class CopyFiles:
    def __init__(self, tier: Tier, checkpoint: str, compression: Compression | None) -> None:
        self.tier = tier
        self.compression = compression
        self.checkpoint = checkpoint

    @classmethod
    def of(cls, tier: Tier, copy: Manifest) -> "CopyFiles":
        return cls(tier, copy.id, copy.compression)

    @classmethod
    def new(cls, tier: Tier, checkpoint: str) -> "CopyFiles":
        return cls(tier, checkpoint, tier.compression)

    def names(self, name: str, size: int) -> tuple[str, ...]:
        """What stands for that file in the copy's folder: itself, or its frames and their index."""
        if self.compression and size >= codec.SMALLEST:
            return f"{layout.COMPRESSED}/{name}", f"{layout.INDEXES}/{name}"
        return (name,)

    def path(self, name: str) -> str:
        """For the driver, of a file that is stored as it is."""
        return f"{self.tier.run}/{self.checkpoint}/{name}"

    def describe(self, file: File) -> str:
        return self.tier.describe(self._paths(file.name, file.size)[0])

    def write(self, name: str, stream: Stream) -> int:
        """Returns how many bytes that takes up on the tier."""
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
            return self._source(data, buffers, mapped)
        return codec.decompressing(
            self._source(data, Buffers(block=buffers.block), False), self._index(file), file.size, buffers
        )

    def footprint(self, file: File) -> int:
        if len(self.names(file.name, file.size)) == 1:
            return file.size
        index = self._index(file)
        return codec.stored_size(index) + len(index)

    def has_trailing_bytes(self, file: File) -> bool:
        data, *indexed = self._paths(file.name, file.size)
        end = codec.stored_size(self._index(file)) if indexed else file.size
        return bool(self._source(data, Buffers(), False)(end, 1))

    def manifest(self, checkpoint: Manifest, saved: int) -> Manifest:
        """For this copy, in which compression has `saved` so many bytes."""
        plain = checkpoint.limited_to(checkpoint.held, checkpoint.held_bytes)
        stored = plain.footprint - saved if self.compression else None
        return plain.model_copy(update={"compression": self.compression, "stored_bytes": stored})

    def _paths(self, name: str, size: int) -> list[str]:
        return [f"{self.checkpoint}/{inner}" for inner in self.names(name, size)]

    def _index(self, file: File) -> bytes:
        return self.tier.read(self._paths(file.name, file.size)[1], codec.index_size(file.size))

    def _source(self, path: str, buffers: Buffers, mapped: bool) -> Source:
        tier = self.tier
        return open_source(tier.driver, tier.watchdog, f"{tier.run}/{path}", buffers, mapped)
