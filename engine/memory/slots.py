"""The slots of the memory pool: tmpfs files, each of which holds one rank's snapshot."""

import fcntl
import io
import os
import secrets
import struct
from collections.abc import Iterator
from contextlib import suppress

from tierctl._native import Arena, FileView, numa_node_of
from tierctl.engine.memory import forks
from tierctl.errors import Error, Missing
from tierctl.tiers import layout
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring

_WHOLE_FILE_FOR_WRITING = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


class Slot:
    """One file of the pool. A hard link makes a filled slot part of a checkpoint, without a copy.

    A slot belongs to the process that holds its lock. Opening another process's slot raises OSError.
    """

    def __init__(self, path: str, *, create: bool = False) -> None:
        self.path = path
        self.arena: Arena | None = None
        flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if create else 0)
        with forks.postponed:
            self._file = forks.not_inherited(io.FileIO(os.open(path, flags, 0o600), "r+"))
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _WHOLE_FILE_FOR_WRITING)
        except OSError:
            self._file.close()
            raise

    @classmethod
    def create(cls, tier: Tier) -> "Slot":
        while True:  # Until it is locked, another process can adopt the new file as an orphan.
            path = os.path.join(tier.locate(layout.POOL), f"slot-{secrets.token_hex(4)}")
            with suppress(BlockingIOError):
                if not (slot := cls(path, create=True)).is_lost:
                    return slot
                slot.discard()

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    @property
    def is_lost(self) -> bool:
        """Whether the file has been deleted from the pool, as when someone wipes the tier."""
        try:
            return not os.path.samestat(os.stat(self.path), os.fstat(self._file.fileno()))
        except OSError:
            return True

    @property
    def is_linked(self) -> bool:
        """Whether a checkpoint links to the file."""
        return os.fstat(self._file.fileno()).st_nlink > 1

    @property
    def is_being_read(self) -> bool:
        """Whether a reader has the file mapped. That can outlast the file's checkpoint."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return False

    def claim(self, size: int) -> None:
        """Grows the file without allocating pages. That is instant, and other ranks see the room as taken."""
        if size > self.size:
            if self.arena is not None and self.arena.size > self.size:  # Someone has truncated the file.
                self.arena = None
            os.ftruncate(self._file.fileno(), size)

    def map(self, size: int, numa_node: int | None = None) -> Arena:
        """Maps the slot at exactly this size, with spare address space so that a state can grow a little."""
        if self.arena is None or size > self.arena.limit:
            self.arena = None
            self.arena = Arena(self._file.fileno(), size + size // 16 + (1 << 20))
        if numa_node is not None:
            self.arena.place(numa_node)
        if self.arena.size != size or self.size != size:
            self.arena.resize(size)
        return self.arena

    def discard(self) -> None:
        """Removes the slot from the pool. A checkpoint that links to the file keeps its data."""
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        self.arena = None
        self._file.close()


def residents_of(tier: Tier) -> list[str]:
    """The checkpoints in memory, sealed or not, in the order of eviction: diverged first, then oldest."""

    def order(id: str) -> tuple[bool, layout.Position]:
        is_healthy = True
        # Without a manifest, the checkpoint is not sealed or has just been deleted.
        with ignoring(Error, doing="reading the manifest of a checkpoint in memory"), suppress(Missing):
            is_healthy = not tier.manifest(id).diverged
        return is_healthy, layout.parse_id(id)[1]

    names = (entry.name for entry in tier.list_folder())
    ids = [name for name in names if layout.is_id(name) and not layout.is_scratch(name)]
    return sorted(filter(tier.files, ids), key=order)


def adopt_orphans(tier: Tier, numa_node: int | None = None) -> Iterator[Slot]:
    """Takes over the slots that dead processes left. Their pages are allocated, which saves seconds.

    Those on `numa_node` come first, so that the others are left for the ranks whose GPUs are beside them.
    """
    paths = [os.path.join(tier.locate(layout.POOL), entry.name) for entry in tier.list_folder(layout.POOL)]
    if numa_node is not None:
        paths.sort(key=lambda path: numa_node_of_file(path) != numa_node)
    for path in paths:
        with ignoring(OSError, doing="taking over a slot"), suppress(BlockingIOError):  # It is in use.
            if os.lstat(path).st_uid == os.geteuid():  # Another owner could read and change each save.
                yield Slot(path)


def numa_node_of_file(path: str) -> int | None:
    """Returns the NUMA node that holds the first page of a tmpfs file, or None if that is not known."""
    with ignoring(OSError, doing="finding the NUMA node of a slot"):
        with io.FileIO(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            node = numa_node_of(FileView(file.fileno()))
        return node if node >= 0 else None
    return None


def remove_orphans(tier: Tier) -> None:
    for slot in adopt_orphans(tier):
        slot.discard()
    tier.tidy(layout.POOL)
