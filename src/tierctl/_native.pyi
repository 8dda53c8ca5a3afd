"""The C++ copy engine. No call holds the GIL while it copies or checksums more than a chunk."""

from collections.abc import Sequence
from typing import Any, overload

CHUNK: int
"""The size of a chunk in bytes. Each chunk has its own checksum."""
KERNEL: str
"""The CRC32C implementation chosen for this processor."""

class CudaError(RuntimeError): ...

def crc32c(data: Any, crc: int = 0) -> int:
    """Return the checksum of a buffer, continuing from `crc`, the checksum of the bytes before it."""

def crc32c_combine(a: int, b: int, size_of_b: int, /) -> int:
    """The checksum of A followed by B."""

def chunk_checksums(data: Any, into: Any = None) -> list[int]:
    """Return the checksum of each chunk. The same pass copies the bytes to `into`, if that is given."""

def guess_width(data: Any, /) -> int:
    """The element width (1, 2, 4 or 8 bytes) whose byte planes should compress best."""

def split_planes(data: Any, into: Any, width: int, /) -> None:
    """Write the first bytes of all elements, then all second bytes, and so on."""

def join_planes(planes: Any, into: Any, width: int, /) -> None: ...
def advise_huge_pages(address: int, size: int, /) -> None: ...
def is_own_path(path: bytes, /) -> bool:
    """Whether all that exists of an absolute path belongs to this user or to root, and has no link."""

def numa_node_of(data: Any, /) -> int:
    """The NUMA node that holds a buffer's first page, or -1 if Linux does not tell."""

class Device:
    """One GPU, accessed through the CUDA driver library named by `library`."""

    local_cpus: list[int]
    """The CPUs of the GPU's NUMA node, on which its copy threads run. Set them before the first copy."""

    def __init__(self, library: str, ordinal: int, /) -> None: ...
    @property
    def pci_address(self) -> str:
        """Such as "0000:3B:00.0". Empty if the driver cannot tell."""
    def follow(self, stream: int, /) -> None:
        """Make later copies wait for all the work that is queued on `stream` now."""
    def relax_capture_mode(self) -> None:
        """Let the calling thread use CUDA, from now on, while another thread captures a graph."""

class Arena:
    """Page-aligned memory that forked children do not inherit: private, or a mapped tmpfs file."""

    @overload
    def __init__(self, size: int, /) -> None: ...
    @overload
    def __init__(self, fd: int, limit: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def resize(self, size: int, /) -> None:
        """Resize the file to exactly `size` bytes, and reserve and map its pages."""

    def place(self, numa_node: int, /) -> None:
        """Prefer this NUMA node for the pages, if Linux allows it. Call it before `resize` and `pin`."""

    def pin(self, device: Device, /) -> None:
        """Pin the memory by registering it with CUDA. Blocks that are already pinned are skipped."""

    def pin_block(self, device: Device, /) -> bool:
        """Pin the next 256 MiB. Returns False if everything was already pinned."""

    @property
    def size(self) -> int: ...
    @property
    def limit(self) -> int: ...

class FileView:
    """A read-only mapping of a non-empty file. It keeps the file open, and so keeps its locks."""

    def __init__(self, fd: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Job:
    """A running gather or scatter. It is cancelled when the last reference to it is dropped."""

    def wait(self, seconds: float, /) -> bool:
        """Wait up to `seconds`, and return whether the job is done. Raises if it failed or was cancelled."""

    def cancel(self, seconds: float, /) -> bool:
        """Start no more copies. Returns whether the running ones ended within `seconds`."""

    @property
    def bytes_done(self) -> int: ...
    @property
    def bytes_ready(self) -> int:
        """How many bytes at the start of the window are done."""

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

    A gather copies that memory into a window, which is a buffer for one range of the file. A scatter copies
    the other way.

    `table` has rows of 64-bit (address, file offset, size, device), in file order. `device` is 0 for the
    host, a 1-based index into `devices`, or -1 for bytes that the caller puts into the window itself.

    `checks` has 16-bit (width, mask, pattern, digest) for each row. A gather with checksums counts the
    row's elements of `width` whose top 16 bits, ANDed with `mask`, equal `pattern`; this finds NaNs and
    infinities. A width of 0 counts nothing. If `digest` is not 0, the row also gets its own CRC32C.
    """

    def __init__(self, table: Any, devices: Sequence[Device], owner: object, checks: Any = None) -> None: ...
    def gather(
        self, into: Any, offset: int, *, checksum: bool, threads: int, unstaged: Segments | None = None
    ) -> Job:
        """Start to fill `into`, the window that begins at file offset `offset`, a multiple of CHUNK.

        Bytes that no row covers are checksummed as they are. With `threads=0`, the caller's thread copies.
        `unstaged` is host memory that is not copied, but is read whole in the same pass for its digests.
        """

    def scatter(self, data: Any, offset: int, *, threads: int = 0, expected: Sequence[int] = ()) -> Job:
        """Start to copy `data`, the window that begins at file offset `offset`, to the segments.

        With `expected`, the segments must be on the host, and a chunk with another checksum is left out.
        """
