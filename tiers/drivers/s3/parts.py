"""Cuts a stream into the parts of an upload, and presents a part as the body of a request."""

import io
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tierctl.errors import Corrupt, Full
from tierctl.tiers.blocks import BLOCK, Block, combine

MAX_PARTS = 10_000
LARGEST_PART = 5 << 30
IN_FLIGHT = 192 << 20
"""The maximum bytes that the parts of one upload hold in memory."""

USUAL_PART = 32 << 20
"""A smaller file is sent in one request."""
_PIECE = 1 << 20


def part_size(size: int) -> int:
    """The part size for a file of `size` bytes.

    It is a multiple of BLOCK, so whole blocks are never split.
    """
    return max(USUAL_PART, -(-size // (MAX_PARTS * BLOCK)) * BLOCK)


class Part:
    """One part of an upload. It references its blocks, so their bytes reach the socket without a copy."""

    def __init__(self) -> None:
        self.size = 0
        self.crc32c = 0
        self._views: list[memoryview] = []

    def add(self, block: Block) -> None:
        self._keep(block.data)
        self.crc32c = combine([(self.crc32c, self.size), (block.crc32c, len(block.data))])
        self.size += len(block.data)

    def pieces(self) -> Iterator[memoryview]:
        return (view[at : at + _PIECE] for view in self._views for at in range(0, len(view), _PIECE))

    def _keep(self, data: memoryview) -> None:
        # Copy a small view: it would keep its whole buffer alive, which IN_FLIGHT does not count.
        is_small = 2 * len(data) < min(BLOCK, memoryview(data.obj).nbytes)
        self._views.append(memoryview(bytes(data)) if is_small else data)


class SpooledPart(Part):
    """A part that is too large for memory. It is kept in a temporary file, since it may be sent again."""

    def __init__(self) -> None:
        super().__init__()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def pieces(self) -> Iterator[memoryview]:
        return (memoryview(os.pread(self._file.fileno(), _PIECE, at)) for at in range(0, self.size, _PIECE))

    def _keep(self, data: memoryview) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise Full(
                f"a very large file's part cannot be buffered in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with 5 GiB free"
            ) from error


def cut(blocks: Iterable[Block], size: int) -> Iterator[Part]:
    """Regroup blocks into parts, of which there is at least one.

    All parts but the last have exactly `size` bytes, as some stores require.
    """
    new = Part if size <= IN_FLIGHT else SpooledPart
    filling = [new()]  # The part is popped from this list, so that this frame does not keep it alive.
    has_yielded = False
    for block in blocks:
        rest: Block | None = block
        while rest is not None:
            head, rest = _split(rest, size - filling[0].size)
            filling[0].add(head)
            if filling[0].size == size:
                yield filling.pop()
                filling, has_yielded = [new()], True
    if filling[0].size or not has_yielded:
        yield filling.pop()


def _split(block: Block, at: int) -> tuple[Block, Block | None]:
    """Split a block at an offset, and verify that the two checksums combine to the original one."""
    if len(block.data) <= at:
        return block, None
    head, tail = Block.of(block.data[:at]), Block.of(block.data[at:])
    if combine([(head.crc32c, at), (tail.crc32c, len(tail.data))]) != block.crc32c:
        raise Corrupt("a block changed in memory on its way to S3; try again")
    return head, tail


class Body(io.RawIOBase):
    """Presents a part as a file to botocore, which may only read it from the start."""

    def __init__(self, part: Part, alive: Callable[[], None]) -> None:
        self._part: Part | None = part
        self._size = part.size
        self._alive = alive
        self._pieces = part.pieces()
        self._at = 0

    def __len__(self) -> int:
        return self._size

    def close(self) -> None:
        """Release the buffers. A failed request stays alive in reference cycles, and so does its body."""
        self._part, self._pieces = None, iter(())
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        if self._at not in (0, self._size):
            raise io.UnsupportedOperation("a part is sent whole")
        self._pieces = self._part.pieces() if self._part and self._at == 0 else iter(())
        return self._at

    def read(self, size: int = -1) -> Any:
        """Return the next piece, even if it exceeds `size`. The HTTP client sends whatever it gets."""
        self._alive()
        piece = next(self._pieces, b"")
        self._at += len(piece)
        return piece
