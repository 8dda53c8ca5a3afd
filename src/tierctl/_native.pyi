"""The C++ copy engine. No call holds the GIL while it moves or sums more than a chunk."""

from collections.abc import Sequence
from typing import Any, overload

CHUNK: int
"""Each chunk of this many bytes has a checksum of its own."""
KERNEL: str
"""The CRC32C implementation chosen for this processor."""

class CudaError(RuntimeError): ...

def crc32c(data: Any, crc: int = 0) -> int:
    """Return the checksum of a buffer, continuing from `crc`, the checksum of the bytes before it."""

def crc32c_combine(a: int, b: int, size_of_b: int, /) -> int:
    """The checksum of A followed by B."""

def chunk_checksums(data: Any, /) -> list[int]: ...
def guess_width(data: Any, /) -> int:
    """The element width, of 1, 2, 4 or 8, whose byte planes should compress best."""

def split_planes(data: Any, into: Any, width: int, /) -> None:
    """Write the first bytes of all elements, then all second bytes, and so on."""

def join_planes(planes: Any, into: Any, width: int, /) -> None: ...
def advise_huge_pages(address: int, size: int, /) -> None: ...

class Device:
    """One GPU, reached through the driver library of that name."""

    def __init__(self, library: str, ordinal: int, /) -> None: ...
    def follow(self, stream: int, /) -> None:
        """Make later copies wait for all the work that is queued on `stream` now."""

class Arena:
    """Page-aligned memory that forked children do not inherit: private, or a mapped tmpfs file."""

    @overload
    def __init__(self, size: int, /) -> None: ...
    @overload
    def __init__(self, fd: int, limit: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def resize(self, size: int, /) -> None:
        """Give the file exactly this size, and reserve and map its pages."""

    def pin(self, device: Device, /) -> None:
        """Register with CUDA what is not registered yet."""

    def pin_block(self, device: Device, /) -> bool:
        """Register the next 256 MiB. Returns False if nothing was left."""

    @property
    def size(self) -> int: ...
    @property
    def limit(self) -> int: ...

class FileView:
    """A read-only mapping of a file that is not empty. It keeps the file open, with its locks."""

    def __init__(self, fd: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Job:
    """A gather or scatter under way. Dropping it cancels it."""

    def wait(self, seconds: float, /) -> bool:
        """Whether the job is done; raises if it failed or was cancelled."""

    def cancel(self, seconds: float, /) -> bool:
        """Start no more copies. Returns whether those under way have ended in time."""

    @property
    def bytes_done(self) -> int: ...
    @property
    def checksums(self) -> list[int]:
        """The checksum of each chunk, once the job is done."""

    @property
    def nonfinite(self) -> bytes:
        """For each row, a 64-bit count of its NaNs and infinities in the window. Empty without checks."""

    @property
    def digests(self) -> bytes:
        """For each row, 64 bits whose XOR over all windows is the row's CRC32C. Empty without checks."""

    @property
    def unstaged_digests(self) -> bytes:
        """The CRC32C of each unstaged row, in 64 bits."""

class Segments:
    """Maps ranges of a file to memory, which `owner` keeps alive.

    `table` has rows of 64-bit (address, file offset, size, device), in file order. A device is 0 for the
    host, or else counts from 1 in `devices`. It is -1 for bytes that the caller puts into the window itself.

    `checks` has 16-bit (width, mask, pattern, digest) for each row. A gather with checksums counts the
    row's numbers of that width whose 16 highest bits, under the mask, equal the pattern. A width of 0
    counts nothing. If `digest` is not 0, the row also gets a CRC32C of its own.
    """

    def __init__(self, table: Any, devices: Sequence[Device], owner: object, checks: Any = None) -> None: ...
    def gather(
        self, into: Any, offset: int, *, checksum: bool, threads: int, unstaged: Segments | None = None
    ) -> Job:
        """Start to fill `into`, a buffer for the file from `offset` on. That must start a chunk.

        Bytes that no row covers are checksummed as they are. With no threads, the caller does the work.
        All of `unstaged`, which must be on the host, is read in the same pass for its digests.
        """

    def scatter(self, data: Any, offset: int, *, threads: int = 0) -> Job:
        """Start to copy `data`, the file from `offset` on, out to the segments."""
