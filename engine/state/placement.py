"""Copies between tensors and windows of the file in which they have their places."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierctl._native import Arena, CudaError, Device, Job, Segments
from tierctl.engine.state import gpu
from tierctl.errors import Error, SaveFailed, Timeout
from tierctl.tiers.blocks import Buffers

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]

_PATIENCE = 600.0
_TIME_TO_STOP = 5.0
_SLAB = 16 << 20
"""torch copies at most this much at a time, which bounds its scratch memory on a GPU. Slabs end at
multiples of this in the file, as do the pinned blocks of an arena, of which no copy may span two."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_threads() -> int:
    """More than this many do not make memory any faster."""
    return min(len(os.sched_getaffinity(0)), 16)


def wait_for(job: Job) -> None:
    """In steps short enough for Python to handle signals. An interruption leaves the job running."""
    done, since = -1, time.monotonic()
    with _gpu_failure_as(SaveFailed):
        while not job.wait(0.2):
            if job.bytes_done != done:
                done, since = job.bytes_done, time.monotonic()
            elif time.monotonic() - since > _PATIENCE:
                job.cancel(0)
                raise Timeout(f"the snapshot made no progress for {_PATIENCE:g} s; is the GPU stuck?")


def finish(job: Job) -> None:
    """Wait for the job. If that is interrupted it is stopped, since its window will be used again."""
    try:
        wait_for(job)
    except BaseException:
        job.cancel(_TIME_TO_STOP)
        raise


class Placement:
    """The engine copies the flat tensors of the host and of CUDA devices; torch copies the rest.

    The arguments have one item per tensor, in the order of the file; `devices` may be empty if all
    are on the host.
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
        self._accelerators = [device for device in dict.fromkeys(devices) if device is not None]
        self._engines = {d: engine for d in self._accelerators if (engine := gpu.accelerators.engine(d))}
        self._rows = np.stack([addresses, offsets, sizes, np.zeros_like(sizes)], axis=1)
        if self._accelerators:
            numbers = {None: 0} | {device: number for number, device in enumerate(self._engines, 1)}
            self._rows[:, 3] = [numbers.get(device, -1) for device in devices]
        self.by_engine: Mask = _are_flat(tensors) & (self._rows[:, 3] >= 0)
        self._by_torch = np.flatnonzero(~self.by_engine & (sizes > 0))

    @property
    def engine(self) -> Device | None:
        """One of those in use, with which to pin host memory for all."""
        return next(iter(self._engines.values()), None)

    @property
    def extents(self) -> list[list[int]]:
        """The offset and size of each tensor."""
        return self._rows[:, 1:3].tolist()  # type: ignore[no-any-return]

    def pin(self, arena: Arena) -> None:
        if engine := self.engine:
            gpu.accelerators.pin(arena, engine)

    def new_buffers(self) -> Buffers:
        """Pinned if there is an `engine`. They hold none of the tensors, and so may outlive them."""
        return Buffers(partial(gpu.accelerators.pin, engine=self.engine) if self.engine else None)

    def follow_producers(self) -> None:
        """Order the engine's copies after what this thread has queued on each device."""
        with _gpu_failure_as(SaveFailed):
            for device, engine in self._engines.items():
                engine.follow(gpu.accelerators.current_stream(device))

    def synchronize(self) -> None:
        """For torch's copies on other threads, which know nothing of this thread's streams."""
        for device in self._accelerators:
            gpu.accelerators.synchronize(device)

    def gather(self, window: memoryview, offset: int) -> list[int]:
        """Fill the window, and checksum its chunks. Whatever else belongs in it must be there already."""
        self._gather_by_torch(window, offset)
        finish(job := self._all.gather(window, offset, checksum=True, threads=copy_threads()))
        return job.checksums

    def gather_lazily(self, window: memoryview, deferred: Mask, owner: object) -> Job:
        """`gather` the whole file, leaving the `deferred` tensors and the checksums to the job.

        Only tensors in `by_engine` can be deferred. `owner` keeps their memory alive.
        """
        self._gather_by_torch(window, 0)
        threads = copy_threads()
        at_once = self._segments(self.by_engine & ~deferred, self.tensors)
        finish(at_once.gather(window, 0, checksum=False, threads=threads))
        spare = max(1, threads - 1)  # Training goes on, and must find a core free.
        return self._segments(deferred, owner).gather(window, 0, checksum=True, threads=spare)

    def scatter(self, window: memoryview, offset: int) -> None:
        with _gpu_failure_as(Error):
            self._all.scatter(window, offset)
        for slab, place in self._slabs(window, offset):
            slab.copy_(place)

    @cached_property
    def _all(self) -> Segments:
        return self._segments(self.by_engine, self.tensors)

    def _segments(self, chosen: Mask, owner: object) -> Segments:
        return Segments(self._rows[chosen], list(self._engines.values()), owner)

    def _gather_by_torch(self, window: memoryview, offset: int) -> None:
        for slab, place in self._slabs(window, offset):
            place.copy_(slab)

    def _slabs(self, window: memoryview, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """What torch must copy within the window: views of a tensor, each with its place there."""
        starts, sizes = self._rows[self._by_torch, 1], self._rows[self._by_torch, 2]
        touched = self._by_torch[(starts < offset + len(window)) & (starts + sizes > offset)]
        if not len(touched):
            return
        memory = _as_tensor(window)
        for index in touched.tolist():
            tensor, (_, start, size, _) = self.tensors[index].detach(), self._rows[index].tolist()
            width = tensor.element_size()
            if not (tensor.is_conj() or tensor.is_neg()):  # Many dtypes have no copy of their own.
                tensor = tensor.view(_INTEGERS.get(width, tensor.dtype))
            first, end = max(start, offset), min(start + size, offset + len(window))
            cuts = [first, *range(first - first % _SLAB + _SLAB, end, _SLAB), end]
            cursor = first - offset
            for left, right in pairwise(cuts):
                for slab in _views(tensor, (left - start) // width, (right - start) // width):
                    yield slab, memory[cursor : cursor + slab.nbytes].view(slab.dtype).view(slab.shape)
                    cursor += slab.nbytes


@contextmanager
def _gpu_failure_as(kind: type[Error]) -> Iterator[None]:
    try:
        yield
    except CudaError as error:
        raise kind(f"a copy between GPU and host failed: {error}") from None


def _are_flat(tensors: Sequence[Tensor]) -> Mask:
    """For each, whether its memory is its values, in order."""
    contiguous, negated, conjugated = (
        np.fromiter(map(test, tensors), bool, len(tensors))
        for test in (Tensor.is_contiguous, Tensor.is_neg, Tensor.is_conj)
    )
    flat: Mask = contiguous & ~(negated | conjugated)
    return flat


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
