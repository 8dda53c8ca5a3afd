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
from tierctl.tiers.drivers.mounts import MEMORY_TYPES, NETWORK_TYPES, mount_of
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

    @classmethod
    def resolve(cls, path: str, base: str) -> str:
        if "://" in path:
            raise ValueError("this driver takes a folder; a URL needs driver s3 or fsspec")
        return super().resolve(path, base)

    def list(self, folder: str) -> Sequence[Entry]:
        with suppress(Missing), self._accessing(folder) as path, os.scandir(path) as entries:
            return [Entry(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
        return []

    def read(self, name: str, offset: int, into: memoryview) -> int:
        return self.open(name)(offset, into)

    def open(self, name: str) -> ReadAt:
        with self._accessing(name) as path:
            file = DirectFile(path, os.O_RDONLY, direct=self.direct)

        def read_at(offset: int, into: memoryview) -> int:
            nonlocal file
            with self._accessing(name):
                try:
                    return file.read_at(offset, into)
                except OSError as error:
                    if error.errno != errno.ESTALE:
                        raise
                # Another NFS client replaced or deleted the file.
                file = DirectFile(path, os.O_RDONLY, direct=self.direct)
                return file.read_at(offset, into)

        return read_at

    def write(self, name: str, stream: Stream) -> None:
        with self._accessing(name) as path:
            folder = os.path.dirname(path)
            temporary = os.path.join(folder, temporary_name())
            try:
                self._fill(self.create_in(folder, partial(self._create, temporary)), stream)
                stream.alive()
                os.rename(temporary, path)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary)
                raise
            sync_folder(folder)

    def delete(self, name: str) -> None:
        with suppress(Missing), self._accessing(name) as path:
            os.unlink(path)
            sync_folder(os.path.dirname(path))

    def modified(self, name: str) -> float:
        with self._accessing(name) as path:
            return os.stat(path).st_mtime

    def tidy(self, folder: str) -> None:
        with self._accessing(folder) as path:
            for inner, _, names in os.walk(path, topdown=False):
                if names and all(map(_OPEN_ON_NFS.fullmatch, names)):
                    raise OSError(errno.EBUSY, "a deleted file is still open on an NFS client")
                try:
                    os.rmdir(inner)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                        raise

    def space(self) -> Space | None:
        with self._accessing(""):
            path = self.path
            while not os.path.exists(path):
                path = os.path.dirname(path)
            found = os.statvfs(path)
        total = found.f_blocks * found.f_frsize
        return Space(found.f_bavail * found.f_frsize, total) if total else None

    def create_in(self, folder: str, create: Callable[[], T]) -> T:
        """Makes the folder first, and again if another process tidies it away while it is empty."""
        for _ in range(_FOLDER_ATTEMPTS - 1):
            with suppress(FileNotFoundError):
                self.make_folder(folder)
                return create()
        self.make_folder(folder)
        return create()

    def make_folder(self, folder: str) -> None:
        if os.path.isdir(folder):
            return
        parent = os.path.dirname(folder)
        if folder == self.path:
            self._require_mounted()
        self.make_folder(parent)
        private = self.per_node and folder.startswith(self._private_from())
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700 if private else 0o777)
        sync_folder(parent)

    def _private_from(self) -> str:
        return self.path + os.sep

    def _create(self, path: str) -> DirectFile:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return DirectFile(path, flags, 0o600 if self.per_node else 0o666, direct=self.direct)

    def _fill(self, file: DirectFile, stream: Stream) -> None:
        size = 0

        def placed() -> Iterator[tuple[int, memoryview]]:
            nonlocal size
            for block in stream:
                size += len(block.data)
                yield size - len(block.data), block.data

        try:
            # Reserved space lets direct writes to a disk run side by side.
            reserve = self.per_node and stream.size > BLOCK
            if reserve:
                file.reserve(stream.size)
            width = min(self.parallelism, 1 + stream.size // BLOCK)
            for_each(lambda piece: file.write_at(*piece), placed(), width)
            if reserve:
                os.ftruncate(file.fileno(), size)
            file.sync()
        finally:
            file.close()

    def _require_mounted(self) -> None:
        parent = os.path.dirname(self.path)
        if not self.per_node and not os.path.isdir(parent):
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
            kind = _ERRORS.get(error.errno, Unreachable)
            raise kind(f"{path}: {error.strerror or error}") from error


class SharedDriver(PosixDriver):
    """Any POSIX file system that all nodes see."""

    def inspect(self) -> Sequence[str]:
        if (kind := mount_of(self.path).type) in MEMORY_TYPES:
            return [f"{self.path} is on {kind}, which does not survive a reboot"]
        return ()


class LocalDriver(SharedDriver):
    """A disk of one node."""

    per_node = True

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

    def make_folder(self, folder: str) -> None:
        super().make_folder(folder)
        self._require_own()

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


def sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have nothing to sync here.
            raise
    finally:
        os.close(fd)
