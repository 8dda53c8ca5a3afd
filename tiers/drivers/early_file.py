"""A file on a local disk that is written while its bytes are still being produced, before it has a name."""

import os
import threading
from collections.abc import Iterator

from tierctl._native import FileView
from tierctl.tiers.blocks import BLOCK, Block
from tierctl.tiers.drivers.direct_io import DirectFile
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import for_each

_THREADS, _LONGEST_WRITE = 3, 4 * BLOCK
"""Long writes keep the disk's queue full with few calls, while the snapshot takes most of the processors."""


class EarlyFile(DirectFile):
    """A file without a name, which the kernel deletes unless `link` gives it one.

    `write_from` fills it from a mapped file in the background, unchecked. The usual write must follow, with
    the checked blocks of that same file. It skips a block that is still the mapped memory, and so writes only
    those that the reader had to take from another copy.
    """

    def __init__(self, folder: str, size: int) -> None:
        super().__init__(folder, os.O_WRONLY | os.O_TMPFILE, 0o600)
        self.size = size
        self._changed = threading.Condition()
        self._ready = self._started = 0
        """How many bytes at the start may be written, and for how many a write has started."""
        self._running: dict[int, int] = {}
        """The start and the end of each write that has not returned."""
        self._is_stopped = self._has_failed = False
        self.reserve(size)

    def set_ready(self, count: int) -> None:
        """Lets `write_from` write the first `count` bytes, which must not change any more."""
        with self._changed:
            self._ready = count
            self._changed.notify_all()

    def stop(self) -> None:
        """Makes `write_from` start no further write."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def write_from(self, source: memoryview) -> None:
        """Writes the bytes of `source` as they become ready, until the last one or until `stop`."""

        def write(span: tuple[int, int]) -> None:
            is_written = False
            try:
                with ignoring(OSError, doing="writing a file early"):
                    self.write_at(span[0], source[slice(*span)])
                    is_written = True
            finally:
                with self._changed:
                    del self._running[span[0]]
                    self._has_failed |= not is_written
                    self._is_stopped |= not is_written
                    self._changed.notify_all()

        for_each(write, self._ready_spans(), _THREADS)

    def link(self, path: str) -> None:
        descriptors = os.open("/proc/self/fd", os.O_RDONLY)
        try:  # Only with a folder's descriptor does Python ask the kernel to follow the link.
            os.link(str(self.fileno()), path, src_dir_fd=descriptors)
        finally:
            os.close(descriptors)

    def write_block(self, offset: int, block: Block) -> None:
        end = offset + len(block.data)

        def is_settled() -> bool:
            is_running = any(start < end and offset < stop for start, stop in self._running.items())
            return not is_running and (end <= self._started or self._is_stopped)

        with self._changed:
            self._changed.wait_for(is_settled)
            is_written = end <= self._started and not self._has_failed
        if not (is_written and isinstance(block.data.obj, FileView)):
            super().write_block(offset, block)

    def close(self) -> None:
        self.stop()
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
        super().close()

    def _ready_spans(self) -> Iterator[tuple[int, int]]:
        while self._started < self.size:
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopped or self._ready > self._started)
                if self._is_stopped:
                    return
                start = self._started
                end = self._running[start] = self._started = min(self._ready, start + _LONGEST_WRITE)
            yield start, end
