"""The drivers for a node's own storage: its disk and its memory."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tierctl._native import FileView
from tierctl.errors import Missing
from tierctl.tiers.driver import Entry, Stream
from tierctl.tiers.drivers.direct_io import DirectFile
from tierctl.tiers.drivers.early_file import EarlyFile
from tierctl.tiers.drivers.mounts import MEMORY_TYPES, NETWORK_TYPES, mount_of
from tierctl.tiers.drivers.posix import PosixDriver, SharedDriver
from tierctl.tiers.util.log import ignoring


class LocalDriver(SharedDriver):
    """The driver for a disk of one node."""

    per_node = True
    caches_names = False

    def __init__(self, path: str, options: Any) -> None:
        super().__init__(path, options)
        self.early_files: dict[str, EarlyFile] = {}
        """By name, the files from `create_early` that `write` is to continue."""

    def write(self, name: str, stream: Stream) -> None:
        if not stream.size:
            stream = replace(stream, blocks=list(stream))  # It has no bytes, but may raise.
            if self._create_empty(name, stream):
                return
        super().write(name, stream)

    def discard(self, name: str) -> None:
        with suppress(Missing), self._accessing(name) as path:
            os.unlink(path)

    def _create_empty(self, name: str, stream: Stream) -> bool:
        """Create an empty file, which is whole at once and so needs no rename. False if the name is taken."""
        with self._accessing(name) as path, suppress(FileExistsError):
            stream.alive()
            file = self.create_in(folder := os.path.dirname(path), partial(self._create, path, stream))
            try:
                file.sync()
            finally:
                file.close()
            self._sync(folder)
            return True
        return False

    def create_early(self, folder: str, size: int) -> EarlyFile:
        with self._accessing(folder) as path:
            return self.create_in(path, partial(EarlyFile, path, size))

    def _open(self, name: str, temporary: str, stream: Stream) -> DirectFile:
        if name in self.early_files:
            os.stat(os.path.dirname(temporary))  # If it is missing, the caller creates it and calls again.
        if early := self.early_files.pop(name, None):
            with ignoring(OSError, doing="naming a file that was written early"):
                early.link(temporary)
                return early
            early.close()
        return super()._open(name, temporary, stream)

    def inspect(self) -> Sequence[str]:
        if (kind := mount_of(self.path).type) in NETWORK_TYPES:
            return [f"{self.path} is on {kind}, which other nodes see too; use driver shared"]
        return super().inspect()


class MemoryDriver(PosixDriver):
    """The driver for a node's tmpfs. Its large files are slots of a trainer's pool, reused once unlinked."""

    per_node = True
    in_memory = True
    direct = False
    _is_mount_known = False

    def list(self, folder: str) -> Sequence[Entry]:
        if not self._is_mount_known:
            # A subclass may do more than access the tmpfs.
            self.may_hang = type(self) is not MemoryDriver or mount_of(self.path).type not in MEMORY_TYPES
            self._is_mount_known = True
        return super().list(folder)

    def map(self, name: str) -> memoryview:
        """Map the file. The mapping holds a shared lock, which keeps the pool from reusing the slot."""
        with self._accessing(name) as path, open(path, "rb") as file:
            self._require_own(name)  # It may have appeared since the first check.
            fcntl.flock(file, fcntl.LOCK_SH)
            opened = os.fstat(file.fileno())
            if not os.path.samestat(opened, os.stat(path)):
                raise Missing(f"{path} was replaced")
            return memoryview(FileView(file.fileno()) if opened.st_size else b"")

    def inspect(self) -> Sequence[str]:
        if (kind := mount_of(self.path).type) not in MEMORY_TYPES:
            return [f"{self.path} is on {kind}, not tmpfs: saves will be slower, and a GPU cannot pin it"]
        return ()
