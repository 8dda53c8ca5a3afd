"""The C++ copy engine. No call holds the GIL while it moves or sums more than a chunk."""

from collections.abc import Sequence
from typing import Any, overload

CHUNK: int
"""Each chunk of this many bytes has a checksum of its own."""
KERNEL: str
"""The CRC32C implementation chosen for this processor."""

class CudaError(RuntimeError): ...

def crc32c(data: Any, crc: int = 0) -> int:
    """The checksum of a buffer, continuing from that of the bytes before it."""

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
        """Order later copies after all that is queued on `stream` by now."""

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

    @property
    def size(self) -> int: ...
    @property
    def limit(self) -> int: ...

class FileView:
    """A read-only mapping of a file that is not empty. It keeps the file open, with its locks."""

    def __init__(self, fd: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Job:
    """A gather under way. Dropping it cancels it."""

    def wait(self, seconds: float, /) -> bool:
        """Whether the job is done; raises if it failed or was cancelled."""

    def cancel(self, seconds: float, /) -> bool:
        """Start no more copies. Returns whether those under way have ended in time."""

    @property
    def bytes_done(self) -> int: ...
    @property
    def checksums(self) -> list[int]:
        """Of each chunk, once the job is done."""

class Segments:
    """Rows of 64-bit (address, file offset, size, device), in memory that `owner` keeps alive.

    The rows are in file order. A device is 0 for the host, or else counts from 1 in `devices`.
    """

    def __init__(self, table: Any, devices: Sequence[Device], owner: object) -> None: ...
    def gather(self, into: Any, offset: int, *, checksum: bool, threads: int) -> Job:
        """Start to fill `into`, which stands for the file from `offset`, the start of a chunk, on.

        What no row covers is left, and checksummed, as it is. With no threads, the caller does the work.
        """

    def scatter(self, data: Any, offset: int) -> None:
        """Copy `data`, the file from `offset` on, out to the segments."""
