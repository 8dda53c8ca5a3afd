"""The driver for Lustre: a shared file system with striping, quotas, and files that HSM has released."""

import errno
import os
import shutil
import stat
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated

from pydantic import BeforeValidator, Field

from tierctl.errors import Denied, Frozen, Full, Missing, TierError
from tierctl.tiers.driver import Options, ReadAt, Space, Stream, Thaw
from tierctl.tiers.drivers import lfs
from tierctl.tiers.drivers.direct_io import DirectFile
from tierctl.tiers.drivers.folders import nearest_folder
from tierctl.tiers.drivers.mounts import mount_of
from tierctl.tiers.drivers.owners import match_folder_permissions
from tierctl.tiers.drivers.posix import SharedDriver
from tierctl.tiers.layout import temporary_name
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.sizes import parse_size

_STRIPE_UNIT = 64 << 10
_MAX_STRIPES = 2000
_SMALLEST_STRIPED = 32 << 20
_BYTES_PER_TARGET = 1 << 30
_MAX_DEFAULT_STRIPES = 16
_COMPOSITE, _PLAIN = 0x0BD60BD0, (0x0BD10BD0, 0x0BD30BD0, 0x0BD50BD0)
"""The magic numbers with which a layout begins, from lustre_user.h."""
_PLAIN_LAYOUT = struct.Struct("=I24xH")
"""The magic number and the stripe count of a `lov_user_md`. A count of -1 reads as 65535."""
_QUOTA_LIFETIME = 60
_LFS_RETRY_AFTER = 600
"""Seconds before `lfs` is called again after it failed, or reported no quota."""
_RESTORE_TIME = Thaw(60, 3600)
"""Lustre gives no estimate. A disk or an object store takes about a minute, and a tape an hour."""


def _stripe_count(value: object) -> int:
    with suppress(ValueError):
        if -1 <= (count := int(str(value))) <= _MAX_STRIPES:
            return count
    raise ValueError(
        f'"{value}" is not a stripe count; write 1 to {_MAX_STRIPES}, -1 for all targets, '
        "or 0 for the file system's default"
    )


def _stripe_size(value: object) -> int:
    with suppress(ValueError):
        if (size := parse_size(value)) % _STRIPE_UNIT == 0 and size < 4 << 30:
            return size
    raise ValueError(
        f'"{value}" is not a stripe size; write a multiple of 64KiB below 4GiB, like 4MiB '
        "(4M and 4MB are 4,000,000 bytes)"
    )


class LustreOptions(Options):
    """The keys that a lustre tier has in the policy."""

    stripe_count: Annotated[int, BeforeValidator(_stripe_count)] | None = Field(
        None, description="Over how many targets a large file is spread; -1 for all. By default, by its size."
    )
    stripe_size: Annotated[int, BeforeValidator(_stripe_size)] | None = Field(
        None, description="A multiple of 64KiB, like 4MiB."
    )
    read_quota: bool = Field(True, description="Whether quotas count toward the free space.")


