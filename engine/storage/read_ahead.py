"""Keeps a disk's queue full, by reading the blocks of a file before they are needed."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial

from tierctl.tiers.blocks import BLOCK, Source, block_ranges
from tierctl.tiers.util.threads import run_into, spawn

_MIN_WINDOW, _MAX_WINDOW = 8, 16
"""How many blocks may be in memory. Between these it is a quarter of the file, so as to be no second copy."""

Span = tuple[int, int]
"""The offset and the size of one read."""


class ReadAhead:
    """Reads one file in order, unchecked. A thread that finishes one read starts the next at once."""

    def __init__(self, source: Source, size: int, threads: int) -> None:
        """`size` is about that of the file."""
        self._source = source
        self._window = max(_MIN_WINDOW, min(size // BLOCK // 4, _MAX_WINDOW))
        self._idle_threads = threads
        self._lock = threading.Lock()
        self._waiting: deque[Span] = deque()
        self._results: dict[Span, Future[memoryview]] = {}
        """The reads that are waiting, running or done, until they are passed on."""

    def start(self, size: int) -> None:
        """Start to read up to `size` bytes from the beginning, before it is known which are needed."""
        self._want(block_ranges(0, min(size // BLOCK, self._window) * BLOCK))

    def find(self, offset: int, size: int) -> memoryview | None:
        """Return these bytes, once, if the read of exactly them has started."""
        with self._lock:
            is_started = (offset, size) not in self._waiting
            reading = self._results.pop((offset, size), None) if is_started else None
        return reading.result() if reading else None

    def read(self, spans: Sequence[Span]) -> Iterator[memoryview]:
        """Yield the bytes of each span. `aligned_spans` gives spans that `start` may have read already."""
        try:
            self._want(spans)
            for span in spans:
                data = self._results[span].result()
                with self._lock:
                    del self._results[span]
                self._start_threads()
                yield data
        finally:
            self._want([])

    def _want(self, spans: Sequence[Span]) -> None:
        """Make these the spans to read, and drop all others."""
        with self._lock:
            started = self._results.keys() - set(self._waiting)
            self._waiting = deque(span for span in spans if span not in started)
            self._results = {span: self._results[span] if span in started else Future() for span in spans}
        self._start_threads()

    def _start_threads(self) -> None:
        while True:
            with self._lock:
                if not (self._idle_threads and (task := self._next())):
                    return
                self._idle_threads -= 1
            spawn(partial(self._work, [task]))

    def _work(self, tasks: list[tuple[Span, Future[memoryview]]]) -> None:
        while tasks:
            span, result = tasks.pop()
            run_into(result, [partial(self._source, *span)])
            with self._lock:
                if task := self._next():
                    tasks.append(task)
                else:
                    self._idle_threads += 1

    def _next(self) -> tuple[Span, Future[memoryview]] | None:
        """Take the next waiting read, if the window has room, or if the caller is to wait for that one."""
        if not self._waiting:
            return None
        is_first = self._waiting[0] == next(iter(self._results))
        if len(self._results) - len(self._waiting) >= self._window and not is_first:
            return None
        span = self._waiting.popleft()
        return span, self._results[span]


def aligned_spans(start: int, stop: int) -> list[Span]:
    """Divide a range at the multiples of `BLOCK`."""
    firsts = (max(start, offset) for offset in range(start - start % BLOCK, stop, BLOCK))
    return [(first, min(stop, first - first % BLOCK + BLOCK) - first) for first in firsts]
