"""Queries torch about accelerators, and opens the copy engine on those that it supports."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tierctl._native import Arena, CudaError, Device, Segments
from tierctl.engine.state.devices.device_task import call_with_timeout
from tierctl.engine.state.devices.numa import advise_binding, numa_node_at
from tierctl.tiers.util.log import log


class Accelerators:
    """The process's accelerators: their streams, and the copy engine's handle on each."""

    library = "libcuda.so.1"
    pci_devices = Path("/sys/bus/pci/devices")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._engines: dict[torch.device, Device | None] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._numa_nodes: set[int | None] = set()
        self._warned_of_pinning = False

    @property
    def numa_node(self) -> int | None:
        """The NUMA node for host buffers: that of the GPUs whose `engine` is in use, if they share one."""
        nodes = list(self._numa_nodes)
        return nodes[0] if len(nodes) == 1 else None

    def devices_of(self, tensors: Sequence[torch.Tensor]) -> list[torch.device | None]:
        """Returns each tensor's device, or None for a tensor on the host."""
        return [None if tensor.is_cpu else tensor.device for tensor in tensors]

    def current_stream(self, device: torch.device) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def stream_after_caller(self, device: torch.device) -> AbstractContextManager[None]:
        """Returns a context in which another thread's work runs after all that this thread has queued.

        On CUDA the work runs on a separate stream, concurrently with what training queues later.
        """
        if device.type != "cuda":
            return self._synchronized(device)
        if device not in self._streams:  # Reuse one stream, since torch caches memory for each.
            self._streams[device] = torch.cuda.Stream(device)
        if not torch.cuda.is_current_stream_capturing():  # A wait would add our stream to the graph.
            self._streams[device].wait_stream(torch.cuda.current_stream(device))
        return self._on_stream(device)

    def synchronize(self, device: torch.device) -> None:
        """Waits for the device without a timeout. `wait_until_idle` has one."""
        if device.type == "mps":
            torch.mps.synchronize()
        elif synchronize := getattr(getattr(torch, device.type, None), "synchronize", None):
            synchronize(device)

    def wait_until_idle(self, devices: Iterable[torch.device | None], timeout: float | None = None) -> None:
        for device in filter(None, dict.fromkeys(devices)):
            call_with_timeout(partial(self.synchronize, device), f"the work queued on {device}", timeout)

    def wait_for_offloads(self, tensors: Sequence[torch.Tensor], timeout: float | None = None) -> None:
        """Waits for copies from a GPU into these tensors. A copy into pinned memory may still be queued."""
        self.wait_until_idle(self.offloading_devices(tensors), timeout)

    def offloading_devices(self, tensors: Sequence[torch.Tensor]) -> list[torch.device]:
        """Returns the GPUs that may be copying into some of these tensors."""
        if not (torch.cuda.is_initialized() and any(t.is_cpu and t.is_pinned() for t in tensors)):
            return []
        reserved = _memory_by_index(torch.cuda, "reserved_bytes")
        indices = [index for index, size in enumerate(reserved) if size] or [torch.cuda.current_device()]
        return [torch.device("cuda", index) for index in indices]

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor.to(device)

    def default_device(self) -> torch.device:
        """Returns the device for a tensor that was saved from an accelerator and has no live counterpart."""
        if torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def engine(self, device: torch.device, timeout: float | None = None) -> Device | None:
        """Returns the copy engine's handle on `device`, or None if torch must copy its tensors."""
        with self._lock:
            if device not in self._engines:
                self._engines[device] = self._start(device, timeout)
            return self._engines[device]

    @property
    def any_engine(self) -> Device | None:
        """The copy engine's handle on any GPU that it has opened."""
        return next(filter(None, list(self._engines.values())), None)

    def pin(self, arena: Arena, engine: Device) -> None:
        """Page-locks the arena, or warns once. Copies from unpinned memory work too, but are slower."""
        if (node := self.numa_node) is not None:
            arena.place(node)
        try:
            arena.pin(engine)
        except CudaError as error:
            if not self._warned_of_pinning:
                self._warned_of_pinning = True
                log.warning("host memory cannot be pinned, so copies to and from the GPU are slow: %s", error)

    @contextmanager
    def _on_stream(self, device: torch.device) -> Iterator[None]:
        # A new thread starts on device 0. Without `torch.cuda.device`, leaving the stream's context would
        # initialise CUDA on that device.
        with torch.cuda.device(device), torch.cuda.stream(self._streams[device]):
            if engine := self._engines.get(device):
                engine.relax_capture_mode()
            yield

    @contextmanager
    def _synchronized(self, device: torch.device) -> Iterator[None]:
        self.synchronize(device)
        yield

    def _start(self, device: torch.device, timeout: float | None) -> Device | None:
        if device.type != "cuda":
            return None
        if torch.version.hip:  # ROCm's devices call themselves "cuda" too.
            if not any(known.type == "cuda" for known in self._engines):
                log.warning(
                    "the copy engine does not support ROCm, so torch's slower copies are used: host memory "
                    "is not pinned, and a lazy snapshot copies GPU tensors before save returns"
                )
            return None
        try:
            engine = Device(self.library, device.index or 0)
            call_with_timeout(partial(self._self_test, engine, device), f"a test copy on {device}", timeout)
        except (RuntimeError, OSError) as error:
            log.warning("the copy engine cannot use %s, so torch's slower copies are used: %s", device, error)
            return None
        node = numa_node_at(self.pci_devices / engine.pci_address.lower())
        self._numa_nodes.add(node.number if node else None)
        if node:
            engine.local_cpus = sorted(node.cpus)
            advise_binding(str(device), node)
        return engine

    def _self_test(self, engine: Device, device: torch.device) -> None:
        """Copies a pattern in both directions, and checks it through torch.

        The pattern has one large piece, and small ones that the engine joins into one copy.
        """
        sizes = [200_000, 1000, 24, 1000]
        pattern = (torch.arange(sum(sizes), device="cpu") * 7919 % 251).to(torch.uint8)
        on_device = self.upload(pattern, device)
        starts = np.cumsum([0, *sizes[:-1]])
        rows = [[on_device.data_ptr() + at, at, size, 1] for at, size in zip(starts, sizes, strict=True)]
        segments = Segments(np.array(rows, np.int64), [engine], on_device)
        arena = Arena(len(pattern))
        arena.pin(engine)
        engine.follow(self.current_stream(device))
        segments.gather(arena, 0, checksum=False, threads=0).wait(0)
        on_host = torch.frombuffer(arena, dtype=torch.uint8)
        if not torch.equal(on_host, pattern):
            raise RuntimeError("its test pattern was corrupted in a copy from the device")
        on_host.copy_(pattern.flip(0))
        segments.scatter(arena, 0).wait(0)
        if not torch.equal(on_device.cpu(), pattern.flip(0)):
            raise RuntimeError("its test pattern was corrupted in a copy to the device")


accelerators = Accelerators()


def indices_in_use(module: Any) -> list[int]:
    """Returns the devices of `torch.cuda`, or of a module like it, that hold this process's tensors.

    The current device is unreliable: it is 0 in a script that only calls `.to(device)`. A device with at most
    a sixteenth of the largest allocated size on any device has only stray tensors, and does not count.
    """
    sizes = _memory_by_index(module, "allocated_bytes")
    return [index for index, size in enumerate(sizes) if size * 16 > max(sizes)]


def _memory_by_index(module: Any, statistic: str) -> list[int]:
    """Returns a memory statistic of each device, without initialising any.

    The list is empty if the module or its allocator keeps no statistics.
    """
    try:
        stats = [module.memory_stats_as_nested_dict(index) for index in range(module.device_count())]
    except (AttributeError, RuntimeError):
        return []
    return [each[statistic]["all"]["current"] if each else 0 for each in stats]


def memory_in_use() -> int:
    """Returns the bytes that this process uses on the host and on its current GPU."""
    with open("/proc/self/statm") as pages:
        on_host = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return on_host + (torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0)
