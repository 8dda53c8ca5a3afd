"""The files of one run's folder on one tier, stored through a driver."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from tierctl.errors import Corrupt, Denied, Missing
from tierctl.tiers import layout
from tierctl.tiers.blocks import Buffers, Source
from tierctl.tiers.driver import Driver, Entry, Space, Stat, Stream
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE
from tierctl.tiers.format.manifest import Compression
from tierctl.tiers.known_files import KnownFiles
from tierctl.tiers.residency import require_residency
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import for_each
from tierctl.tiers.watchdog import Watchdog

R = TypeVar("R")

_FIRST_READ = 1 << 16
_DELETIONS_AT_ONCE = 1000
_SCAN_PAUSE = Backoff(60, 3600)
"""For how many seconds a scan of the run is not tried again, after it has found too many files."""


class TierFiles:
    """The methods of `Tier` that handle single files and folders. Names are relative to the run's folder.

    Every call to the driver has a timeout, and its errors name the tier.
    """

    def __init__(
        self,
        name: str,
        driver: Driver,
        run: str,
        timeout: float | None,
        compression: Compression | None = None,
        regions: Sequence[str] | None = None,
    ) -> None:
        """`compression` applies to new copies; an existing copy's manifest says how it is stored.

        With `regions`, nothing is listed or written until the tier is known to be in one of them.
        """
        self.compression = compression
        self.name = name
        self.driver = driver
        driver.timeout = timeout or driver.timeout
        self.run = run
        self.watchdog = Watchdog(name, timeout, lambda: driver.may_hang)
        self.known_files = KnownFiles()
        self.reported_sealed: Sequence[str] = ()
        """The checkpoints that the trainer has last reported to have committed here."""
        self.documents_read = 0
        """About how many manifests and marks the listings have read."""
        self._unchecked_regions = regions
        self._no_scan_until: dict[str, float] = {}
        self._failed_scans = Counter[str]()

    def require_residency(self) -> None:
        """Raise ResidencyViolation unless the tier is in an allowed region. Success is remembered."""
        if regions := self._unchecked_regions:
            self.watchdog.call(partial(require_residency, self.driver, regions))
            self._unchecked_regions = None

    def locate(self, name: str = "") -> str:
        """The full path or URL of a name."""
        return f"{self.driver.path}/{self.run}/{name}".rstrip("/")

    def describe(self, name: str) -> str:
        """The tier and the full path of a name, for a message."""
        return f'tier "{self.name}": {self.locate(name)}'

    def list_folder(self, folder: str = "") -> list[Entry]:
        self.require_residency()
        return list(self._call(self.driver.list, folder))

    def can_scan(self, start: str) -> bool:
        """Whether a scan of the run from `start` on is likely to give an answer."""
        return self.driver.can_scan and time.monotonic() >= self._no_scan_until.get(start, 0)

    def scan(self, folder: str = "", start: str = "") -> Mapping[str, Stat] | None:
        """The files at any depth in a folder, from `start` on. None if one request cannot list them."""
        if not self.can_scan(start):
            return None
        self.require_residency()
        self.known_files.is_in_use = True
        files = self._call(self.driver.scan, folder, start)
        if files is None and start:
            self._failed_scans[start] += 1
            self._no_scan_until[start] = time.monotonic() + _SCAN_PAUSE.delay(self._failed_scans[start])
        return files

    def open(self, name: str, buffers: Buffers | None = None, *, mapped: bool = False) -> Source:
        """Open a file for reads of ranges. With `mapped`, a file in memory is read without a copy."""
        if mapped and (whole := self._call(self.driver.map, name)) is not None:
            return lambda offset, size: whole[offset : offset + size]
        read_at = self._call(self.driver.open, name)
        take_buffer = (buffers or Buffers()).take

        def read(offset: int, size: int) -> memoryview:
            buffer = take_buffer(size)
            return buffer[: self.watchdog.call(partial(read_at, offset, buffer))]

        return read

    def read(self, name: str, limit: int = MAX_DOCUMENT_SIZE) -> bytes:
        """Read a whole small file. Raises Corrupt if it has more than `limit` bytes."""
        if len(data := self._read_start(name, limit + 1)) > limit:
            raise Corrupt(f"{self.describe(name)} is larger than {limit} bytes")
        return data

    def _read_start(self, name: str, most: int = MAX_DOCUMENT_SIZE + 1) -> bytes:
        """Read up to `most` bytes. The buffer grows with the file, so a high limit costs no memory."""
        data = bytearray()
        while len(data) < most:
            buffer = memoryview(bytearray(min(max(_FIRST_READ, 3 * len(data)), most - len(data))))
            count = self._call(self.driver.read, name, len(data), buffer)
            data += buffer[:count]
            if count < len(buffer):
                break
        return bytes(data)

    def write(self, name: str, content: bytes | Stream) -> None:
        self.require_residency()
        stream = Stream.of(content) if isinstance(content, bytes) else content
        if isinstance(content, bytes) and layout.has_manifest(name.partition("/")[0]):
            stream.stored = partial(self._remember, name, content)
        self.watchdog.write(partial(self.driver.write, f"{self.run}/{name}"), stream)

    def _remember(self, name: str, content: bytes, version: str) -> None:
        if self.driver.checks_writes:
            self.known_files.add(name, content, version)

    def delete(self, name: str) -> None:
        self._call(self.driver.delete, name)

    def delete_all(self, names: Sequence[str]) -> None:
        """Delete files in any order, in bulk if the driver can."""
        left: list[str] = []
        for first in range(0, len(names), _DELETIONS_AT_ONCE):
            batch = [f"{self.run}/{name}" for name in names[first : first + _DELETIONS_AT_ONCE]]
            left += self.watchdog.call(partial(self.driver.delete_many, batch))
        self._for_each_file(self.delete, [path.removeprefix(f"{self.run}/") for path in left])

    def modified(self, name: str) -> float | None:
        return self._call(self.driver.modified, name)

    def stat(self, name: str) -> Stat | None:
        return self._call(self.driver.stat, name)

    def sync(self, folder: str) -> None:
        """Make a folder's files durable. Their writer may not have synced them yet, or may be dead."""
        with ignoring(Missing, Denied, doing="syncing another writer's files"):
            self._call(self.driver.sync, folder)

    def tidy(self, folder: str = "") -> None:
        self._call(self.driver.tidy, folder)

    def space(self) -> Space | None:
        return self.watchdog.call(self.driver.space)

    def _for_each_file(self, call: Callable[[str], object], paths: list[str]) -> None:
        for_each(call, paths, min(self.driver.parallelism, 1 + len(paths) // 8))

    def _call(self, method: Callable[..., R], name: str, *arguments: Any) -> R:
        """Call a method of the driver on a name in the run's folder, with the timeout."""
        return self.watchdog.call(partial(method, f"{self.run}/{name}".rstrip("/"), *arguments))
