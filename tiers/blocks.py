"""Blocks of file data with their checksums, and the buffers that hold them. `Block` is public.

A chunk is 1 MiB of a file and has its own checksum in the record. A block is one or more chunks.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tierctl._native import CHUNK, Arena, crc32c, crc32c_combine

BLOCK = 8 * CHUNK
"""The usual size of a block. Drivers must accept blocks of any size."""
PAGE = 4096
"""Direct I/O needs addresses, offsets and lengths that are multiples of this."""

Source = Callable[[int, int], memoryview]
"""Reads a stored file at (offset, size), without verifying it. Returns fewer bytes at the end of the file."""


class Block(NamedTuple):
    """Consecutive bytes of a file, and their CRC32C. `data` stays valid for as long as it is referenced."""

    data: memoryview
    crc32c: int

    @classmethod
    def of(cls, data: bytes | bytearray | memoryview) -> "Block":
        """Wrap `data` without copying it, and compute its checksum."""
        return cls(memoryview(data), crc32c(data))

    @classmethod
    def from_chunks(cls, data: memoryview, checksums: Sequence[int]) -> "Block":
        """Wrap `data`, whose checksum is derived from the known checksums of its chunks."""
        sizes = (min(CHUNK, len(data) - start) for start in range(0, len(data), CHUNK))
        return cls(data, combine(zip(checksums, sizes, strict=True)))


def combine(pieces: Iterable[tuple[int, int]]) -> int:
    """The checksum of consecutive pieces, each given as (checksum, size)."""
    whole = 0
    for checksum, size in pieces:
        whole = crc32c_combine(whole, checksum, size)
    return whole


def chunk_count(size: int) -> int:
    return -(-size // CHUNK)


def block_ranges(start: int, stop: int, block: int = BLOCK) -> list[tuple[int, int]]:
    """The (offset, size) of each block from `start` to `stop`."""
    return [(offset, min(block, stop - offset)) for offset in range(start, stop, block)]


class Buffers:
    """A pool of page-aligned buffers. A buffer is reused once the last view of it is gone.

    Callers never release a buffer. A read that timed out and finishes later therefore cannot write into a
    buffer that has been reused.
    """

    def __init__(self, prepare: Callable[[Arena], None] | None = None, block: int = BLOCK) -> None:
        """`block` is the size of each buffer. `prepare` is called once on each new one, e.g. to pin it."""
        self.block = block
        self._prepare = prepare
        self._idle: list[Arena] = []

    def take(self, size: int) -> memoryview:
        """Return a buffer of `size` bytes. A size too large or too small for the pool gets a bytearray."""
        if size > self.block or (size < CHUNK and self._prepare is None):
            return memoryview(bytearray(size))
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = Arena(self.block)
            if self._prepare:
                self._prepare(arena)
        array = (ctypes.c_ubyte * self.block).from_buffer(arena)
        weakref.finalize(array, self._idle.append, arena).atexit = False
        return memoryview(array).cast("B")[:size]
