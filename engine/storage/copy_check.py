"""Checks the stored files of one copy against what was saved: their sizes, or their bytes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from tierctl._native import CHUNK
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Corrupt, Denied, Frozen, Missing, TierError, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, block_ranges, combine
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.driver import Stat
from tierctl.tiers.format import codec
from tierctl.tiers.format.manifest import File, JoinedFile, Manifest
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import for_each

Item = File | int
"""A data file, or a part's number, which means that part's record."""
Stats = tuple[Stat, ...]
"""The status of the stored files that make up one item. It changes when the item is written."""
Flow = Callable[[Iterable[Block]], Iterator[Block]]
"""A filter that passes blocks through, and may limit their rate or count them."""


def name_of(item: Item) -> str:
    """The item's name in a copy that is not compressed."""
    return layout.record_name(item) if isinstance(item, int) else item.name


def size_of(item: Item, checkpoint: Manifest) -> int:
    return checkpoint.parts[item].size if isinstance(item, int) else item.size


def for_each_item(call: Callable[[Item], object], items: Sequence[Item], width: int) -> None:
    """Call `call` on the small files in parallel, then on the large ones one by one, and last on records."""
    files = [item for item in items if isinstance(item, File)]
    small = [file for file in files if len(file.checksums) < 2]
    records = [item for item in items if isinstance(item, int)]
    for_each(call, small, min(width, len(small)))
    for_each(call, (file for file in files if len(file.checksums) >= 2), 1)
    for_each(call, records, min(width, len(records)))


class CopyCheck:
    """Checks one copy, sealed or not, and raises Corrupt for a bad item.

    It takes no lease, records no damage and starts no thaw. It is thread-safe.
    """

    def __init__(self, files: CopyFiles, checkpoint: Manifest) -> None:
        self._files = files
        self._tier = files.tier
        self.copy = files.manifest(checkpoint.as_saved(), 0)

    def items(self, part: int) -> list[Item]:
        """The items of one part: the files that its record in this copy lists, and then the record."""
        with self._reading() as reader:
            return [*self._files.data_files(reader.record(part), self.copy), part]

    def stat(self, item: Item) -> Stats:
        """Check the item's size, and return its status."""
        data, *indexed = self._files.names_of(item)
        size = size_of(item, self.copy)
        try:
            if not indexed:
                return (self._stat(data, size),)
            index = self._stat(indexed[0], codec.index_size(size))
            entries = self._tier.read(self._files.path_of(indexed[0]), index.size)
            return self._stat(data, codec.stored_size(entries)), index
        except Missing as error:
            raise Corrupt(str(error)) from None

    def read(self, item: Item, flow: Flow = iter) -> None:
        """Read the item and verify its checksums."""
        with self._reading() as reader:
            for _ in [reader.record_bytes(item)] if isinstance(item, int) else flow(reader.blocks(item)):
                pass

    def read_back(self, item: Item, *, deletes_bad: bool) -> None:
        """Read an item that was just written. If it is bad, the error blames the tier and not the source."""
        try:
            self.read(item)
        except (Corrupt, Frozen) as error:
            if deletes_bad:
                with ignoring(TierError, doing="deleting a file that failed its read-back"):
                    self._tier.delete_files(self._files.checkpoint, self._files.names_of(item))
            if isinstance(error, Frozen):
                raise Denied(
                    f'tier "{self._tier.name}" checks nothing that it is sent, and froze step '
                    f"{self.copy.step} before it could be read back, so that copy was not sealed; store data "
                    "in a class that can be read at once, and let a rule of the store freeze it later"
                ) from None
            message = f'tier "{self._tier.name}" gave back other bytes than it was sent: {error}'
            raise Unreachable(message) from None

    def matches_store(self, item: Item, stats: Stats) -> bool | None:
        """Whether the store's own checksum is the saved one. None if there is none to compare."""
        if len(stats) > 1 or stats[0].crc32c is None or isinstance(item, JoinedFile):
            return None
        if isinstance(item, int):
            return stats[0].crc32c == self.copy.parts[item].crc32c
        sizes = (size for _, size in block_ranges(0, item.size, CHUNK))
        return stats[0].crc32c == combine(zip(item.checksums, sizes, strict=True))

    @contextmanager
    def _reading(self) -> Iterator[Reader]:
        """Yield a new reader. An old one may still have a file open that has since been replaced."""
        with Reader(self.copy, [self._tier], unsealed=True) as reader:
            try:
                yield reader
            except Corrupt as error:
                raise reader.faults.get(self._tier.name, error) from None

    def _stat(self, name: str, size: int) -> Stat:
        """Check the size of a stored file. `stat` may be stale, so a mismatch is confirmed by a read."""
        tier, path = self._tier, self._files.path_of(name)
        stat = tier.stat(path)
        if stat and stat.size == size:
            return stat
        is_right = stat is None
        with suppress(Frozen):
            is_right = len(tier.open(path)(max(size - 1, 0), 2)) == min(size, 1)
        if not is_right:
            raise Corrupt(f"{tier.describe(path)} does not have the {size} bytes that were saved")
        return Stat(size, tier.modified(path))
