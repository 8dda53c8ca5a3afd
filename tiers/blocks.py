"""Bytes in transit: blocks with their checksums, and the buffers that carry them."""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tierctl._native import CHUNK, Arena, crc32c, crc32c_combine

BLOCK = 8 * CHUNK
"""Files move in blocks of this size."""
PAGE = 4096
"""What direct I/O needs addresses, offsets and lengths to be multiples of."""


class Block(NamedTuple):
    """`data` stays valid for as long as it is referenced."""

    data: memoryview
    crc32c: int

    @classmethod
    def of(cls, data: bytes | bytearray | memoryview) -> "Block":
        return cls(memoryview(data), crc32c(data))

    @classmethod
    def from_chunks(cls, data: memoryview, checksums: Sequence[int]) -> "Block":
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
    """Page-aligned buffers, each reused once the last view of it is gone.

    No caller has to say when it is done, so a read that was given up as hung can never land in a
    buffer that holds something else by then.
    """

    def __init__(self, prepare: Callable[[Arena], None] | None = None, block: int = BLOCK) -> None:
        self.block = block
        self._prepare = prepare
        self._idle: list[Arena] = []

    def take(self, size: int) -> memoryview:
        if size > self.block or (size < CHUNK and self._prepare is None):
            return memoryview(bytearray(size))
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = Arena(self.block)
            if self._prepare:
                self._prepare(arena)
        loan = (ctypes.c_ubyte * self.block).from_buffer(arena)
        weakref.finalize(loan, self._idle.append, arena).atexit = False
        return memoryview(loan).cast("B")[:size]
