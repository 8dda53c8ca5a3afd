"""The files of the memory pool. A hard link puts a filled one into its checkpoint."""

import fcntl
import io
import os
import secrets
import struct
from collections.abc import Iterator
from contextlib import suppress

from tierctl._native import Arena
from tierctl.engine.memory import forks
from tierctl.errors import Error
from tierctl.tiers import layout
from tierctl.tiers.tier import Tier

_WHOLE_FILE_FOR_WRITING = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


class Slot:
    """Belongs to the process that holds its lock. Raises OSError where another does."""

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
        while True:  # Until it is locked, another process can take a new file for an orphan.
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
        """Someone has wiped the tier."""
        try:
            return not os.path.samestat(os.stat(self.path), os.fstat(self._file.fileno()))
        except OSError:
            return True

    @property
    def is_occupied(self) -> bool:
        return os.fstat(self._file.fileno()).st_nlink > 1

    @property
    def is_being_read(self) -> bool:
        """Whether a reader has it mapped, which can outlast its checkpoint."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return False

    def claim(self, size: int) -> None:
        """Grow in name only, which takes no time and tells the node's other ranks that the room is taken."""
        if size > self.size:
            self.arena = None if self.arena is not None and self.arena.size > self.size else self.arena
            os.ftruncate(self._file.fileno(), size)

    def map(self, size: int) -> Arena:
        """The slot as memory of exactly this size. The spare addresses let a state grow a little."""
        if self.arena is None or size > self.arena.limit:
            self.arena = None
            self.arena = Arena(self._file.fileno(), size + size // 16 + (1 << 20))
        if self.arena.size != size or self.size != size:
            self.arena.resize(size)
        return self.arena

    def discard(self) -> None:
        """A checkpoint that links to the file keeps it."""
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        self.arena = None
        self._file.close()


def residents_of(tier: Tier) -> list[str]:
    """The checkpoints that take up memory, sealed or not: the diverged ones first, and then the oldest."""

    def order(id: str) -> tuple[bool, layout.Position]:
        is_healthy = True
        with suppress(Error):  # It is not sealed, or has just gone.
            is_healthy = not tier.manifest(id).diverged
        return is_healthy, layout.parse_id(id)[1]

    ids = [
        entry.name
        for entry in tier.list_folder()
        if layout.is_id(entry.name) and not layout.is_scratch(entry.name)
    ]
    return sorted(filter(tier.files, ids), key=order)


def adopt_orphans(tier: Tier) -> Iterator[Slot]:
    """The slots that dead processes left. Their pages exist already, which saves seconds."""
    for entry in tier.list_folder(layout.POOL):
        path = os.path.join(tier.locate(layout.POOL), entry.name)
        with suppress(OSError):
            if os.lstat(path).st_uid == os.geteuid():  # Its owner could read and change each save.
                yield Slot(path)


def remove_orphans(tier: Tier) -> None:
    for slot in adopt_orphans(tier):
        slot.discard()
    tier.tidy(layout.POOL)
