"""Reads and writes one file with direct I/O, bypassing the page cache where the file system allows it."""

import ctypes
import errno
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from tierctl._native import CHUNK
from tierctl.tiers.blocks import PAGE, Block

_DIRTY_LIMIT = 128 << 20

# Not os.posix_fallocate, which writes to every block on a file system that cannot reserve space.
_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


class _Descriptor:
    """A file descriptor that closes when garbage-collected. Unlike `open`, it avoids Lustre's slow fstat."""

    _fd = -1

    def __init__(self, path: str, flags: int, mode: int = 0o666) -> None:
        self._fd = os.open(path, flags, mode)

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def __del__(self) -> None:
        with suppress(OSError):
            self.close()


class DirectFile:
    """A thread-safe file that reads and writes whole pages with direct I/O.

    Other bytes go through the page cache, and are then dropped from it. Checkpoints are far larger than the
    cache and rarely read twice, so caching them would only evict the training data. The file closes when
    the object is garbage-collected.
    """

    def __init__(self, path: str, flags: int, mode: int = 0o666, *, direct: bool = True) -> None:
        self._access = flags & os.O_ACCMODE
        self._cached = _Descriptor(path, flags, mode)
        self._direct: _Descriptor | None = None
        self._try_direct = direct
        self._drops_cache = direct
        self._lock = threading.Lock()
        self._dirty = 0

    def fileno(self) -> int:
        return self._cached.fileno()

    def reserve(self, size: int) -> None:
        """Allocate space for the file, if the file system can. It raises only if there is no room."""
        code = ctypes.get_errno() if _fallocate(self.fileno(), 0, 0, size) else 0
        if code in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(code, os.strerror(code))

    def read_at(self, offset: int, into: memoryview) -> int:
        done = direct = self._transfer_directly(lambda fd, view, at: os.preadv(fd, [view], at), into, offset)
        while done < len(into) and (count := os.preadv(self.fileno(), [into[done:]], offset + done)):
            done += count
        if self._drops_cache and done - direct >= CHUNK:
            os.posix_fadvise(self.fileno(), offset, done, os.POSIX_FADV_DONTNEED)
        return done

    def write_at(self, offset: int, data: memoryview) -> None:
        done = direct = self._transfer_directly(os.pwrite, data, offset)
        while done < len(data):
            done += os.pwrite(self.fileno(), data[done:], offset + done)
        with self._lock:
            self._dirty += done - direct
            if self._dirty >= _DIRTY_LIMIT:
                self.sync()

    def write_block(self, offset: int, block: Block) -> None:
        self.write_at(offset, block.data)

    def sync(self) -> None:
        """Make the file durable. Never retry a failure: a second fsync can succeed although data is lost."""
        os.fsync(self.fileno())
        if self._drops_cache and self._dirty >= CHUNK:
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._dirty = 0

    def close(self) -> None:
        """Close the file. NFS and Lustre may report a failed write only here."""
        try:
            if self._direct:
                self._direct.close()
        finally:
            self._cached.close()

    def _transfer_directly(
        self, transfer: Callable[[int, memoryview, int], int], view: memoryview, at: int
    ) -> int:
        """Read or write the whole pages of `view` with direct I/O. Returns the bytes done, which may be 0."""
        if len(view) < CHUNK or at % PAGE or not (direct := self._direct_file()):
            return 0
        try:
            return transfer(direct.fileno(), view[: len(view) // PAGE * PAGE], at)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.EOPNOTSUPP):
                raise
            self._try_direct = False
            return 0

    def _direct_file(self) -> _Descriptor | None:
        with self._lock:
            if self._try_direct and self._direct is None:
                # Reopen by descriptor, since the name may have been deleted or replaced meanwhile.
                try:
                    self._direct = _Descriptor(f"/proc/self/fd/{self.fileno()}", os.O_DIRECT | self._access)
                except OSError:  # The cached descriptor still works.
                    self._try_direct = False
            return self._direct if self._try_direct else None