def _stripes_for(size: int, options: LustreOptions) -> int | None:
    """The stripe count for a bulk file of that size, or None to keep its folder's default."""
    count = options.stripe_count
    if count is None:
        count = min(-(-size // _BYTES_PER_TARGET), _MAX_DEFAULT_STRIPES) if size > _BYTES_PER_TARGET else 0
    return count if size >= _SMALLEST_STRIPED and (count or options.stripe_size) else None


def _default_is_enough(folder: str, count: int) -> bool:
    """Whether a new file in the folder inherits a composite layout, or at least `count` stripes.

    An explicit layout would replace a progressive (composite) layout but keep its first pool, which is often
    a small flash pool. For a folder without its own default, Lustre reports the file system's default.
    """
    try:
        magic, inherited = _PLAIN_LAYOUT.unpack_from(os.getxattr(folder, "lustre.lov"))
    except (OSError, struct.error) as error:
        log.debug("%s has no default layout: %s", folder, error)
        return False
    return bool(magic == _COMPOSITE or (magic in _PLAIN and inherited >= count))


class LustreDriver(SharedDriver):
    """The driver for Lustre. It sets the layout of each large file when it creates the file.

    It does not set a folder's default: all nodes would set it at once, each for the size of its own part,
    and the manifest would be striped too.
    """

    options_type = LustreOptions
    options: LustreOptions
    caches_names = False

    def __init__(self, path: str, options: LustreOptions) -> None:
        super().__init__(path, options)
        self._no_striping_until = 0.0
        self._first_warning = threading.Lock()
        self._quotas: list[Space] = []
        self._quotas_until = 0.0

    def read(self, name: str, offset: int, into: memoryview) -> int:
        """Read without checking the HSM state, which would be too slow for manifests and marks."""
        return super().open(name)(offset, into)

    def open(self, name: str) -> ReadAt:
        """Open a file, or raise Frozen if HSM has released it.

        Reading a released file would start an HSM restore, and by default block until that is done.
        """
        with self._accessing(name) as path, ignoring(lfs.LfsFailed, doing="reading an HSM state"):
            if self._is_released(path, smallest=_STRIPE_UNIT):
                raise OSError(errno.ENODATA, os.strerror(errno.ENODATA))
        return super().open(name)

    def thaw(self, name: str) -> Thaw | None:
        with self._accessing(name) as path:
            try:
                if not self._is_released(path, smallest=1):
                    return None
            except lfs.LfsFailed as error:
                log.debug("reading %s to find out whether it is released: %s", path, error)
                return self._thaw_by_reading(name)
        try:
            lfs.hsm_restore(path)
        except lfs.LfsFailed as error:
            raise Denied(f"{path} cannot be restored from HSM: {error}; ask the site to do so") from error
        return _RESTORE_TIME

    def tidy(self, folder: str) -> None:
        super().tidy(folder)
        if self._quotas:  # A copy was deleted, and the next one may fit only because of that.
            self._quotas_until = 0.0

    def space(self) -> Space | None:
        """The space within the tightest quota. From Lustre 2.14 on, statvfs includes project quotas."""
        file_system = super().space()
        if self.options.read_quota and time.monotonic() >= self._quotas_until:
            self._quotas_until = time.monotonic() + _LFS_RETRY_AFTER
            self._quotas = self._read_quotas()
            if self._quotas:
                self._quotas_until = time.monotonic() + _QUOTA_LIFETIME
        return min(filter(None, [file_system, *self._quotas]), key=lambda space: space.free, default=None)

    def inspect(self) -> Sequence[str]:
        warnings = [*super().inspect()]
        if (kind := mount_of(self.path).type) != "lustre":
            warnings.append(f"{self.path} is on {kind}, not Lustre; mount it, or use driver shared")
        if problem := self._try_striping():
            warnings.append(self._striping_warning(problem))
        return warnings

    def _create(self, path: str, stream: Stream) -> DirectFile:
        count = self._stripes_in(os.path.dirname(path), stream.size) if stream.bulk else None
        if count is None or time.monotonic() < self._no_striping_until:
            return super()._create(path, stream)
        folder = os.stat(os.path.dirname(path))  # Raises for a missing folder, which the caller then makes.
        problem = self._stripe(path, count, stream.alive)
        # If this fails too, striping was not the cause, so striping stays enabled.
        file = super()._create(path, stream)
        with ignoring(PermissionError, doing="setting a mode"):  # Some releases of lfs ignore the umask.
            match_folder_permissions(file.fileno(), folder)
        if problem:
            self._no_striping_until = time.monotonic() + _LFS_RETRY_AFTER
            if self._first_warning.acquire(blocking=False):
                log.warning("%s", self._striping_warning(problem))
        return file

    def _stripes_in(self, folder: str, size: int) -> int | None:
        count = _stripes_for(size, self.options)
        is_configured = self.options.stripe_count is not None or self.options.stripe_size
        return None if count and not is_configured and _default_is_enough(folder, count) else count

    def _stripe(self, path: str, count: int, alive: Callable[[], None] = lambda: None) -> str | None:
        """Create a striped file. Returns the reason if that failed."""
        try:
            lfs.set_stripe(path, count, self.options.stripe_size, alive)
        except lfs.LfsFailed as error:
            return str(error)
        return None

    def _try_striping(self) -> str | None:
        """Create and remove a striped file, for `inspect`. Returns the reason if that failed."""
        folder = nearest_folder(self.path)
        if (count := self._stripes_in(folder, 2 * _BYTES_PER_TARGET)) is None:
            return None
        if shutil.which("lfs") and not os.access(folder, os.W_OK):
            return None  # Only the run's folder may be writable, so a failure here would prove nothing.
        trial = os.path.join(folder, temporary_name())
        try:
            return self._stripe(trial, count)
        finally:
            with ignoring(OSError, doing="removing the file that tested striping"):
                os.unlink(trial)

    def _striping_warning(self, problem: str) -> str:
        return (
            f"large files in {self.path} get the folder's default layout, which may be slower: {problem}; "
            "to accept that, set stripe_count: 0 and no stripe_size"
        )

    def _read_quotas(self) -> list[Space]:
        found = []
        with ignoring(lfs.LfsFailed, OSError, doing="reading the quotas"):
            folder = nearest_folder(self.path)
            status = os.stat(folder)
            group = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
            found.append(lfs.quota(folder, "-u", os.geteuid()))
            found.append(lfs.quota(folder, "-g", group))
        return [space for space in found if space]

    def _is_released(self, path: str, smallest: int) -> bool:
        """Whether HSM has released a file of at least `smallest` bytes.

        A released file keeps its size but occupies at most one block, so `lfs` is called only for such files.
        """
        status = self._retry(lambda: os.stat(path), path)
        if status.st_blocks > 1 or status.st_size < smallest:
            return False
        flags = lfs.hsm_flags(path)
        if flags & lfs.RELEASED and flags & lfs.LOST:
            raise Missing(f"{path} was released, and HSM has lost its copy; use a copy on another tier")
        return bool(flags & lfs.RELEASED)

    def _thaw_by_reading(self, name: str) -> Thaw | None:
        try:
            self.read(name, 0, memoryview(bytearray(1)))
        except Frozen:
            return _RESTORE_TIME
        return None

    def _close(self, file: DirectFile) -> None:
        try:
            file.close()
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            reason = f"{error.strerror} on close, which is how Lustre reports a write that failed late"
            raise OSError(errno.EDQUOT, reason) from error

    def _translate_error(self, path: str, error: OSError) -> TierError:
        if error.errno == errno.ENODATA:
            return Frozen(f"{path} was released to HSM, and must be restored before it can be read")
        if error.errno == errno.EDQUOT:
            advice = f'see "lfs quota -h {self.path}" for the limits on bytes and on files, and keep less'
        elif error.errno == errno.ENOSPC:
            advice = f'one full target can cause this; see "lfs df -h {self.path}", and add -i for inodes'
        else:
            return super()._translate_error(path, error)
        return Full(f"{path}: {error.strerror}; {advice}")
