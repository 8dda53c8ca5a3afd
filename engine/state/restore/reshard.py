"""Reads the pieces of tensors from their parts. Only checked bytes reach a tensor."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tierctl._native import CHUNK
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.restore.shard_index import Piece, ShardIndex
from tierctl.engine.state.restore.targets import ReadRequest
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.snapshot.tensor_copy import TensorCopier, copy_threads, synchronize_devices
from tierctl.engine.storage.reader import Reader
from tierctl.tiers.format.manifest import File
from tierctl.tiers.util.threads import for_each

_SCRATCH = 128 << 20
"""For regions that do not lie in a row in the file, as when rows were saved and columns are wanted."""

Row = tuple[int, Tensor, bool]
"""An offset in a file, the tensor whose elements lie there in a row, and whether it is the live state's."""

OnOverwrite = Callable[[], None]
"""Called before a write to the live state: perhaps many times, and on any thread."""


class _BufferedRead(NamedTuple):
    offset: int
    stretch: Box
    region: Box
    into: Tensor
    is_live: bool


def read_wants(
    reader: Reader,
    catalog: ShardIndex,
    wants: Sequence[ReadRequest],
    on_overwrite: OnOverwrite = lambda: None,
) -> None:
    rows, detours = defaultdict[int, list[Row]](list), defaultdict[int, list[_BufferedRead]](list)
    for want in wants:
        stored = want.stored
        if want.sharding is None and stored.sharding is None:
            rows[stored.part].append((stored.offset, want.tensor, want.is_live))
            continue
        whole = [Piece(stored.part, stored.offset, Box.whole(stored.shape))]
        for piece in catalog.pieces(stored, catalog.cover(stored, want.box)) if stored.sharding else whole:
            for step in _steps(want, piece):
                if step.stretch == step.region:
                    rows[piece.part].append((step.offset, step.into, step.is_live))
                else:
                    detours[piece.part].append(step)
    for part in sorted({*rows, *detours}):
        first, *further = _batches(detours[part])
        _read_batch(reader, catalog.file(part), rows[part], first, on_overwrite)
        for batch in further:
            _read_batch(reader, catalog.file(part), [], batch, on_overwrite)


def _steps(want: ReadRequest, piece: Piece) -> Iterator[_BufferedRead]:
    width, regions = want.stored.dtype.itemsize, [want.box.overlap(piece.box)]
    while regions:
        region = regions.pop()
        stretch = region.stretch_in(piece.box)
        if stretch != region and stretch.volume * width > _SCRATCH:
            regions += _halves(region)
        elif region.volume:
            into = want.tensor if region == want.box else want.tensor[region.within(want.box)]
            offset = piece.offset + stretch.offset_in(piece.box) * width
            yield _BufferedRead(offset, stretch, region, into, want.is_live)


def _halves(box: Box) -> list[Box]:
    axis = next(axis for axis, extent in enumerate(box.size) if extent > 1)
    half, start, size = box.size[axis] // 2, box.start, box.size

    def changed(numbers: tuple[int, ...], value: int) -> tuple[int, ...]:
        return (*numbers[:axis], value, *numbers[axis + 1 :])

    return [
        Box(start, changed(size, half)),
        Box(changed(start, start[axis] + half), changed(size, size[axis] - half)),
    ]


def _batches(detours: list[_BufferedRead]) -> list[list[_BufferedRead]]:
    batches, used = [list[_BufferedRead]()], 0
    for detour in sorted(detours, key=lambda detour: detour.offset):
        size = detour.stretch.volume * detour.into.itemsize
        if used + size > _SCRATCH and batches[-1]:
            batches, used = [*batches, []], 0
        batches[-1].append(detour)
        used += size
    return batches


def _read_batch(
    reader: Reader, file: File, rows: list[Row], detours: list[_BufferedRead], on_overwrite: OnOverwrite
) -> None:
    scratch = [torch.empty(d.stretch.size, dtype=d.into.dtype, device="cpu") for d in detours]
    buffered = [(detour.offset, tensor, False) for detour, tensor in zip(detours, scratch, strict=True)]
    rows = sorted([*rows, *buffered], key=lambda row: row[0])
    while rows:
        apart, rows = _without_overlaps(rows)
        _read_rows(reader, file, apart, on_overwrite)
    synchronize_devices([detour.into for detour in detours])  # With a timeout, which torch's copies lack.
    if any(detour.is_live for detour in detours):
        on_overwrite()
    with torch.inference_mode():
        for detour, stretch in zip(detours, scratch, strict=True):
            detour.into.copy_(stretch[detour.region.within(detour.stretch)])


def _without_overlaps(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """They overlap only where one saved tensor goes to two that are sharded differently."""
    apart, rest, start, end = [], [], 0, 0
    for row in rows:
        extent = row[0], row[0] + row[1].nbytes
        if extent[0] >= end or extent == (start, end):
            apart.append(row)
            start, end = extent
        else:
            rest.append(row)
    return apart, rest


def _read_rows(reader: Reader, file: File, rows: list[Row], on_overwrite: OnOverwrite) -> None:
    """Only the chunks that hold a tensor are read."""
    tensors = [tensor for _, tensor, _ in rows]
    table = np.array([(tensor.data_ptr(), offset, tensor.nbytes) for offset, tensor, _ in rows], np.int64)
    _, live_starts, live_sizes = table[[is_live for _, _, is_live in rows]].T
    live_ends = live_starts + live_sizes
    placement = TensorCopier(
        tensors, table[:, 0], gpu.accelerators.devices_of(tensors), table[:, 1], table[:, 2]
    )
    if placement.engine:
        reader.read_into(placement.new_buffers)
    placement.synchronize()
    # For each chunk, how many tensors begin in it, less those that have ended before it.
    starts, stops = table[:, 1] // CHUNK, (table[:, 1] + table[:, 2] - 1) // CHUNK + 1
    length = len(file.checksums) + 1
    changes = np.bincount(starts, minlength=length) - np.bincount(stops, minlength=length)
    needed = np.concatenate([[False], np.cumsum(changes) > 0])
    edges = np.flatnonzero(np.diff(needed)).reshape(-1, 2).tolist()
    spans = [
        span for first, end in edges for span in reader.spans(first * CHUNK, min(end * CHUNK, file.size))
    ]

    def read(span: tuple[int, int]) -> None:
        data = reader.read(file, *span).data
        if ((live_starts < span[0] + len(data)) & (live_ends > span[0])).any():
            on_overwrite()
        with torch.inference_mode():
            placement.scatter(data, span[0])

    for_each(read, spans, min(len(spans), copy_threads() if reader.is_from_memory else reader.parallelism))
    placement.synchronize()
