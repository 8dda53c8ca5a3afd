"""The interface that a storage driver implements. It is public.

A driver stores named files and knows nothing about checkpoints. Subclass `Driver`, implement `list`,
`read`, `write` and `delete`, and test the result with `tierctl.tiers.conformance.DriverSuite`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tierctl.tiers.blocks import BLOCK, Block
from tierctl.tiers.util.urls import require_unambiguous

ReadAt = Callable[[int, memoryview], int]
"""Reads one open file: it takes the `offset` and `into` of `Driver.read`, and returns the same count."""


class Entry(NamedTuple):
    """A file or a folder in a listing. `name` is the last component of its path."""

    name: str
    is_folder: bool = False


class Space(NamedTuple):
    """The free and total bytes of a tier's storage."""

    free: int
    total: int


class Stat(NamedTuple):
    """What the storage can report about a file without reading it."""

    size: int
    modified: float | None = None
    """When the file was last written, in seconds since 1970."""
    crc32c: int | None = None
    """The checksum of the whole file, if the storage verified it against the bytes that it received."""
    version: str | None = None
    """A value that changes whenever the file is replaced, such as an ETag."""


class Thaw(NamedTuple):
    """How long a thaw usually takes, in seconds from the first request until the file can be read."""

    shortest: float
    longest: float


@dataclass
class Stream:
    """The content of one file to be written, as blocks in order.

    A stream can be iterated only once. Iterating may raise any `BaseException`; the driver must then
    discard what it has written and let the exception propagate.
    """

    blocks: Iterable[Block]
    size: int
    """An upper bound on the file's size. The blocks may add up to less, as they do with compression."""
    bulk: bool = True
    """True for checkpoint data. False for manifests and other files that must never need a thaw."""
    alive: Callable[[], None] = lambda: None
    """Reports progress, which restarts the write's timeout. Raises Unreachable after a timeout.

    Taking the next block also reports progress. A driver calls this during slow work between blocks, and
    always just before it makes the file visible, so that a write that has timed out never appears later.
    """
    stored: Callable[[str], None] = lambda version: None
    """Takes the new file's `Stat.version`. A driver with `can_scan` calls it, which saves a later read."""

    def __iter__(self) -> Iterator[Block]:
        return iter(self.blocks)

    @classmethod
    def of(cls, data: bytes) -> "Stream":
        """A stream for a small file that must never need a thaw."""
        return cls([Block.of(data)] if data else [], len(data), bulk=False)


