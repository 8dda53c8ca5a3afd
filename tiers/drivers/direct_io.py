"""Reads and writes one file past the page cache, where the file system allows it."""

import ctypes
import errno
import io
import os
import threading
from collections.abc import Callable

from tierctl._native import CHUNK
from tierctl.tiers.blocks import PAGE

_DIRTY_LIMIT = 128 << 20

# Where a file system lacks it, os.posix_fallocate would write to every block instead.
_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


class DirectFile:
    """Moves whole pages directly and the rest through the cache, which it then empties again.

    Checkpoints are far larger than the cache and rarely read twice: caching them would only push
    the training data out. The file closes when the object is dropped. Safe for several threads.
    """

    def __init__(self, path: str, flags: int, mode: int = 0o666, *, direct: bool = True) -> None:
        self._access = "r" if flags & os.O_ACCMODE == os.O_RDONLY else "w"
        self._cached = io.FileIO(os.open(path, flags, mode), self._access)
        self._direct: io.FileIO | None = None
        self._try_direct = direct
        self._uncache = direct
        self._lock = threading.Lock()
        self._dirty = 0

    def fileno(self) -> int:
        return self._cached.fileno()

    def reserve(self, size: int) -> None:
        """Where the file system can. Only a lack of room is an error."""
        if _fallocate(self.fileno(), 0, 0, size) and (code := ctypes.get_errno()) in (
            errno.ENOSPC,
            errno.EDQUOT,
        ):
            raise OSError(code, os.strerror(code))

    def read_at(self, offset: int, into: memoryview) -> int:
        direct = self._move_directly(lambda fd, view, at: os.preadv(fd, [view], at), into, offset)
        done = direct
        while done < len(into) and (count := os.preadv(self.fileno(), [into[done:]], offset + done)):
            done += count
        if self._uncache and done - direct >= CHUNK:
            os.posix_fadvise(self.fileno(), offset, done, os.POSIX_FADV_DONTNEED)
        return done

    def write_at(self, offset: int, data: memoryview) -> None:
        direct = self._move_directly(os.pwrite, data, offset)
        done = direct
        while done < len(data):
            done += os.pwrite(self.fileno(), data[done:], offset + done)
        with self._lock:
            self._dirty += done - direct
            if self._dirty >= _DIRTY_LIMIT:
                self.sync()

    def sync(self) -> None:
        """A failure is final: a second fsync can succeed although the data is lost."""
        os.fsync(self.fileno())
        if self._uncache and self._dirty >= CHUNK:
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._dirty = 0

    def close(self) -> None:
        """NFS and Lustre may report a failed write only here."""
        try:
            if self._direct:
                self._direct.close()
        finally:
            self._cached.close()

    def _move_directly(self, move: Callable[[int, memoryview, int], int], view: memoryview, at: int) -> int:
        if len(view) < CHUNK or at % PAGE or not (direct := self._direct_file()):
            return 0
        try:
            return move(direct.fileno(), view[: len(view) // PAGE * PAGE], at)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.EOPNOTSUPP):
                raise
            self._try_direct = False
            return 0

    def _direct_file(self) -> io.FileIO | None:
        with self._lock:
            if self._try_direct and self._direct is None:
                # By descriptor, since the name may have been deleted or replaced meanwhile.
                flags = os.O_DIRECT | (os.O_RDONLY if self._access == "r" else os.O_WRONLY)
                try:
                    self._direct = io.FileIO(os.open(f"/proc/self/fd/{self.fileno()}", flags), self._access)
                except OSError:  # Whatever the reason, the file is open the ordinary way.
                    self._try_direct = False
            return self._direct if self._try_direct else None

    def __del__(self) -> None:
        if hasattr(self, "_direct") and self._access == "r":
            self.close()
