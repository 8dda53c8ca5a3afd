"""Reads ranges of the files in a source's folder, from a file system or through a driver."""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO, TypeVar
from urllib.parse import unquote

from tierctl.engine.storage.locate import driver_for
from tierctl.errors import Corrupt, Denied, Error, Missing, TierError, UsageError
from tierctl.tiers import layout
from tierctl.tiers.driver import Driver
from tierctl.tiers.drivers import driver_type
from tierctl.tiers.util.urls import without_password
from tierctl.tiers.watchdog import Watchdog

R = TypeVar("R")

TIER = "source"
"""The name that a source has where a tier's is expected."""
BLOCK = 64 << 10
"""The least that one request reads for a library that parses a file."""


class Files(ABC):
    """The files in one folder. Every call has a timeout, and errors name the file without any password."""

    parallelism = 1
    """How many small requests to make at once."""
    request_size = 16 << 20
    """The most bytes of tensors in one request, and so the size of each thread's buffer."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._watchdog = Watchdog(TIER, Driver.timeout)
        self._sizes: dict[str, int] = {}

    def describe(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}" if name else self.location

    def local_path(self, name: str) -> str | None:
        """The file's path, if a library can open it."""
        return None

    def names(self) -> list[str]:
        """The names of the files and folders in the folder."""
        return sorted(self.call("", self._names))

    def size(self, name: str) -> int:
        if name not in self._sizes:
            self._sizes[name] = self.call(name, partial(self._size, name))
        return self._sizes[name]

    def modified(self, name: str) -> float | None:
        return self.call(name, partial(self._modified, name))

    def read_ranges(self, name: str, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """Fills each buffer with the bytes at its offset. They share a timeout, since each costs a thread."""
        counts = self.call(name, partial(self._read, name, ranges))
        for (offset, into), count in zip(ranges, counts, strict=True):
            if count < len(into):
                raise self.truncated(name, offset + count, offset + len(into))

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        """Returns `size` bytes from `offset` on, or all of them."""
        data = bytearray(self.size(name) - offset if size is None else size)
        self.read_ranges(name, [(offset, memoryview(data))])
        return bytes(data)

    @contextmanager
    def open(self, name: str, offset: int, size: int) -> Iterator[IO[bytes]]:
        """Yields a range of a file as a file. A failed read is raised even if a library has replaced it."""
        file = _Range(self, name, offset, size)
        try:
            yield file  # type: ignore[misc]
        except Exception:
            if file.failure:
                raise file.failure from None
            raise

    def require_inside(self, name: object, listed_in: str) -> None:
        """Raises unless `name`, which the file `listed_in` gives, stays within the folder."""
        if not (isinstance(name, str) and layout.is_inside(name) and layout.is_inside(unquote(name))):
            raise Corrupt(f"{self.describe(listed_in)} names {name!r:.200}, which is outside its folder")

    def require_listed(self, name: str, listed_in: str) -> int:
        """Returns the size of a file that the file `listed_in` names."""
        self.require_inside(name, listed_in)
        try:
            return self.size(name)
        except Missing:
            problem = f"{self.describe(name)} is absent, although {listed_in} names it"
            raise Corrupt(f"{problem}; the checkpoint is incomplete") from None

    def truncated(self, name: str, size: int, needed: int) -> Corrupt:
        return Corrupt(f"{self.describe(name)} is truncated: it has {size} bytes, and needs {needed}")

    def call(self, name: str, call: Callable[[], R]) -> R:
        """Runs `call`, which accesses the file `name`, with the timeout."""
        try:
            return self._watchdog.call(call)
        except TierError as error:
            cause = error.__cause__ or error
            if isinstance(cause, OSError):
                kind = {FileNotFoundError: Missing, PermissionError: Denied}.get(type(cause), type(error))
                raise kind(f"cannot read {self.describe(name)}: {cause.strerror or cause}") from None
            why = str(cause).removeprefix(f"{self.describe(name)}: ")
            raise type(error)(f"cannot read {self.describe(name)}: {why}") from None

    @abstractmethod
    def _names(self) -> list[str]: ...
    @abstractmethod
    def _size(self, name: str) -> int: ...
    @abstractmethod
    def _modified(self, name: str) -> float | None: ...
    @abstractmethod
    def _read(self, name: str, ranges: Sequence[tuple[int, memoryview]]) -> list[int]: ...


class LocalFiles(Files):
    """A folder of a file system. Unlike a tier, it is read through the page cache, which ranks share."""

    request_size = 8 << 20

    def local_path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def _names(self) -> list[str]:
        return os.listdir(self.location)

    def _size(self, name: str) -> int:
        return os.path.getsize(self.local_path(name))

    def _modified(self, name: str) -> float:
        return os.path.getmtime(self.local_path(name))

    def _read(self, name: str, ranges: Sequence[tuple[int, memoryview]]) -> list[int]:
        def fill(offset: int, into: memoryview) -> int:
            done = 0
            while done < len(into) and (count := os.preadv(file.fileno(), [into[done:]], offset + done)):
                done += count
            return done

        with open(self.local_path(name), "rb", buffering=0) as file:
            return [fill(offset, into) for offset, into in ranges]


class RemoteFiles(Files):
    """A folder at a URL. The query of a web address, such as a signature, is sent for each of its files."""

    def __init__(self, url: str) -> None:
        url, self._query = split_query(url)
        kind = driver_type(driver_for(url))
        try:
            self._driver = kind(kind.resolve(url, ""), kind.options_type())
        except ValueError as error:
            raise UsageError(f"the source cannot be used: {error}") from None
        super().__init__(without_password(url))
        self.parallelism = self._driver.parallelism

    def _names(self) -> list[str]:
        return [
            split_query(entry.name, is_web=bool(self._query))[0] for entry in self._driver.list(self._query)
        ]

    def _size(self, name: str) -> int:
        stat = self._driver.stat(name + self._query)
        assert stat  # Both drivers support it.
        return stat.size

    def _modified(self, name: str) -> float | None:
        return self._driver.modified(name + self._query)

    def _read(self, name: str, ranges: Sequence[tuple[int, memoryview]]) -> list[int]:
        return [self._driver.read(name + self._query, offset, into) for offset, into in ranges]


def other_format(described: str, start: bytes, expected: str) -> Corrupt:
    """Returns the error for a file that begins with `start`, which is not how `expected` begins."""
    if start.startswith(b"version h"):
        return Corrupt(f'{described} is a pointer of Git LFS, and not {expected}; run "git lfs pull"')
    return Corrupt(f"{described} is not {expected}" if start else f"{described} is empty")


def split_query(url: str, *, is_web: bool = False) -> tuple[str, str]:
    """Splits a web address before its "?". In other URLs, that character is part of a name."""
    if not (is_web or re.match(r"https?://", url, re.I)):
        return url, ""
    address, mark, query = url.partition("?")
    return address, mark + query


class _Range(io.RawIOBase):
    """A range of a file, as a seekable file. Small reads are served from a few cached blocks."""

    def __init__(self, files: Files, name: str, start: int, size: int) -> None:
        self.failure: Error | None = None
        self._size, self._position = size, 0
        self._files, self._name, self._start = files, name, start
        self._block = lru_cache(4)(
            lambda number: files.read(name, start + number * BLOCK, min(BLOCK, size - number * BLOCK))
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: object) -> int:
        into = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]  # type: ignore[arg-type]
        try:
            if len(into) > BLOCK:
                self._read_large(self._position, into)
            else:
                self._copy_from_blocks(into)
        except Error as error:
            self.failure = error
            raise
        self._position += len(into)
        return len(into)

    def _read_large(self, offset: int, into: memoryview) -> None:
        """Reads in several requests, since each must end within the timeout, into memory of its own."""
        for done in range(0, len(into), most := self._files.request_size):
            piece = into[done : done + most]
            piece[:] = self._files.read(self._name, self._start + offset + done, len(piece))

    def _copy_from_blocks(self, into: memoryview) -> None:
        done = 0
        while done < len(into):
            number, skipped = divmod(self._position + done, BLOCK)
            piece = self._block(number)[skipped : skipped + len(into) - done]
            into[done : done + len(piece)] = piece
            done += len(piece)
