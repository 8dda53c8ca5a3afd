"""The drivers for file systems: memory, local and shared."""

import errno
import fcntl
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import ClassVar, TypeVar

from tierctl._native import FileView
from tierctl.errors import Denied, Full, Missing, TierError, Unreachable
from tierctl.tiers.blocks import BLOCK
from tierctl.tiers.driver import Driver, Entry, ReadAt, Space, Stream
from tierctl.tiers.drivers.direct_io import DirectFile
from tierctl.tiers.drivers.folders import entries_of, is_folder, remove_folder
from tierctl.tiers.drivers.folders import sync_folder as sync_folder
from tierctl.tiers.drivers.mounts import MEMORY_TYPES, NETWORK_TYPES, mount_of
from tierctl.tiers.drivers.nfs import STALE_ATTEMPTS, insist, revalidate
from tierctl.tiers.layout import temporary_name
from tierctl.tiers.threads import for_each

T = TypeVar("T")

_FOLDER_ATTEMPTS = 8
_OPEN_ON_NFS = re.compile(r"\.nfs[0-9A-Fa-f]+")
_ERRORS: dict[int | None, type[TierError]] = {
    errno.ENOENT: Missing,
    errno.ENOSPC: Full,
    errno.EDQUOT: Full,
    errno.EFBIG: Full,
    errno.EACCES: Denied,
    errno.EPERM: Denied,
    errno.EROFS: Denied,
}


