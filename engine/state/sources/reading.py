"""Fills tensors with regions of a source's tensors, on several threads and with bounded buffers."""

import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten.tree import have_same_bytes
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.snapshot.tensor_copy import copy_threads
from tierctl.engine.state.sources.contents import Chunk, Extent, SourceTensor
from tierctl.engine.state.sources.files import BLOCK, Files, LocalFiles
from tierctl.tiers.util.threads import for_each

_MAX_DIRECT_SIZE = 32 << 20
"""The most bytes that one call reads straight into tensors. Each call costs a thread, for its timeout."""
_COMPARED_SIZE = 16 << 20


class Region(NamedTuple):
    """A tensor to fill with `box` of `source`. It may have another floating dtype, and any strides."""

    source: SourceTensor
    box: Box
    target: Tensor
    is_live: bool = False


class _Piece(NamedTuple):
    """A view of a target, and the range of a file that has its elements."""

    file: str
    start: int
    end: int
    dtype: torch.dtype
    strides: tuple[int, ...]
    target: Tensor
    is_live: bool


def read_regions(files: Files, regions: Sequence[Region], on_overwrite: Callable[[], None]) -> int:
    """Fills the targets, and returns how many bytes that took. It reads all headers before it writes."""
    overlaps = [
        (region, chunk, box)
        for region in regions
        for chunk in region.source.chunks
        if (box := region.box if region.box == chunk.box else region.box.overlap(chunk.box)).volume
    ]
    found = _find_all([chunk for _, chunk, _ in overlaps], files.parallelism)
    pieces, copies = list[_Piece](), list[tuple[Tensor, Tensor, bool]]()
    for region, chunk, box in overlaps:
        target = region.target if box == region.box else region.target[box.within(region.box)]
        if isinstance(data := found[id(chunk)], Tensor):
            copies.append((target, data[box.within(chunk.box)], region.is_live))
        else:
            skipped = sum(
                (a - b) * n for a, b, n in zip(box.start, chunk.box.start, data.strides, strict=True)
            )
            extent = data._replace(offset=data.offset + skipped * region.source.dtype.itemsize)
            pieces += _pieces(extent, region.source.dtype, target, region.is_live, files.request_size)

    # This wait has a timeout, which torch's copies lack.
    gpu.accelerators.wait_until_idle(gpu.accelerators.devices_of([region.target for region in regions]))
    _read_pieces(files, pieces, on_overwrite)
    with torch.inference_mode():
        for target, values, is_live in copies:
            if is_live:
                on_overwrite()
            target.copy_(values)
    return sum(piece.end - piece.start for piece in pieces) + sum(values.nbytes for _, values, _ in copies)


def read_box(files: Files, source: SourceTensor, box: Box) -> Tensor:
    """Returns a region of `source` as a new tensor."""
    target = torch.empty(box.size, dtype=source.dtype, device="cpu")
    read_regions(files, [Region(source, box, target)], lambda: None)
    return target


def are_equal(files: Files, one: SourceTensor, other: SourceTensor, box: Box) -> bool:
    """Whether two tensors of one dtype have the same bytes in `box`. It holds a bounded part of each."""
    if box.volume * one.dtype.itemsize <= _COMPARED_SIZE:
        return not box.volume or have_same_bytes(read_box(files, one, box), read_box(files, other, box))
    axis = next(axis for axis, n in enumerate(box.size) if n > 1)
    half, start, size = box.size[axis] // 2, [*box.start], [*box.size]
    size[axis] = half
    first = Box(box.start, tuple(size))
    start[axis], size[axis] = start[axis] + half, box.size[axis] - half
    return all(are_equal(files, one, other, each) for each in (first, Box(tuple(start), tuple(size))))


def _find_all(chunks: list[Chunk], threads: int) -> dict[int, Extent | Tensor]:
    found: dict[int, Extent | Tensor] = {}
    distinct = {id(chunk): chunk for chunk in chunks}
    for_each(lambda key: found.setdefault(key, distinct[key].find()), distinct, min(len(distinct), threads))
    return found


