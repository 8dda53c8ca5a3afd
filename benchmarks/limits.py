"""Raw copies, writes and reads of a state's bytes. Their times are lower bounds for any checkpointer."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.states import State
from tierctl._native import Arena, chunk_checksums
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.snapshot.snapshot import Snapshot
from tierctl.tiers.blocks import BLOCK, PAGE

THREADS = 8


def engine_copy(state: State, arena: Arena) -> Callable[[], object]:
    snapshot = Snapshot(FlatState(state))
    return lambda: snapshot.fill(arena, lazy=False)


def arena_for(state: State, path: Path) -> Arena:
    size = Snapshot(FlatState(state)).size
    with open(path, "w+b") as file:
        arena = Arena(file.fileno(), size)
        arena.resize(size)
    return arena


def direct_write(source: memoryview, path: Path) -> None:
    whole = source[: len(source) // PAGE * PAGE]
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, len(whole))
    _each_block(len(whole), THREADS, lambda at: os.pwrite(descriptor, whole[at : at + BLOCK], at))
    os.fsync(descriptor)
    os.close(descriptor)


def warm_buffer(size: int) -> memoryview:
    arena = Arena(-(-size // PAGE) * PAGE)
    torch.frombuffer(arena, dtype=torch.uint8).zero_()
    return memoryview(arena)


def read(path: Path, into: memoryview, *, direct: bool) -> None:
    """Reads a file with O_DIRECT if `direct`, and otherwise through the page cache with checksums."""
    descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))

    def read_block(at: int) -> None:
        os.preadv(descriptor, [into[at : at + BLOCK]], at)
        if not direct:
            chunk_checksums(into[at : at + BLOCK])

    _each_block(len(into), THREADS if direct else torch.get_num_threads(), read_block)
    os.close(descriptor)


def _each_block(size: int, threads: int, move: Callable[[int], object]) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(move, range(0, size, BLOCK)))
