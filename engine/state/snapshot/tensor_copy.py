"""Copies between tensors and windows of the file in which they have their places."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierctl._native import Arena, CudaError, Device, Job, Segments
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.devices.device_task import DeviceTask, Steps, cancelled_on_failure, finish, wait_for
from tierctl.engine.state.snapshot.digests import digest_on_device, digest_on_host
from tierctl.engine.state.snapshot.nonfinite import ALWAYS_FINITE, FORMATS
from tierctl.engine.state.snapshot.slabs import SLAB, are_flat, views_with_places
from tierctl.errors import Error, SaveFailed
from tierctl.tiers.blocks import Buffers

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]

UNSTAGED = -1
"""In place of an offset: the tensor has no place in the file, and is read only for its digest."""
_HOST, _NOT_COPIED = 0, -1
"""Devices in a row of `Segments`."""
_SNAPSHOT, _RESTORE = "the snapshot", "the restore"


def copy_threads() -> int:
    """More than this many do not make memory any faster."""
    return min(len(os.sched_getaffinity(0)), 16)


def synchronize_devices(tensors: Sequence[Tensor]) -> None:
    """Wait, with a timeout, for all work on the devices of these tensors."""
    gpu.accelerators.wait_until_idle(gpu.accelerators.devices_of(tensors))


def digests_of(tensors: Sequence[Tensor], timeout: float | None = None) -> NDArray[np.uint64]:
    """The digests that a `TensorCopier` would take while staging these tensors."""
    addresses, sizes = np.array([(t.data_ptr(), t.nbytes) for t in tensors], np.int64).reshape(-1, 2).T
    devices, offsets = gpu.accelerators.devices_of(tensors), np.full(len(tensors), UNSTAGED)
    digested = np.ones(len(tensors), bool)
    placement = TensorCopier(tensors, addresses, devices, offsets, sizes, digested=digested, timeout=timeout)
    placement.gather(memoryview(bytearray()), 0)
    return placement.digests


class TensorCopier:
    """Copies tensors to and from a file, and counts and digests them on their way into it.

    The engine copies the flat tensors of the host and of CUDA devices; torch copies the rest.

    The arguments have one item per tensor, in the order of the file, and then those that are UNSTAGED.
    `devices` may be empty if all are on the host. `timeout` is in seconds without progress.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        addresses: Numbers,
        devices: Sequence[torch.device | None],
        offsets: Numbers,
        sizes: Numbers,
        *,
        counted: Mask | None = None,
        digested: Mask | None = None,
        timeout: float | None = None,
    ) -> None:
        self.tensors = tensors
        self.nonfinite: Numbers = np.zeros(len(tensors), np.int64)
        """How many NaNs and infinities each `counted` tensor has in the file, once that is gathered."""
        self.digests: NDArray[np.uint64] = np.zeros(len(tensors), np.uint64)
        """Of each `digested` tensor's values, once the file is gathered. Equal values have equal digests
        on devices of the same type, whatever their strides and whether they are staged or not."""
        self._timeout = timeout
        self._devices = devices
        self._accelerators = [device for device in dict.fromkeys(devices) if device is not None]
        self._engines = {
            d: engine for d in self._accelerators if (engine := gpu.accelerators.engine(d, timeout))
        }
        self._rows = np.stack([addresses, offsets, sizes, np.zeros_like(sizes)], axis=1)
        if self._accelerators:
            numbers = {None: _HOST} | {device: number for number, device in enumerate(self._engines, 1)}
            self._rows[:, 3] = [numbers.get(device, _NOT_COPIED) for device in devices]
        self._on_host: Mask = self._rows[:, 3] == _HOST
        self.by_engine: Mask = are_flat(tensors) & (self._rows[:, 3] != _NOT_COPIED)
        self._is_staged: Mask = offsets != UNSTAGED
        self._by_torch = np.flatnonzero(~self.by_engine & self._is_staged & (sizes > 0))
        self._counted = np.zeros(len(tensors), bool) if counted is None else counted
        self._digested = np.zeros(len(tensors), bool) if digested is None else digested & (sizes > 0)
        self._lock = threading.Lock()
        self._deferred: Mask | None = None
        """Those of the lazy job, until its results are collected."""
        self._lazy_digests: DeviceTask | None = None

    @property
    def engine(self) -> Device | None:
        """One of those in use, with which to pin host memory for all."""
        return next(iter(self._engines.values()), None)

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
        """For copies on other threads, which know nothing of this thread's streams."""
        gpu.accelerators.wait_until_idle(self._accelerators, self._timeout)

    def gather(self, window: memoryview, offset: int) -> list[int]:
        """Fill the window, and checksum its chunks. Whatever else belongs in it must be there already.

        The window at offset 0 comes first. It starts the counts and digests afresh, and takes those
        digests that are not taken from staged bytes.
        """
        if offset == 0:
            self.nonfinite[:] = self.digests[:] = 0
        digested = self._digested & (offset == 0)
        return self._gather_now(self._all, window, offset, digested, checksum=True).checksums

    def gather_lazily(self, window: memoryview, deferred: Mask, owner: object) -> Job:
        """`gather` the whole file, leaving the `deferred` tensors and the checksums to the job. See `wait`.

        Only tensors in `by_engine` can be deferred. `owner` keeps their memory alive.
        """
        self.nonfinite[:] = self.digests[:] = 0
        at_once = self._segments(self.by_engine & ~deferred, self.tensors)
        self._gather_now(at_once, window, 0, self._digested & ~deferred, checksum=False)
        self._deferred = deferred
        self._lazy_digests = self._start_device_digests(self._digested & deferred)
        spare = max(1, copy_threads() - 1)  # Training goes on, and must find a core free.
        with cancelled_on_failure(self._lazy_digests):
            unstaged = self._unstaged_segments(deferred, owner)
            segments = self._segments(deferred, owner)
            return segments.gather(window, 0, checksum=True, threads=spare, unstaged=unstaged)

    def wait(self, job: Job) -> list[int]:
        """Wait for all that `gather_lazily` began, and return the checksums. Any thread may, repeatedly.

        An interruption leaves the work running.
        """
        try:
            with _gpu_failure_as(SaveFailed):
                wait_for(job, _SNAPSHOT, self._timeout)
                if self._lazy_digests:
                    wait_for(self._lazy_digests, _SNAPSHOT, self._timeout)
        except Exception:
            if self._lazy_digests:
                self._lazy_digests.cancel(0)
            raise
        with self._lock:
            if self._deferred is not None:
                self._collect(job, self._deferred)
                self._deferred = None
        return job.checksums

    def scatter(self, window: memoryview, offset: int) -> None:
        threads = 1 if self._engines else 0  # A thread that waits for a GPU cannot give up.
        with _gpu_failure_as(Error):
            finish(self._all.scatter(window, offset, threads=threads), _RESTORE, self._timeout)
        self._copy_by_torch(window, offset, gather=False)

    def _gather_now(
        self, segments: Segments, window: memoryview, offset: int, digested: Mask, *, checksum: bool
    ) -> Job:
        on_devices = self._start_device_digests(digested)
        with cancelled_on_failure(on_devices), _gpu_failure_as(SaveFailed):
            self._copy_by_torch(window, offset, gather=True)
            strided = digested & self._on_host & ~self._is_staged & ~self.by_engine
            for index in np.flatnonzero(strided).tolist():
                self.digests[index] = digest_on_host(self.tensors[index])
            unstaged = self._unstaged_segments(digested, self.tensors)
            job = segments.gather(
                window, offset, checksum=checksum, threads=copy_threads(), unstaged=unstaged
            )
            finish(job, _SNAPSHOT, self._timeout)
            if on_devices:
                wait_for(on_devices, _SNAPSHOT, self._timeout)
        self._collect(job, digested)
        return job

    def _collect(self, job: Job, chosen: Mask) -> None:
        """Add the results of a job that is done, whose unstaged segments were the `chosen` ones."""
        if counts := job.nonfinite:
            self.nonfinite[self._is_staged] += np.frombuffer(counts, np.int64)
            self.digests[self._is_staged] ^= np.frombuffer(job.digests, np.uint64)
        if digests := job.unstaged_digests:
            self.digests[chosen & self._read_by_engine] = np.frombuffer(digests, np.uint64)

    @cached_property
    def _all(self) -> Segments:
        return self._segments(self.by_engine, self.tensors)

    @cached_property
    def _checks(self) -> NDArray[np.uint16] | None:
        if not (self._counted.any() or self._digested.any()):
            return None
        checks = np.zeros((len(self.tensors), 4), np.uint16)
        if counted := np.flatnonzero(self._counted).tolist():
            dtypes = [self.tensors[index].dtype for index in counted]
            dtypes = dtypes[:1] if len(set(dtypes)) == 1 else dtypes  # One row is quicker to convert.
            checks[counted, :3] = [FORMATS.get(dtype, ALWAYS_FINITE) for dtype in dtypes]
        checks[:, 3] = self._digested & self._on_host
        return checks[self._is_staged]

    @cached_property
    def _read_by_engine(self) -> Mask:
        """The unstaged tensors whose digests the engine takes."""
        return self._digested & self._on_host & self.by_engine & ~self._is_staged

    def _segments(self, copied: Mask, owner: object) -> Segments:
        """All tensors of the file, of which the engine is to copy those in `copied`."""
        rows = self._rows[self._is_staged]
        rows[~copied[self._is_staged], 3] = _NOT_COPIED
        return Segments(rows, list(self._engines.values()), owner, self._checks)

    def _unstaged_segments(self, chosen: Mask, owner: object) -> Segments | None:
        rows = self._rows[chosen & self._read_by_engine]
        rows[:, 1] = np.cumsum(rows[:, 2]) - rows[:, 2]
        return Segments(rows, [], owner) if len(rows) else None

    def _start_device_digests(self, chosen: Mask) -> DeviceTask | None:
        by_device: dict[torch.device | None, list[int]] = {}
        for index in np.flatnonzero(chosen & ~self._on_host).tolist():
            by_device.setdefault(self._devices[index], []).append(index)
        tensors, digests = self.tensors, self.digests

        def steps() -> Steps:
            for indices in by_device.values():
                digests[indices] = yield from digest_on_device([tensors[index] for index in indices])

        return self._start_on_devices(steps()) if by_device else None

    def _start_on_devices(self, steps: Steps) -> DeviceTask:
        """Start torch's work, ordered after what this thread has queued on each device."""
        return DeviceTask(
            _within([gpu.accelerators.stream_after_caller(d) for d in self._accelerators], steps)
        )

    def _copy_by_torch(self, window: memoryview, offset: int, *, gather: bool) -> None:
        starts, sizes = self._rows[self._by_torch, 1], self._rows[self._by_torch, 2]
        touched = self._by_torch[(starts < offset + len(window)) & (starts + sizes > offset)]
        if not len(touched):
            return

        def steps() -> Steps:
            for view, place in self._slabs(touched.tolist(), _as_tensor(window), offset):
                target, source = (place, view) if gather else (view, place)
                yield target.copy_(source).nbytes

        if self._on_host[touched].all():
            sum(steps())
        else:
            finish(self._start_on_devices(steps()), _SNAPSHOT if gather else _RESTORE, self._timeout)

    def _slabs(self, indices: list[int], memory: Tensor, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of these tensors, each with its place in `memory`, which is the file from `offset` on."""
        for index in indices:
            _, start, size, _ = self._rows[index].tolist()
            first, end = max(start, offset), min(start + size, offset + len(memory))
            for left, right in pairwise([first, *range(first - first % SLAB + SLAB, end, SLAB), end]):
                slab = memory[left - offset : right - offset]
                yield from views_with_places(self.tensors[index], left - start, slab)


def _within(contexts: list[AbstractContextManager[None]], steps: Steps) -> Steps:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield from steps


@contextmanager
def _gpu_failure_as(kind: type[Error]) -> Iterator[None]:
    try:
        yield
    except CudaError as error:
        raise kind(f"a copy between GPU and host failed: {error}") from None


def _as_tensor(window: memoryview) -> Tensor:
    """torch has no read-only tensors, so a read-only window is copied."""
    buffer: Any = bytearray(window) if window.readonly else window
    return torch.frombuffer(buffer, dtype=torch.uint8)
