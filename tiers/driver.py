"""What a driver must do. It knows bytes, and nothing of checkpoints."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tierctl.tiers.blocks import BLOCK, Block
from tierctl.tiers.util.urls import require_clear

ReadAt = Callable[[int, memoryview], int]
"""`Driver.read` of one particular file."""


class Entry(NamedTuple):
    name: str
    is_folder: bool = False


class Space(NamedTuple):
    free: int
    total: int


class Stat(NamedTuple):
    """What the storage knows of a file without reading it."""

    size: int
    modified: float | None = None
    crc32c: int | None = None
    """Of the whole file, if the store compared it with the bytes when they arrived."""
    version: str | None = None
    """Changes whenever the file is replaced, as an ETag does."""


class Thaw(NamedTuple):
    """How many seconds it usually takes until a frozen file can be read, from the first request."""

    shortest: float
    longest: float


@dataclass
class Stream:
    """The blocks of one file, in order. They can be iterated once, and the iteration may raise."""

    blocks: Iterable[Block]
    size: int
    """The file will have at most this many bytes."""
    bulk: bool = True
    """False for manifests, marks and the like, which must stay readable without a thaw."""
    alive: Callable[[], None] = lambda: None
    """Puts off the write's deadline, as taking a block does; raises Unreachable once that has passed.

    A driver calls it while it is slow between blocks, and just before it makes the file appear.
    """

    def __iter__(self) -> Iterator[Block]:
        return iter(self.blocks)

    @classmethod
    def of(cls, data: bytes) -> "Stream":
        return cls([Block.of(data)] if data else [], len(data), bulk=False)


class Options(BaseModel):
    """The keys that a driver adds to its tier in the policy."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    region: str | None = Field(default=None, min_length=1)
    """Where the user says that the tier lies."""


class Driver(ABC):
    """A place for files, whose names are relative and separated by "/".

    Methods are called from several threads at once. They raise Missing, Frozen, Full, Denied or
    Unreachable from `tierctl.errors`. The caller sets deadlines, so a method may simply block.
    The constructor must not touch the storage.
    """

    options_type: ClassVar[type[Options]] = Options
    per_node: ClassVar[bool] = False
    """Whether each node has a place of its own under this path."""
    in_memory: ClassVar[bool] = False
    """Whether the path is a folder in which a trainer can keep its pool."""
    checks_writes = False
    """Whether the store itself compared what it received with the blocks' checksums."""
    checks_late = False
    """Whether that comes only once the file has appeared, so that a killed writer can leave a bad one."""
    parallelism = 8
    """How many reads at once get the most out of the storage."""
    read_size = BLOCK
    """How much a restore should read at a time: whole MiB, and more where a request costs much."""
    timeout = 60.0
    """The tier's, set before the first call. Retries that outlast it without progress come too late."""
    minimum_storage = 0.0
    """For how many seconds a bulk file is billed, however soon it is deleted."""

    def __init__(self, path: str, options: Any) -> None:
        self.path = path
        self.options = options

    @classmethod
    def resolve(cls, path: str, base: str) -> str:
        """The one spelling of `path`, for a policy in the folder `base`. ValueError if it is none."""
        if "://" in path:
            require_clear(path)
            return path.rstrip("/")
        return os.path.normpath(os.path.join(base, os.path.expanduser(path)))

    @abstractmethod
    def list(self, folder: str) -> Sequence[Entry]:
        """What lies directly in `folder`; nothing if there is no such folder."""

    @abstractmethod
    def read(self, name: str, offset: int, into: memoryview) -> int:
        """Fill `into` from `offset` on. Returns the count, which is short only at the file's end."""

    @abstractmethod
    def write(self, name: str, stream: Stream) -> None:
        """Store the file durably, replacing one of that name. It appears whole or not at all."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove the file durably. One that does not exist counts as removed."""

    def open(self, name: str) -> ReadAt:
        """For many reads of one file, where opening it costs something."""
        return partial(self.read, name)

    def map(self, name: str) -> memoryview | None:
        """The file's bytes without a copy, if they lie in memory."""
        return None

    def modified(self, name: str) -> float | None:
        """When the file was last written, in seconds since 1970, if the storage knows."""
        return None

    def stat(self, name: str) -> Stat | None:
        """Describe the file without reading or thawing it. None if the storage cannot."""
        return None

    def sync(self, folder: str) -> None:
        """Make the folder's files durable, where one can be seen before its `write` has done so."""
        return

    def tidy(self, folder: str) -> None:
        """Remove what remains of a folder whose files were deleted, unless other files lie there."""
        return

    def space(self) -> Space | None:
        """None where there is no limit, or it is unknown."""
        return None

    def thaw(self, name: str) -> Thaw | None:
        """Start making a frozen file readable, unless that is under way. None if it is readable now."""
        return None

    def region(self) -> str | None:
        """Where the storage itself says that it lies. None if it has no such notion."""
        return None

    def inspect(self) -> Sequence[str]:
        """Warnings about how the storage is set up, for `tierctl check`."""
        return ()
