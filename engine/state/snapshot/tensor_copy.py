"""Copies between tensors and a window of their file: a buffer for some range of the file's bytes."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import compress, count, pairwise
from operator import ne

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierctl._native import Arena, CudaError, Device, Job, Segments
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.devices.device_task import (
    DeviceTask,
    Steps,
    cancelled_on_failure,
    finish,
    one_step,
    wait_for,
)
from tierctl.engine.state.snapshot.copy_plan import NOT_COPIED, UNSTAGED, CopyPlan, Mask, Numbers
from tierctl.engine.state.snapshot.digests import digest_on_device, digest_on_host
from tierctl.engine.state.snapshot.strided_copy import SLICE_BYTES, pair_views
from tierctl.errors import Error, SaveFailed
from tierctl.tiers.blocks import BLOCK, Buffers

_SNAPSHOT, _RESTORE = "the snapshot", "the restore"


def copy_threads() -> int:
    """Returns how many threads should copy. More than 16 add no memory bandwidth."""
    return min(len(os.sched_getaffinity(0)), 16)


def digests_of(tensors: Sequence[Tensor], timeout: float | None = None) -> NDArray[np.uint64]:
    """Returns the digests that a `TensorCopier` would take while staging these tensors."""
    devices, offsets = gpu.accelerators.devices_of(tensors), np.full(len(tensors), UNSTAGED)
    plan = CopyPlan(tensors, devices, offsets, digested=np.ones(len(tensors), bool), timeout=timeout)
    copier = TensorCopier(tensors, plan)
    copier.gather(memoryview(bytearray()), 0)
    return copier.digests


class TensorCopier:
    """Executes a `CopyPlan`: gathers tensors into a file, or scatters a file into tensors."""

    def __init__(self, tensors: Sequence[Tensor], plan: CopyPlan, known: Numbers | None = None) -> None:
        """`known` has the addresses of the tensors, if the caller has them already."""
        self.tensors, self.plan = tensors, plan
        self.addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64) if known is None else known
        self.engine: Device | None = next(iter(plan.engines.values()), None)
        """The copy engine of any one GPU in use. Memory that it pins is pinned for all GPUs."""
        self.nonfinite: Numbers = np.zeros(len(tensors), np.int64)
        """After a gather: the number of NaNs and infinities in each counted tensor."""
        self.digests: NDArray[np.uint64] = np.zeros(len(tensors), np.uint64)
        """After a gather: the digest of each digested tensor.

        Equal values have equal digests on devices of one type, whatever their strides, staged or not.
        """
        self.on_ready: Callable[[int], None] | None = None
        """During a gather, it is told from time to time how many bytes at the window's start are final."""
        self._lock = threading.Lock()
        self._deferred: Mask | None = None
        """The tensors of the lazy job, until its results are collected."""
        self._lazy_digests: DeviceTask | None = None

    def pin(self, arena: Arena) -> None:
        if self.engine:
            gpu.accelerators.pin(arena, self.engine)

    def new_buffers(self, block: int = BLOCK) -> Buffers:
        """Returns buffers that are pinned if there is an `engine`. They may outlive the tensors."""
        return Buffers(partial(gpu.accelerators.pin, engine=self.engine) if self.engine else None, block)

    def follow_producers(self) -> None:
        """Makes the engine's copies wait for the work that this thread has queued on each device."""
        with _gpu_failure_as(SaveFailed):
            for device, engine in self.plan.engines.items():
                engine.follow(gpu.accelerators.current_stream(device))

    def synchronize(self) -> None:
        """Waits until the devices are idle.

        Call it before copying on other threads, which cannot order their work after this thread's streams.
        """
        gpu.accelerators.wait_until_idle(self.plan.accelerators, self.plan.timeout)

    def call_on_devices(self, call: Callable[[], object]) -> None:
        """Runs torch's calls with a timeout, after the work that this thread has queued.

        Unlike `synchronize`, this is allowed while training captures a CUDA graph.
        """
        finish(self._start_on_devices(one_step(call)), _SNAPSHOT, self.plan.timeout)

    def gather(self, window: memoryview, offset: int) -> list[int]:
        """Copies the tensors into the window, and returns the checksums of its chunks.

        Any other bytes that belong in the window must be there already. Gather the window at offset 0 first:
        that resets the counts and digests, and computes the digests that do not come from the file's bytes.
        """
        if offset == 0:
            self.nonfinite[:] = self.digests[:] = 0
        digested = self.plan.digested & (offset == 0)
        return self._gather_now(self._all, window, offset, digested, checksum=True).checksums

    def gather_lazily(self, window: memoryview, deferred: Mask, owner: object) -> Job:
        """Like `gather` for the whole file, but leaves the `deferred` tensors and the checksums to the job.

        Only tensors in the plan's `by_engine` can be deferred. `owner` keeps their memory alive. Pass the
        job to `wait`.
        """
        self.nonfinite[:] = self.digests[:] = 0
        at_once = ~deferred
        segments = self._segments(self.plan.by_engine & at_once, self.tensors)
        self._gather_now(segments, window, 0, at_once, checksum=False)
        self._deferred = deferred
        unstaged, self._lazy_digests = self._start_digests(deferred, owner)
        threads = max(1, copy_threads() - 1)  # Leave a core free for training.
        with cancelled_on_failure(self._lazy_digests):
            segments = self._segments(deferred, owner)
            return segments.gather(window, 0, checksum=True, threads=threads, unstaged=unstaged)

    def wait(self, job: Job) -> list[int]:
        """Waits for the work that `gather_lazily` started, and returns the checksums.

        Any thread may call it, any number of times. An interruption leaves the work running.
        """
        try:
            with _gpu_failure_as(SaveFailed):
                wait_for(job, _SNAPSHOT, self.plan.timeout, self._reporter(job))
                if self._lazy_digests:
                    wait_for(self._lazy_digests, _SNAPSHOT, self.plan.timeout)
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
        """Copies the window into the tensors that it overlaps."""
        threads = 1 if self.engine else 0  # A wait for a GPU can time out only on another thread.
        with _gpu_failure_as(Error):
            finish(self._all.scatter(window, offset, threads=threads), _RESTORE, self.plan.timeout)
        self._copy_by_torch(window, offset, gather=False)

    def scatter_intact(
        self, window: memoryview, offset: int, expected: Sequence[int], on_copy: Callable[[], None]
    ) -> list[int]:
        """Like `scatter`, for unchecked bytes and tensors that the engine copies on the host.

        Each chunk is checked, and then copied while it is still in the processor's cache. Returns the indices
        of the chunks that lack the `expected` checksums, which are not copied. Calls `on_copy` unless it is
        certain that nothing was copied.
        """
        bad = None
        try:
            job = self._all.scatter(window, offset, threads=copy_threads(), expected=expected)
            finish(job, _RESTORE, self.plan.timeout)
            bad = list(compress(count(), map(ne, job.checksums, expected)))
        finally:
            if bad is None or len(bad) < len(expected):
                on_copy()
        return bad

    def _gather_now(
        self, segments: Segments, window: memoryview, offset: int, digested: Mask, *, checksum: bool
    ) -> Job:
        unstaged, on_devices = self._start_digests(digested, self.tensors)
        with cancelled_on_failure(on_devices), _gpu_failure_as(SaveFailed):
            self._copy_by_torch(window, offset, gather=True)
            threads = copy_threads()
            job = segments.gather(window, offset, checksum=checksum, threads=threads, unstaged=unstaged)
            finish(job, _SNAPSHOT, self.plan.timeout, self._reporter(job) if checksum else None)
            if on_devices:
                wait_for(on_devices, _SNAPSHOT, self.plan.timeout)
        self._collect(job, digested)
        return job

    def _reporter(self, job: Job) -> Callable[[], None] | None:
        on_ready = self.on_ready
        return (lambda: on_ready(job.bytes_ready)) if on_ready else None

    def _collect(self, job: Job, chosen: Mask) -> None:
        """Adds the results of a finished job, for which `_start_digests` was given `chosen`."""
        plan = self.plan
        if counts := job.nonfinite:
            self.nonfinite[plan.staged] += np.frombuffer(counts, np.int64)
            self.digests[plan.staged] ^= np.frombuffer(job.digests, np.uint64)
        if digests := job.unstaged_digests:
            self.digests[chosen & plan.unstaged_on_host & plan.by_engine] = np.frombuffer(digests, np.uint64)

    @cached_property
    def _all(self) -> Segments:
        return self._segments(self.plan.by_engine, self.tensors)

    def _segments(self, copied: Mask, owner: object) -> Segments:
        """Describes all tensors of the file to the engine, which is to copy those in `copied`."""
        plan = self.plan
        columns = self.addresses, plan.offsets, plan.sizes, np.where(copied, plan.device_numbers, NOT_COPIED)
        rows = np.array(columns).T[plan.staged].copy()
        return Segments(rows, list(plan.engines.values()), owner, plan.checks)

    def _start_digests(self, chosen: Mask, owner: object) -> tuple[Segments | None, DeviceTask | None]:
        """Starts digesting the `chosen` tensors that the engine does not digest from the file's bytes.

        Strided host tensors are digested before this returns. The result has the segments of the contiguous
        host tensors, for the engine's next job, and the task that digests the tensors on accelerators.
        """
        plan, tensors, digests = self.plan, self.tensors, self.digests
        if not plan.has_digests:
            return None, None
        for index in np.flatnonzero(chosen & plan.unstaged_on_host & ~plan.by_engine).tolist():
            digests[index] = digest_on_host(tensors[index])
        flat = chosen & plan.unstaged_on_host & plan.by_engine
        sizes = plan.sizes[flat]
        rows = np.stack([self.addresses[flat], np.cumsum(sizes) - sizes, sizes, np.zeros_like(sizes)], axis=1)
        unstaged = Segments(rows, [], owner) if len(rows) else None
        by_device: dict[torch.device | None, list[int]] = {}
        for index in np.flatnonzero(chosen & plan.digested & ~plan.on_host).tolist():
            by_device.setdefault(plan.devices[index], []).append(index)

        def steps() -> Steps:
            for indices in by_device.values():
                digests[indices] = yield from digest_on_device([tensors[index] for index in indices])

        return unstaged, self._start_on_devices(steps()) if by_device else None

    def _start_on_devices(self, steps: Steps) -> DeviceTask:
        """Starts torch's work, ordered after the work that this thread has queued on each device."""
        streams = [gpu.accelerators.stream_after_caller(device) for device in self.plan.accelerators]

        def on_streams() -> Steps:
            with ExitStack() as stack:
                for stream in streams:
                    stack.enter_context(stream)
                yield from steps

        return DeviceTask(on_streams())

    def _copy_by_torch(self, window: memoryview, offset: int, *, gather: bool) -> None:
        """Copies those tensors in the window that the engine cannot copy."""
        plan = self.plan
        if not len(plan.by_torch):
            return
        starts, sizes = plan.offsets[plan.by_torch], plan.sizes[plan.by_torch]
        touched = plan.by_torch[(starts < offset + len(window)) & (starts + sizes > offset)]

        def steps() -> Steps:
            for index in touched.tolist():
                for in_tensor, in_window in self._views(index, window, offset):
                    target, source = (in_window, in_tensor) if gather else (in_tensor, in_window)
                    yield target.copy_(source).nbytes

        if plan.on_host[touched].all():
            sum(steps())
        else:
            finish(self._start_on_devices(steps()), _SNAPSHOT if gather else _RESTORE, plan.timeout)

    def _views(self, index: int, window: memoryview, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields views of one tensor, each with the view of the window that corresponds to it."""
        start, size = int(self.plan.offsets[index]), int(self.plan.sizes[index])
        first, end = max(start, offset), min(start + size, offset + len(window))
        boundaries = range(first - first % SLICE_BYTES + SLICE_BYTES, end, SLICE_BYTES)
        for left, right in pairwise([first, *boundaries, end]):
            piece = window[left - offset : right - offset]
            # torch has no read-only tensors, so a read-only piece is copied.
            memory = torch.frombuffer(bytearray(piece) if piece.readonly else piece, dtype=torch.uint8)
            yield from pair_views(self.tensors[index], left - start, memory)


@contextmanager
def _gpu_failure_as(kind: type[Error]) -> Iterator[None]:
    try:
        yield
    except CudaError as error:
        raise kind(f"a copy between GPU and host failed: {error}") from None