class PosixDriver(Driver):
    """Publishes a file by writing it under a unique name, syncing, renaming and syncing the folder."""

    direct: ClassVar[bool] = True
    caches_names: ClassVar[bool] = False
    """Whether "not found" may be out of date, or the answer to a request that was sent twice."""

    @classmethod
    def resolve(cls, path: str, base: str) -> str:
        if "://" in path:
            raise ValueError("this driver takes a folder; a URL needs driver s3 or fsspec")
        return super().resolve(path, base)

    def list(self, folder: str) -> Sequence[Entry]:
        with suppress(Missing), self._accessing(folder) as path:
            return self._insist(partial(entries_of, path), path)
        return []

    def read(self, name: str, offset: int, into: memoryview) -> int:
        return self.open(name)(offset, into)

    def open(self, name: str) -> ReadAt:
        with self._accessing(name) as path:
            opening = partial(DirectFile, path, os.O_RDONLY, direct=self.direct)
            file = self._insist(opening, path)

        def read_at(offset: int, into: memoryview) -> int:
            nonlocal file
            with self._accessing(name):
                for _ in range(STALE_ATTEMPTS):
                    try:
                        return file.read_at(offset, into)
                    except OSError as error:
                        if error.errno != errno.ESTALE:
                            raise
                    # Another client replaced or deleted the file.
                    file = self._insist(opening, path)
                return file.read_at(offset, into)

        return read_at

    def write(self, name: str, stream: Stream) -> None:
        with self._accessing(name) as path:
            folder = os.path.dirname(path)
            temporary = os.path.join(folder, temporary_name())
            try:
                file = self.create_in(folder, partial(self._create, temporary, stream))
                try:
                    self._fill(file, stream)
                    written = os.fstat(file.fileno()) if self.caches_names else None
                except BaseException:
                    with suppress(OSError):  # The first error is the one that tells the cause.
                        file.close()
                    raise
                self._close(file)
                insist(partial(self._publish, temporary, path, written, stream), path)
            except BaseException:
                with suppress(OSError):
                    insist(partial(os.unlink, temporary), temporary)
                raise
            sync_folder(folder)

    def delete(self, name: str) -> None:
        with suppress(Missing), self._accessing(name) as path:
            self._insist(partial(os.unlink, path), path)
            sync_folder(os.path.dirname(path))

    def modified(self, name: str) -> float:
        with self._accessing(name) as path:
            return self._stat(path).st_mtime

    def tidy(self, folder: str) -> None:
        with self._accessing(folder) as path:
            self._remove_if_empty(path)

    def space(self) -> Space | None:
        with self._accessing(""):
            found = insist(lambda: os.statvfs(self._nearest_folder()), self.path)
        total = found.f_blocks * found.f_frsize
        return Space(found.f_bavail * found.f_frsize, total) if total else None

    def create_folder(self, name: str) -> None:
        with self._accessing(name) as path:
            self.create_in(path, partial(os.stat, path))

    def adopt(self, source: str, name: str) -> bool:
        """Give a file of this file system that name too, synced. False where it has no hard links."""
        with self._accessing(name) as path:
            with open(source, "rb") as file:
                os.fsync(file.fileno())
            try:
                self.create_in(os.path.dirname(path), partial(os.link, source, path))
            except OSError as error:
                if error.errno in (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                    return False
                raise
            sync_folder(os.path.dirname(path))
        return True

    def create_in(self, folder: str, create: Callable[[], T]) -> T:
        """Makes the folder if it is missing, and again if another process tidies it away meanwhile."""
        for attempt in range(_FOLDER_ATTEMPTS):
            try:
                if attempt:
                    self.make_folder(folder)
                return create()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                if error.errno == errno.ESTALE or (attempt and self.caches_names):
                    revalidate(folder)
        self.make_folder(folder)
        return create()

    def make_folder(self, folder: str) -> None:
        parent = os.path.dirname(folder)
        if folder == self.path:
            self._require_mounted()
        mode = 0o700 if self.per_node and folder.startswith(self._private_from()) else 0o777
        with suppress(FileExistsError):  # Another node was faster, or NFS sent the request twice.
            try:
                os.mkdir(folder, mode)
            except FileNotFoundError:
                self.make_folder(parent)
                os.mkdir(folder, mode)
        sync_folder(parent)

    def _insist(self, call: Callable[[], T], path: str) -> T:
        return insist(call, path, doubt_missing=self.caches_names)

    def _stat(self, path: str) -> os.stat_result:
        if self.caches_names:
            with suppress(PermissionError):  # Only opening a file makes NFS fetch its attributes anew.
                os.close(self._insist(partial(os.open, path, os.O_RDONLY | os.O_NONBLOCK), path))
        return insist(partial(os.stat, path), path)

    def _nearest_folder(self) -> str:
        path = self.path
        while path != os.path.dirname(path) and not is_folder(path):
            path = os.path.dirname(path)
        return path

    def _remove_if_empty(self, path: str) -> None:
        """Folders that hold only folders count as empty."""
        with suppress(FileNotFoundError):
            if self._insist(partial(remove_folder, path), path):
                return
            entries = insist(partial(entries_of, path), path)
            names = [entry.name for entry in entries if not entry.is_folder]
            if names and all(map(_OPEN_ON_NFS.fullmatch, names)):
                raise OSError(errno.EBUSY, "a deleted file is still open on an NFS client")
            for entry in entries:
                if entry.is_folder:
                    self._remove_if_empty(os.path.join(path, entry.name))
            if not names:
                insist(partial(remove_folder, path), path)

    def _private_from(self) -> str:
        return self.path + os.sep

    def _create(self, path: str, stream: Stream) -> DirectFile:
        # The name is random. On a shared file system it exists only if lfs or a repeated request made it.
        flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if self.per_node else os.O_NOFOLLOW)
        return DirectFile(path, flags, 0o600 if self.per_node else 0o666, direct=self.direct)

    def _fill(self, file: DirectFile, stream: Stream) -> None:
        size = 0

        def placed() -> Iterator[tuple[int, memoryview]]:
            nonlocal size
            for block in stream:
                size += len(block.data)
                yield size - len(block.data), block.data

        # Reserved space lets direct writes to a disk run side by side.
        reserve = self.per_node and stream.size > BLOCK
        if reserve:
            file.reserve(stream.size)
        width = min(self.parallelism, 1 + stream.size // BLOCK)
        for_each(lambda piece: file.write_at(*piece), placed(), width)
        if reserve:
            os.ftruncate(file.fileno(), size)
        file.sync()

    def _close(self, file: DirectFile) -> None:
        file.close()

    def _publish(self, temporary: str, path: str, written: os.stat_result | None, stream: Stream) -> None:
        stream.alive()
        try:
            os.rename(temporary, path)
        except FileNotFoundError:
            # If the server's answer was lost, the repeated request fails because the first one worked.
            revalidate(os.path.dirname(path))
            if not (written and os.path.samestat(written, self._stat(path))):
                raise

    def _require_mounted(self) -> None:
        parent = os.path.dirname(self.path)
        if not self.per_node and not is_folder(parent):
            raise Unreachable(f"{parent} does not exist; mount it, or create it if the path is right")

    @contextmanager
    def _accessing(self, name: str) -> Iterator[str]:
        """Gives the file's path, and turns the system's errors into a driver's."""
        path = os.path.join(self.path, name)
        try:
            yield path
        except OSError as error:
            if error.errno == errno.ENOENT:
                self._require_mounted()
            raise self._explain(path, error) from error

    def _explain(self, path: str, error: OSError) -> TierError:
        advice = "; if this lasts, mount the file system again" if error.errno == errno.ESTALE else ""
        return _ERRORS.get(error.errno, Unreachable)(f"{path}: {error.strerror or error}{advice}")


class SharedDriver(PosixDriver):
    """Any POSIX file system that all nodes see."""

    caches_names = True

    def inspect(self) -> Sequence[str]:
        if (kind := mount_of(self.path).type) in MEMORY_TYPES:
            return [f"{self.path} is on {kind}, which does not survive a reboot"]
        return ()


class LocalDriver(SharedDriver):
    """A disk of one node."""

    per_node = True
    caches_names = False

    def inspect(self) -> Sequence[str]:
        if (kind := mount_of(self.path).type) in NETWORK_TYPES:
            return [f"{self.path} is on {kind}, which other nodes see too; use driver shared"]
        return super().inspect()


class MemoryDriver(PosixDriver):
    """A node's tmpfs. Its large files are slots of a trainer's pool, which are reused once unlinked."""

    per_node = True
    in_memory = True
    direct = False

    def map(self, name: str) -> memoryview:
        """The mapping holds a shared lock, by which the pool knows to leave the slot alone."""
        with self._accessing(name) as path, open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            opened = os.fstat(file.fileno())
            if not os.path.samestat(opened, os.stat(path)):
                raise Missing(f"{path} was replaced")
            return memoryview(FileView(file.fileno()) if opened.st_size else b"")

    def create_in(self, folder: str, create: Callable[[], T]) -> T:
        def create_in_own() -> T:
            os.stat(folder)  # Once the folder is there, its owner is settled.
            self._require_own()
            return create()

        self._require_own()
        return super().create_in(folder, create_in_own)

    def list(self, folder: str) -> Sequence[Entry]:
        self._require_own()
        return super().list(folder)

    def inspect(self) -> Sequence[str]:
        if (kind := mount_of(self.path).type) not in MEMORY_TYPES:
            return [f"{self.path} is on {kind}, not tmpfs: saves will be slower, and a GPU cannot pin it"]
        return ()

    def _private_from(self) -> str:
        return self.path

    def _require_own(self) -> None:
        """Anyone can create a name in /dev/shm, and would then decide what a restore reads."""
        with suppress(Missing), self._accessing(""):
            if os.lstat(self.path).st_uid not in (os.geteuid(), 0):
                raise Denied(f"{self.path} belongs to another user; put ${{USER}} into the tier's path")
