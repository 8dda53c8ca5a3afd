"""Raw copies, writes and reads of a state's bytes. Their times are lower bounds for any checkpointer."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import LifoQueue, SimpleQueue

import torch

from benchmarks.harness import Figures
from benchmarks.states import State
from tierctl._native import Arena, FileView, chunk_checksums
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.snapshot.snapshot import Snapshot
from tierctl.tiers.blocks import BLOCK, PAGE
from tierctl.tiers.util.threads import for_each

QUEUES = {"8 × 8 MiB": (8, BLOCK), "2 × 64 MiB": (2, 8 * BLOCK)}
"""The threads and request sizes with which direct I/O is tried. The fastest is the limit."""
Queue = tuple[int, int]


def fastest(results: Mapping[str, Figures], prefix: str, column: int) -> float:
    return min(figures[column] for name, figures in results.items() if name.startswith(prefix))


def engine_copy(state: State, arena: Arena) -> Callable[[], object]:
    snapshot = Snapshot(FlatState(state))
    return lambda: snapshot.fill(arena, lazy=False)


def arena_for(state: State, path: Path) -> Arena:
    size = Snapshot(FlatState(state)).size
    with open(path, "w+b") as file:
        arena = Arena(file.fileno(), size)
        arena.resize(size)
    return arena


def direct_write(source: memoryview, path: Path, queue: Queue) -> None:
    whole = source[: len(source) // PAGE * PAGE]
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, len(whole))
    _each_block(whole, queue, lambda block, at: os.pwrite(descriptor, block, at))
    os.fsync(descriptor)
    os.close(descriptor)


def warm_buffer(size: int) -> memoryview:
    arena = Arena(-(-size // PAGE) * PAGE)
    torch.frombuffer(arena, dtype=torch.uint8).zero_()
    return memoryview(arena)


def direct_read(path: Path, into: memoryview, queue: Queue) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    _each_block(into, queue, lambda block, at: os.preadv(descriptor, [block], at))
    os.close(descriptor)


def checked_read(path: Path, into: memoryview) -> None:
    """Reads a file with direct I/O into a few buffers, and copies it from there with its checksums.

    No restore that checks each byte before it reaches a tensor can do less.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    free, filled = LifoQueue[memoryview](), SimpleQueue[tuple[int, memoryview]]()
    for _ in range(16):
        free.put(memoryview(Arena(BLOCK)))

    def read(_: memoryview, at: int) -> None:
        os.preadv(descriptor, [buffer := free.get()], at)
        filled.put((at, buffer))

    def copy(*_: object) -> None:
        at, buffer = filled.get()
        chunk_checksums(buffer[: len(target := into[at : at + BLOCK])], target)
        free.put(buffer)

    copying = torch.get_num_threads(), BLOCK
    at_once(lambda: _each_block(into, (8, BLOCK), read), lambda: _each_block(into, copying, copy))
    os.close(descriptor)


def at_once(*calls: Callable[[], object]) -> None:
    for_each(lambda call: call(), calls, len(calls))


def mapped_copy(path: Path, into: memoryview) -> None:
    """Copies a file in memory with its checksums, in one pass on all cores."""
    with open(path, "rb") as file:
        source = memoryview(FileView(file.fileno()))
    queue = torch.get_num_threads(), BLOCK
    _each_block(source, queue, lambda block, at: chunk_checksums(block, into[at : at + len(block)]))


def _each_block(data: memoryview, queue: Queue, move: Callable[[memoryview, int], object]) -> None:
    threads, size = queue
    for_each(lambda at: move(data[at : at + size], at), range(0, len(data), size), threads)
