"""Copies between tensors and windows of the file in which they have their places."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierctl._native import Arena, Device, Job, Segments
from tierctl.engine.state import gpu
from tierctl.errors import Timeout

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]

_PATIENCE = 600.0
_SLAB = 16 << 20
"""torch copies at most this much at a time, which bounds its scratch memory on a GPU."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_threads() -> int:
    """More than this many do not make memory any faster."""
    return min(len(os.sched_getaffinity(0)), 16)


def finish(job: Job, patience: float = _PATIENCE) -> None:
    """Wait for the job, in steps short enough for Python to handle signals."""
    done, since = -1, time.monotonic()
    while not job.wait(0.2):
        if job.bytes_done != done:
            done, since = job.bytes_done, time.monotonic()
        elif time.monotonic() - since > patience:
            raise Timeout(f"the snapshot made no progress for {patience:g} s; is the GPU stuck?")


def is_flat(tensor: Tensor) -> bool:
    """Whether its memory is its values, in order."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


class Placement:
    """The engine copies the flat tensors of the host and of CUDA devices; torch copies the rest.

    The arguments have one item per tensor, in the order of the file.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        addresses: Numbers,
        devices: Sequence[torch.device | None],
        offsets: Numbers,
        sizes: Numbers,
    ) -> None:
        self.tensors = tensors
        self.accelerators = [device for device in dict.fromkeys(devices) if device is not None]
        self._rows = np.stack([addresses, offsets, sizes, np.zeros_like(sizes)], axis=1)
        self.engines = {d: engine for d in self.accelerators if (engine := gpu.accelerators.engine(d))}
        by_engine = np.fromiter(map(is_flat, tensors), bool, len(tensors))
        # The engine that copies each tensor, counted from 1; or 0 for the host's threads.
        self._lanes = np.zeros(len(tensors), np.int64)
        if self.accelerators:
            numbers = {None: 0} | {device: lane for lane, device in enumerate(self.engines, 1)}
            self._lanes = np.array([numbers.get(device, -1) for device in devices], np.int64)
            self._rows[:, 3] = self._lanes > 0
        self._by_engine = by_engine & (self._lanes >= 0)
        self._by_torch = np.flatnonzero(~self._by_engine & (sizes > 0))
        self._all = self._passes(self._by_engine)

    @property
    def engine(self) -> Device | None:
        """One of those in use, with which to pin host memory for all."""
        return next(iter(self.engines.values()), None)

    @property
    def extents(self) -> list[list[int]]:
        """The offset and size of each tensor."""
        return self._rows[:, 1:3].tolist()  # type: ignore[no-any-return]

    def pin(self, arena: Arena) -> None:
        if engine := self.engine:
            arena.pin(engine)

    def follow_producers(self) -> None:
        """Order the engine's copies after what this thread has queued on each device."""
        for device, engine in self.engines.items():
            engine.follow(gpu.accelerators.current_stream(device))

    def synchronize(self) -> None:
        """For torch's copies on other threads, which know nothing of this thread's streams."""
        for device in self.accelerators:
            gpu.accelerators.synchronize(device)

    def gather(
        self, window: memoryview, offset: int, deferred: Mask | None = None, owner: object = None
    ) -> Job:
        """Start to fill the window and checksum it. Whatever else belongs in it must be there already.

        Given `deferred`, all other tensors have been copied on return. `owner` keeps its memory alive.
        """
        for slab, place in self._slabs(window, offset):
            place.copy_(slab)
        passes = self._all
        if deferred is not None:
            passes = [
                *self._passes(self._by_engine & ~deferred),
                *self._passes(self._by_engine & deferred, owner),
            ]
        *earlier, (last, last_engine) = passes
        for segments, engine in earlier:
            finish(segments.gather(window, offset, False, copy_threads(), engine))
        return last.gather(window, offset, True, copy_threads(), last_engine)

    def scatter(self, window: memoryview, offset: int) -> None:
        for segments, engine in self._all:
            segments.scatter(window, offset, engine)
        for slab, place in self._slabs(window, offset):
            slab.copy_(place)

    def _passes(self, chosen: Mask, owner: object = None) -> list[tuple[Segments, Device | None]]:
        """The chosen tensors, grouped by device. The last group has those of the host too."""
        engines: list[Device | None] = [*self.engines.values()] or [None]
        lanes = np.where(self._lanes == 0, len(engines), self._lanes)
        return [
            (Segments(self._rows[chosen & (lanes == lane)], (self.tensors, owner)), engine)
            for lane, engine in enumerate(engines, 1)
        ]

    def _slabs(self, window: memoryview, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """What torch must copy within the window: views of a tensor, each with its place there."""
        rows = self._rows[self._by_torch]
        touched = self._by_torch[(rows[:, 1] < offset + len(window)) & (rows[:, 1] + rows[:, 2] > offset)]
        memory = _as_tensor(window) if len(touched) else None
        for index in touched.tolist():
            assert memory is not None
            tensor, (_, start, size, _) = self.tensors[index].detach(), self._rows[index].tolist()
            width = tensor.element_size()
            if not (tensor.is_conj() or tensor.is_neg()):  # Many dtypes have no copy of their own.
                tensor = tensor.view(_INTEGERS.get(width, tensor.dtype))
            end = min(start + size, offset + len(window))
            for at in range(max(start, offset), end, _SLAB):
                cursor = at - offset
                for slab in _views(tensor, (at - start) // width, (min(at + _SLAB, end) - start) // width):
                    yield slab, memory[cursor : cursor + slab.nbytes].view(slab.dtype).view(slab.shape)
                    cursor += slab.nbytes


def _as_tensor(window: memoryview) -> Tensor:
    """torch has no read-only tensors, so a read-only window is copied."""
    buffer: Any = bytearray(window) if window.readonly else window
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that together are the elements from `start` to `stop`, counted in row-major order."""
    if start == stop:
        return
    if stop - start == tensor.numel():
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    first_whole, end_whole = -(-start // row), stop // row
    if first_whole > end_whole:
        yield from _views(tensor[end_whole], start % row, stop % row)
        return
    if start % row:
        yield from _views(tensor[first_whole - 1], start % row, row)
    if first_whole < end_whole:
        yield tensor[first_whole:end_whole]
    if stop % row:
        yield from _views(tensor[end_whole], 0, stop % row)
