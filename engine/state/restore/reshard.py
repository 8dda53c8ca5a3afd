"""Reads tensors from the parts that hold their pieces, whatever sharding they were saved with.

Only bytes whose checksums have been verified reach a tensor.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierctl._native import CHUNK
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.restore.requests import ReadRequest
from tierctl.engine.state.restore.shard_index import Piece, ShardIndex
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.snapshot.copy_plan import CopyPlan
from tierctl.engine.state.snapshot.tensor_copy import TensorCopier, copy_threads
from tierctl.engine.storage.read_ahead import Span
from tierctl.engine.storage.reader import Reader
from tierctl.tiers.format.manifest import File
from tierctl.tiers.util.threads import for_each

_SCRATCH = 128 << 20
"""The buffer size for regions that are not contiguous in the file, such as columns of a tensor saved by rows.
"""

_DirectRead = tuple[int, Tensor, bool]
"""A file offset, the tensor to fill from the contiguous bytes there, and whether that tensor is live."""

OnOverwrite = Callable[[], None]
"""A callback that runs before each write to the live state, on any thread."""


class _BufferedRead(NamedTuple):
    """Reads `span`, which is contiguous in the file, and copies its `region` into `target`."""

    offset: int
    span: Box
    region: Box
    target: Tensor
    is_live: bool


def read_tensors(
    reader: Reader, index: ShardIndex, requests: list[ReadRequest], on_overwrite: OnOverwrite = lambda: None
) -> None:
    """Fills the tensor of each request, one part after another."""
    for file, direct, buffered in _reads_by_file(index, requests):
        for batch in _batches(buffered):
            _read_batch(reader, file, direct, batch, on_overwrite)
            direct = []
    reader.stop_reading_ahead()


def verify_tensors(reader: Reader, index: ShardIndex, requests: list[ReadRequest]) -> None:
    """Reads the bytes that `read_tensors` would, and raises as it would, but fills no tensor."""
    for file, direct, buffered in _reads_by_file(index, requests):
        extents = [(offset, tensor.nbytes) for offset, tensor, _ in direct]
        extents += ((read.offset, read.span.volume * read.target.itemsize) for read in buffered)
        starts, sizes = np.array(extents, np.int64).T
        spans = [span for each in _ranges(file, starts, starts + sizes) for span in reader.spans(*each)]
        for_each(partial(_verify, reader, file), spans, min(len(spans), reader.parallelism))


def require_stored(reader: Reader, index: ShardIndex, requests: list[ReadRequest]) -> None:
    """Raises OnlyWeights if the reader has only weights, and a request needs more. It reads no tensor."""
    for file, direct, buffered in _reads_by_file(index, requests):
        offsets = [offset for offset, tensor, _ in direct if tensor.numel()]
        reader.require_stored(file, max([*offsets, *(read.offset for read in buffered)], default=-1))


def _verify(reader: Reader, file: File, span: Span) -> None:
    reader.read(file, *span)


def _reads_by_file(
    index: ShardIndex, requests: list[ReadRequest]
) -> Iterator[tuple[File, list[_DirectRead], list[_BufferedRead]]]:
    direct: dict[int, list[_DirectRead]] = defaultdict(list)
    buffered: dict[int, list[_BufferedRead]] = defaultdict(list)
    for request in requests:
        stored = request.stored
        if request.sharding is None and stored.sharding is None:
            direct[stored.part].append((stored.offset, request.tensor, request.is_live))
            continue
        whole = [Piece(stored.part, stored.offset, Box.whole(stored.shape))]
        for piece in index.pieces(stored, index.cover(stored, request.box)) if stored.sharding else whole:
            for read in _reads_of(request, piece):
                if read.span == read.region:
                    direct[piece.part].append((read.offset, read.target, read.is_live))
                else:
                    buffered[piece.part].append(read)
    for part in sorted({*direct, *buffered}):
        yield index.file(part), direct[part], buffered[part]


def _reads_of(request: ReadRequest, piece: Piece) -> Iterator[_BufferedRead]:
    """Yields the reads for the overlap of a request with `piece`. Those that need the buffer fit in it."""
    width = request.stored.dtype.itemsize
    regions = [request.box.overlap(piece.box)]
    while regions:
        region = regions.pop()
        span = region.contiguous_in(piece.box)
        if span != region and span.volume * width > _SCRATCH:
            regions += _halves(region)
        elif region.volume:
            target = request.tensor if region == request.box else request.tensor[region.within(request.box)]
            offset = piece.offset + span.offset_in(piece.box) * width
            yield _BufferedRead(offset, span, region, target, request.is_live)


def _halves(box: Box) -> list[Box]:
    """Splits a region along its first axis that is longer than 1."""
    axis = next(axis for axis, extent in enumerate(box.size) if extent > 1)
    half = box.size[axis] // 2
    start, lower, upper = list(box.start), list(box.size), list(box.size)
    start[axis] += half
    lower[axis], upper[axis] = half, upper[axis] - half
    return [Box(box.start, tuple(lower)), Box(tuple(start), tuple(upper))]


def _batches(reads: list[_BufferedRead]) -> Iterator[list[_BufferedRead]]:
    """Yields the reads in file order, in batches that fit the buffer. There is always at least one batch."""
    batch, used = list[_BufferedRead](), 0
    for read in sorted(reads, key=lambda read: read.offset):
        size = read.span.volume * read.target.itemsize
        if batch and used + size > _SCRATCH:
            yield batch
            batch, used = [], 0
        batch.append(read)
        used += size
    yield batch


def _read_batch(
    reader: Reader, file: File, direct: list[_DirectRead], batch: list[_BufferedRead], notify: OnOverwrite
) -> None:
    buffers = [torch.empty(read.span.size, dtype=read.target.dtype, device="cpu") for read in batch]
    direct = direct + [(read.offset, buffer, False) for read, buffer in zip(batch, buffers, strict=True)]
    direct.sort(key=lambda read: read[0])
    while direct:
        disjoint, direct = _split_overlaps(direct)
        _read_direct(reader, file, disjoint, notify)
    # This wait has a timeout, which torch's copies below lack.
    gpu.accelerators.wait_until_idle(gpu.accelerators.devices_of([read.target for read in batch]))
    if any(read.is_live for read in batch):
        notify()
    with torch.inference_mode():
        for read, buffer in zip(batch, buffers, strict=True):
            read.target.copy_(buffer[read.region.within(read.span)])


def _split_overlaps(reads: list[_DirectRead]) -> tuple[list[_DirectRead], list[_DirectRead]]:
    """Returns the sorted reads that can be done together, and the rest, which partly overlap those.

    Reads overlap only where one saved tensor is restored into two tensors that are sharded differently.
    """
    disjoint, rest, last = [], [], (0, 0)
    for read in reads:
        extent = read[0], read[0] + read[1].nbytes
        if extent[0] >= last[1] or extent == last:
            disjoint.append(read)
            last = extent
        else:
            rest.append(read)
    return disjoint, rest


def _read_direct(reader: Reader, file: File, reads: list[_DirectRead], on_overwrite: OnOverwrite) -> None:
    """Reads the chunks of `file` that the tensors need, on several threads, and scatters them."""
    offsets, tensors, are_live = zip(*reads, strict=True)
    plan = CopyPlan(tensors, gpu.accelerators.devices_of(tensors), np.array(offsets, np.int64))
    copier = TensorCopier(tensors, plan)
    starts, ends = plan.offsets, plan.offsets + plan.sizes
    live_starts, live_ends = starts[list(are_live)], ends[list(are_live)]
    if copier.engine:
        reader.read_into(copier.new_buffers)
    copier.synchronize()

    def overwrite(offset: int, size: int) -> None:
        if ((live_starts < offset + size) & (live_ends > offset)).any():
            on_overwrite()

    def read(span: Span) -> None:
        data = reader.read(file, *span).data
        overwrite(*span)
        with torch.inference_mode():
            copier.scatter(data, span[0])

    def use(data: memoryview, offset: int, checksums: Sequence[int]) -> list[int]:
        return copier.scatter_intact(data, offset, checksums, partial(overwrite, offset, len(data)))

    ranges = _ranges(file, starts, ends)
    if copier.engine or len(plan.by_torch):
        spans = [span for each in ranges for span in reader.spans(*each)]
    else:
        spans = reader.use_unchecked(file, ranges, use)
    for_each(read, spans, min(len(spans), copy_threads() if reader.is_from_memory else reader.parallelism))
    copier.synchronize()


def _ranges(file: File, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Returns the start and end of each run of chunks that the tensors at these ranges of `file` need."""
    # A chunk is needed if more tensors have begun in or before it than have ended before it.
    length = len(file.checksums) + 1
    begun = np.bincount(starts // CHUNK, minlength=length)
    ended = np.bincount((ends - 1) // CHUNK + 1, minlength=length)
    needed = np.concatenate([[False], np.cumsum(begun - ended) > 0])
    ranges = (np.flatnonzero(np.diff(needed)).reshape(-1, 2) * CHUNK).tolist()
    return [(start, min(end, file.size)) for start, end in ranges]
