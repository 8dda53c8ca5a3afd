"""Remembers the manifests and small records that this process has written or read, with their versions."""

import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from tierctl.tiers.driver import Stat

_MAX_SIZE = 1 << 18
_MAX_TOTAL_SIZE = 1 << 24
_MAX_FILES = 1000
_LIFETIME = 3600.0
"""After this many seconds a file is read again, since damage on the store's disks changes no version."""


class _Known(NamedTuple):
    version: str
    data: bytes
    expiry: float


class KnownFiles:
    """The contents of small files on one tier. Each is used only while a scan shows the same version."""

    def __init__(self) -> None:
        self.is_in_use = False
        """Whether this process scans the tier. If it does not, nothing is kept."""
        self._lock = threading.Lock()
        self._files: dict[str, _Known] = {}

    def add(self, name: str, data: bytes, version: str) -> None:
        if self.is_in_use and len(data) <= _MAX_SIZE:
            with self._lock:
                self._files.pop(name, None)
                self._files[name] = _Known(version, data, time.monotonic() + _LIFETIME)
                total = sum(len(file.data) for file in self._files.values())
                while total > _MAX_TOTAL_SIZE or len(self._files) > _MAX_FILES:
                    total -= len(self._files.pop(next(iter(self._files))).data)

    def names(self) -> set[str]:
        with self._lock:
            return set(self._files)

    def current(self, names: set[str], scan: Mapping[str, Stat]) -> dict[str, bytes]:
        """Return the contents of those of `names` that are unchanged in `scan`, and forget the others."""
        now = time.monotonic()
        with self._lock:
            for name in names & self._files.keys():
                file, stat = self._files[name], scan.get(name)
                if not (stat and stat.version == file.version and now < file.expiry):
                    del self._files[name]
            return {name: self._files[name].data for name in names & self._files.keys()}