class Options(BaseModel):
    """The keys that a driver adds to its tier in the policy.

    Subclass it with pydantic fields, and set `Driver.options_type` to the subclass. `tierctl schema` shows
    each field's `description`. A `SecretStr` field is left out of the policy that is stored on tiers.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    region: str | None = Field(
        default=None, min_length=1, description="The tier's region, for residency. On s3, also for requests."
    )


class Driver(ABC):
    """The base class of drivers. A driver stores files under one path or URL.

    File and folder names are relative to `path` and separated by "/". Writing a file creates its folders.

    Methods are called from several threads at once. They may block, since the caller enforces the timeout.
    They report failures as Missing, Frozen, Full, Denied or Unreachable from `tierctl.errors`; other
    exceptions become Unreachable. Messages are shown and logged, so they must not contain secrets.
    """

    options_type: ClassVar[type[Options]] = Options
    """The model that validates this driver's keys in the policy."""
    per_node: ClassVar[bool] = False
    """Whether the same path refers to different storage on each node, as with a local disk."""
    in_memory: ClassVar[bool] = False
    """Whether the path is a folder in memory, in which a trainer can keep its staging pool."""
    checks_writes = False
    """Whether the storage verifies writes against the blocks' checksums, so that no read-back is needed."""
    checks_late = False
    """Whether that check happens after the file is visible, so that a killed writer can leave a bad file."""
    may_hang = True
    """Whether a call might never return. If not, it runs on the caller's thread, without a timeout."""
    parallelism = 8
    """The number of concurrent requests that gives the best throughput."""
    read_size = BLOCK
    """The bytes that a restore reads per request. Use whole MiB, and more if requests are expensive."""
    timeout = 60.0
    """The tier's timeout in seconds, set before the first call. Retries without progress must end by then."""
    minimum_storage = 0.0
    """The minimum storage duration in seconds: a bulk file is billed this long even if deleted earlier."""
    can_scan = False
    """Whether the driver implements `scan`."""
    tidy_size = 0
    """Writes of fewer bytes never leave anything for `tidy`, which is then not called for a small copy."""

    def __init__(self, path: str, options: Any) -> None:
        """`path` comes from `resolve`, and `options` is an `options_type`. Must not access the storage."""
        self.path = path
        self.options = options

    @classmethod
    def resolve(cls, path: str, base: str) -> str:
        """Return the canonical form of a tier's `path`, or raise ValueError if the driver cannot use it.

        `base` is the folder of the policy file, to which a relative path refers.
        """
        if "://" in path:
            require_unambiguous(path)
            return path.rstrip("/")
        return os.path.normpath(os.path.join(base, os.path.expanduser(path)))

    @abstractmethod
    def list(self, folder: str) -> Sequence[Entry]:
        """Return the files and folders directly in `folder`. A folder that does not exist is empty.

        The tier's root is "". Include temporary files, so that tierctl can delete those that a crash left.
        """

    @abstractmethod
    def read(self, name: str, offset: int, into: memoryview) -> int:
        """Fill `into` with the file's bytes from `offset` on, and return how many were read.

        The count may be less than `len(into)` only at the end of the file. Raises Missing if there is no
        such file, and Frozen if it needs a thaw.
        """

    @abstractmethod
    def write(self, name: str, stream: Stream) -> None:
        """Store the file durably, replacing any file of that name. It must appear whole or not at all.

        Until then the data may be kept in the same folder, under `tierctl.tiers.layout.temporary_name()`.
        Call `stream.alive()` just before the file becomes visible.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete the file durably. It is not an error if the file does not exist."""

    def discard(self, name: str) -> None:
        """Like `delete`, but the file may return after a power cut. Override it if that saves a sync."""
        self.delete(name)

    def delete_many(self, names: Sequence[str]) -> Sequence[str]:
        """Delete files durably in bulk, in any order. Returns the names that are left, for `delete`.

        It gets at most 1,000 names.
        """
        return names

    def scan(self, folder: str, start: str) -> Mapping[str, Stat] | None:
        """Return the files at any depth in `folder` whose names, relative to it, sort after `start`.

        It must show every write and deletion that has ended, on any machine. A file that may be frozen has
        no `version`. Returns None if the answer would take more than one request.
        """
        return None

    def open(self, name: str) -> ReadAt:
        """Return a thread-safe function for many reads of one file. Override it if opening is expensive."""
        return partial(self.read, name)

    def map(self, name: str) -> memoryview | None:
        """Return the file's bytes without copying them, or None if they are not in memory."""
        return None

    def modified(self, name: str) -> float | None:
        """Return when the file was last written, in seconds since 1970, or None if that is unknown."""
        return None

    def stat(self, name: str) -> Stat | None:
        """Return the file's metadata without reading or thawing it, or None if that is not supported."""
        return None

    def sync(self, folder: str) -> None:
        """Make the folder's files durable. Override it if a file can be visible before it is durable."""
        return

    def tidy(self, folder: str) -> None:
        """Remove the folder and its subfolders if they are empty. It must not delete any file."""
        return

    def space(self) -> Space | None:
        """Return the free and total bytes, or None if there is no limit or it is unknown."""
        return None

    def thaw(self, name: str) -> Thaw | None:
        """Start to thaw a frozen file, unless a thaw is in progress. Returns None if it is readable now."""
        return None

    def region(self) -> str | None:
        """Return the region that the storage reports for itself, or None if it has no regions."""
        return None

    def inspect(self) -> Sequence[str]:
        """Return warnings about the storage's configuration, for `tierctl check`. Leave no file behind."""
        return ()
