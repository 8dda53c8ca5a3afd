"""A file on a local disk that is written while its bytes are still being produced, before it has a name."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from tierctl._native import crc32c
from tierctl.tiers.blocks import BLOCK, Block, block_ranges
from tierctl.tiers.drivers.direct_io import DirectFile
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import for_each

_Written = tuple[int, int] | None
"""The size and the checksum of a block that was written, or None if the write failed."""


class EarlyFile(DirectFile):
    """A file without a name, which the kernel deletes unless `link` gives it one.

    `write_from` fills it in the background. The usual write of the whole file then follows, and skips each
    block that is already there with the same checksum. So bytes that were written too early are replaced.
    """

    def __init__(self, folder: str, size: int) -> None:
        super().__init__(folder, os.O_WRONLY | os.O_TMPFILE, 0o600)
        self.size = size
        self._changed = threading.Condition()
        self._ready = 0
        self._is_stopped = False
        self._started: dict[int, Future[_Written]] = {}
        self.reserve(size)

    def set_ready(self, count: int) -> None:
        """Lets `write_from` write the first `count` bytes."""
        with self._changed:
            self._ready = count
            self._changed.notify_all()

    def stop(self) -> None:
        """Makes `write_from` start no further block."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def write_from(self, source: memoryview, threads: int) -> None:
        """Writes the blocks of `source` as they become ready, until the last one or until `stop`."""

        def write(span: tuple[int, int]) -> None:
            offset, size = span
            data, written = source[offset : offset + size], None
            try:
                with ignoring(OSError, doing="writing a block early"):
                    checksum = crc32c(data)
                    self.write_at(offset, data)
                    written = size, checksum
            finally:
                self._started[offset].set_result(written)

        for_each(write, self._ready_blocks(), threads)

    def link(self, path: str) -> None:
        descriptors = os.open("/proc/self/fd", os.O_RDONLY)
        try:  # Only with a folder's descriptor does Python ask the kernel to follow the link.
            os.link(str(self.fileno()), path, src_dir_fd=descriptors)
        finally:
            os.close(descriptors)

    def write_block(self, offset: int, block: Block) -> None:
        starts = range(offset - offset % BLOCK, offset + len(block.data), BLOCK)
        if not all(start in self._started and self._started[start].done() for start in starts):
            self.stop()  # The caller has caught up.
        written = {start: self._started[start].result() for start in starts if start in self._started}
        if written.get(offset) != (len(block.data), block.crc32c):
            super().write_block(offset, block)

    def _ready_blocks(self) -> Iterator[tuple[int, int]]:
        for offset, size in block_ranges(0, self.size):
            with self._changed:
                while not self._is_stopped and self._ready < offset + size:
                    self._changed.wait()
                if self._is_stopped:
                    return
                self._started[offset] = Future()
            yield offset, size
