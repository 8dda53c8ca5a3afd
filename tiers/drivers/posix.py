"""The base class of the drivers for file systems, and the driver for a shared one."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, TypeVar

from tierctl.errors import Denied, Full, Missing, TierError, Unreachable
from tierctl.tiers.blocks import BLOCK, Block
from tierctl.tiers.driver import Driver, Entry, ReadAt, Space, Stat, Stream
from tierctl.tiers.drivers import folders
from tierctl.tiers.drivers.direct_io import DirectFile
from tierctl.tiers.drivers.mount_points import MountCheck
from tierctl.tiers.drivers.mounts import MEMORY_TYPES, mount_of
from tierctl.tiers.drivers.nfs import STALE_ATTEMPTS, fresh_stat, retry_stale, revalidate
from tierctl.tiers.drivers.owners import match_folder_permissions, require_own
from tierctl.tiers.layout import temporary_name
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import for_each

T = TypeVar("T")

_FOLDER_ATTEMPTS = 8
_ERRORS: dict[int | None, type[TierError]] = {
    errno.ENOENT: Missing,
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), Full),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), Denied),
}
_ADVICE: dict[int | None, str] = {
    errno.ESTALE: "; if this persists, remount the file system",
    errno.ESPIPE: (
        "; this mount takes only sequential writes, and copies are written in parallel. Reach its storage "
        "with driver s3 or fsspec, or give rclone mount --vfs-cache-mode writes"
    ),
}


class PosixDriver(Driver):
    """The base class of the drivers for file systems.

    It writes a file under a temporary name, syncs it, renames it and then syncs its folder.
    """

    direct: ClassVar[bool] = True
    """Whether to use direct I/O."""
    caches_names: ClassVar[bool] = False
    """Whether "not found" can be wrong, as on NFS, where it may come from a cache or a resent request."""

    def __init__(self, path: str, options: Any) -> None:
        super().__init__(path, options)
        self._names = folders.SyncedNames(path)
        self._mount = MountCheck(path)
        self._checks_owners = self.in_memory or (self.per_node and path.startswith("/dev/shm/"))

    @classmethod
    def resolve(cls, path: str, base: str) -> str:
        if "://" in path:
            raise ValueError("this driver takes a folder; a URL needs driver s3 or fsspec")
        return super().resolve(path, base)

    def list(self, folder: str) -> Sequence[Entry]:
        with suppress(Missing), self._accessing(folder) as path:
            return self._retry(partial(folders.entries_of, path), path)
        return []

    def read(self, name: str, offset: int, into: memoryview) -> int:
        return self.open(name)(offset, into)

    def open(self, name: str) -> ReadAt:
        with self._accessing(name) as path:
            opening = partial(DirectFile, path, os.O_RDONLY, direct=self.direct)
            file = self._retry(opening, path)
            self._require_own(name)  # It may have appeared since the first check.

        def read_at(offset: int, into: memoryview) -> int:
            nonlocal file
            with self._translating_errors(path):
                for _ in range(STALE_ATTEMPTS):
                    try:
                        return file.read_at(offset, into)
                    except OSError as error:
                        if error.errno != errno.ESTALE:
                            raise
                    log.debug("reopening %s, which another client has replaced or deleted", path)
                    file = self._retry(opening, path)
                return file.read_at(offset, into)

        return read_at

    def write(self, name: str, stream: Stream) -> None:
        with self._accessing(name) as path:
            folder = os.path.dirname(path)
            temporary = os.path.join(folder, temporary_name())
            try:
                file = self.create_in(folder, partial(self._open, name, temporary, stream))
                try:
                    self._write_blocks(file, stream)
                    written = os.fstat(file.fileno()) if self.caches_names else None
                except BaseException:
                    with ignoring(OSError, doing="closing a file after a failed write"):
                        file.close()
                    raise
                self._close(file)
                retry_stale(partial(self._publish, temporary, path, written, stream), path)
            except BaseException:
                with ignoring(OSError, doing="removing the file of a failed write"):
                    retry_stale(partial(os.unlink, temporary), temporary)
                raise
            self._sync(folder)

    def delete(self, name: str) -> None:
        with suppress(Missing), self._accessing(name) as path:
            self._retry(partial(os.unlink, path), path)
            folders.sync_folder(os.path.dirname(path))

    def stat(self, name: str) -> Stat:
        with self._accessing(name) as path:
            found = fresh_stat(path) if self.caches_names else retry_stale(partial(os.stat, path), path)
        return Stat(found.st_size, found.st_mtime)

    def modified(self, name: str) -> float | None:
        return self.stat(name).modified

    def sync(self, folder: str) -> None:
        with self._accessing(folder) as path:
            self._sync(path)

    def tidy(self, folder: str) -> None:
        with self._accessing(folder) as path:
            folders.remove_if_empty(path, retry_missing=self.caches_names)

    def space(self) -> Space | None:
        with self._accessing(""):
            found = retry_stale(lambda: os.statvfs(folders.nearest_folder(self.path)), self.path)
        total = found.f_blocks * found.f_frsize
        return Space(found.f_bavail * found.f_frsize, total) if total else None

    def create_folder(self, name: str) -> None:
        with self._accessing(name) as path:
            self.create_in(path, partial(os.stat, path))

    def adopt(self, source: str, name: str) -> bool:
        """Hard-link the file `source` as `name`, and sync it. Returns False if it must be copied instead."""
        with self._accessing(name) as path, open(source, "rb") as file:
            folder = os.path.dirname(path)
            folder_status = self.create_in(folder, partial(os.stat, folder))
            try:
                match_folder_permissions(file.fileno(), folder_status)
                os.fsync(file.fileno())
                self.create_in(folder, partial(os.link, source, path))
            except OSError as error:
                if error.errno in (errno.EXDEV, errno.EPERM, errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
                    return False
                raise
            self._sync(folder)
        return True

    def create_in(self, folder: str, create: Callable[[], T]) -> T:
        """Call `create`, first making `folder` if it is missing or another process has just removed it."""
        self._mount.require()
        attempt = 0
        while True:
            try:
                if attempt:
                    self._make_folder(folder)
                if self._checks_owners:
                    os.lstat(folder)  # Its owner can be checked only once it exists.
                    require_own(self.path, folder)
                return create()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE) or attempt == _FOLDER_ATTEMPTS:
                    raise
                if error.errno == errno.ESTALE or (attempt and self.caches_names):
                    log.debug("retrying to create a file in %s: %s", folder, error)
                    revalidate(folder)
            attempt += 1

    def _make_folder(self, folder: str) -> None:
        if folder == self.path:
            self._require_mounted()
        self._require_own(folder)
        # Several users may share the folder of a local tier, each with runs of their own.
        is_private = self._checks_owners or (self.per_node and folder.startswith(self.path + os.sep))
        mode = 0o700 if is_private else 0o777
        self._names.forget(folder)
        with suppress(FileExistsError):  # Another node was faster, or NFS sent the request twice.
            try:
                os.mkdir(folder, mode)
            except FileNotFoundError:
                self._make_folder(os.path.dirname(folder))
                self._require_own(folder)
                os.mkdir(folder, mode)
        # On a node's own tier, the write that needs the folder syncs its name afterwards, with its own.
        if not (self.per_node and folder.startswith(self.path + os.sep)):
            self._names.sync(folder)

    def _sync(self, folder: str) -> None:
        folders.sync_folder(folder)
        self._names.sync_down_to(folder)

    def _retry(self, call: Callable[[], T], path: str) -> T:
        return retry_stale(call, path, retry_missing=self.caches_names)

    def _open(self, name: str, temporary: str, stream: Stream) -> DirectFile:
        """Return the file at the path `temporary` that will become `name`."""
        return self._create(temporary, stream)

    def _create(self, path: str, stream: Stream) -> DirectFile:
        # No O_EXCL on a shared file system: lfs or a resent request may have created this random name.
        flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if self.per_node else os.O_NOFOLLOW)
        return DirectFile(path, flags, 0o600 if self.per_node else 0o666, direct=self.direct)

    def _write_blocks(self, file: DirectFile, stream: Stream) -> None:
        size = 0

        def with_offsets() -> Iterator[tuple[int, Block]]:
            nonlocal size
            for block in stream:
                size += len(block.data)
                yield size - len(block.data), block

        # Direct writes to a disk run in parallel only if the space is reserved.
        reserve = self.per_node and stream.size > BLOCK
        if reserve:
            file.reserve(stream.size)
        width = min(self.parallelism, 1 + stream.size // BLOCK)
        for_each(lambda piece: file.write_block(*piece), with_offsets(), width)
        if reserve:
            os.ftruncate(file.fileno(), size)
        file.sync()

    def _close(self, file: DirectFile) -> None:
        file.close()

    def _publish(self, temporary: str, path: str, written: os.stat_result | None, stream: Stream) -> None:
        """Rename the finished file into place. `written`, its stat result, identifies it after a resend."""
        stream.alive()
        try:
            os.rename(temporary, path)
        except FileNotFoundError:
            # If the server's reply was lost, the resent rename fails because the first one succeeded.
            revalidate(os.path.dirname(path))
            if not (written and os.path.samestat(written, fresh_stat(path))):
                raise

    def _require_mounted(self) -> None:
        self._mount.require(fresh=True)
        parent = os.path.dirname(self.path)
        if not self.per_node and not folders.is_folder(parent):
            raise Unreachable(f"{parent} does not exist; mount it, or create it if the path is right")

    def _require_own(self, name: str) -> None:
        if self._checks_owners:
            require_own(self.path, name)

    @contextmanager
    def _accessing(self, name: str) -> Iterator[str]:
        """Check the mount and the owners, yield the file's full path, and translate the block's errors."""
        with self._translating_errors(path := os.path.join(self.path, name)):
            self._mount.require()
            self._require_own(name)
            yield path

    @contextmanager
    def _translating_errors(self, path: str) -> Iterator[None]:
        """Turn an OSError into the matching TierError."""
        try:
            yield
        except OSError as error:
            if error.errno == errno.ENOENT:
                self._require_mounted()
            raise self._translate_error(path, error) from error

    def _translate_error(self, path: str, error: OSError) -> TierError:
        advice = _ADVICE.get(error.errno, "")
        return _ERRORS.get(error.errno, Unreachable)(f"{path}: {error.strerror or error}{advice}")


class SharedDriver(PosixDriver):
    """The driver for a POSIX file system that all nodes see."""

    caches_names = True

    def inspect(self) -> Sequence[str]:
        if (kind := mount_of(self.path).type) in MEMORY_TYPES:
            return [f"{self.path} is on {kind}, which does not survive a reboot"]
        return ()