def _pieces(extent: Extent, dtype: torch.dtype, target: Tensor, is_live: bool, most: int) -> Iterator[_Piece]:
    """Splits the target along its largest stride in the file, until each range has at `most` bytes."""
    file, start, strides = extent
    last = sum((n - 1) * stride for n, stride in zip(target.shape, strides, strict=True))
    if (size := (last + 1) * dtype.itemsize) <= most:
        yield _Piece(file, start, start + size, dtype, strides, target, is_live)
        return
    axis = max((axis for axis, n in enumerate(target.shape) if n > 1), key=strides.__getitem__)
    half = target.shape[axis] // 2
    yield from _pieces(extent, dtype, target.narrow(axis, 0, half), is_live, most)
    rest = extent._replace(offset=start + half * strides[axis] * dtype.itemsize)
    yield from _pieces(rest, dtype, target.narrow(axis, half, target.shape[axis] - half), is_live, most)


def _read_pieces(files: Files, pieces: list[_Piece], on_overwrite: Callable[[], None]) -> None:
    # A request to a server may go on after its timeout, and so never gets a tensor's memory.
    is_local = isinstance(files, LocalFiles)
    threads = copy_threads() if is_local else files.parallelism
    direct, buffered = list[_Piece](), list[_Piece]()
    for piece in sorted(pieces, key=lambda piece: piece[:3]):
        (direct if is_local and _has_the_files_layout(piece) else buffered).append(piece)
    share = sum(piece.end - piece.start for piece in direct) // (2 * threads)
    most = max(files.request_size, min(share, _MAX_DIRECT_SIZE))
    worker = _Worker(files, on_overwrite)
    calls = [partial(worker.read_directly, batch) for batch in _batches(direct, most)]
    calls += [partial(worker.read_buffered, batch) for batch in _neighbours(buffered, files.request_size)]
    for_each(lambda call: call(), calls, min(len(calls), threads))


def _batches(pieces: list[_Piece], most: int) -> list[list[_Piece]]:
    """Groups the pieces of each file, so that a group has at `most` bytes."""
    batches: list[list[_Piece]] = []
    room = 0
    for piece in pieces:
        if piece.end - piece.start > room or piece.file != batches[-1][0].file:
            batches.append([])
            room = most
        batches[-1].append(piece)
        room -= piece.end - piece.start
    return batches


def _neighbours(pieces: list[_Piece], most: int) -> Iterator[list[_Piece]]:
    """Groups the pieces that are next to each other, as long as they span at `most` bytes."""
    batch: list[_Piece] = []
    for piece in pieces:
        is_near = batch and piece.file == batch[0].file and piece.start - batch[-1].end < BLOCK
        if batch and not (is_near and piece.end - batch[0].start <= most):
            yield batch
            batch = []
        batch.append(piece)
    if batch:
        yield batch


class _Worker(threading.local):
    """Performs requests. Each thread has its own buffer, whose pages take no memory until they are used."""

    def __init__(self, files: Files, on_overwrite: Callable[[], None]) -> None:
        self._files = files
        self._on_overwrite = on_overwrite
        self._buffer = memoryview(mmap.mmap(-1, files.request_size, mmap.MAP_PRIVATE))

    @torch.inference_mode()
    def read_directly(self, pieces: list[_Piece]) -> None:
        if any(piece.is_live for piece in pieces):
            self._on_overwrite()
        self._files.read_ranges(pieces[0].file, [(each.start, _memory_of(each.target)) for each in pieces])

    @torch.inference_mode()
    def read_buffered(self, pieces: list[_Piece]) -> None:
        start, end = pieces[0].start, max(piece.end for piece in pieces)
        self._files.read_ranges(pieces[0].file, [(start, self._buffer[: end - start])])
        for piece in pieces:
            if piece.is_live:
                self._on_overwrite()
            values = torch.frombuffer(
                self._buffer[piece.start - start : piece.end - start], dtype=piece.dtype
            )
            piece.target.copy_(values.as_strided(piece.target.shape, piece.strides))


def _memory_of(tensor: Tensor) -> memoryview:
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _has_the_files_layout(piece: _Piece) -> bool:
    """Whether the bytes can be read straight into the target."""
    target = piece.target
    if not (target.is_cpu and target.dtype == piece.dtype and target.is_contiguous()):
        return False
    axes = zip(target.shape, target.stride(), piece.strides, strict=True)
    return not (target.is_conj() or target.is_neg()) and all(n == 1 or a == b for n, a, b in axes)
