"""One save's view of the state: its tree, and the copying of its tensors into a file's bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from tierctl._native import Arena, Device
from tierctl.engine.state import gpu
from tierctl.engine.state.collector import collector_paused
from tierctl.engine.state.fence import Fence, changes_only_in_step
from tierctl.engine.state.part import Layout, Outline
from tierctl.engine.state.placement import Placement, wait_for
from tierctl.engine.state.tree import Flattened, has_memory
from tierctl.errors import Unsupported
from tierctl.tiers.blocks import Block, Buffers, block_ranges


@dataclass
class Content:
    """What a part's record says. It holds none of the state's memory."""

    size: int
    description: dict[str, Any]
    checksums: list[int] = field(default_factory=list)
    """Of each chunk, once all are captured."""


class Snapshot:
    """Plain data is captured on construction; tensors by `fill` or `blocks`."""

    @collector_paused()
    def __init__(self, state: Mapping[Any, Any], previous: Layout | None = None) -> None:
        flat = Flattened(state)
        tensors = flat.tensors
        addresses = list(map(Tensor.data_ptr, tensors))
        _require_memory(flat, addresses)
        devices = gpu.accelerators.devices_of(tensors)
        dtypes, shapes = [t.dtype for t in tensors], [t.shape for t in tensors]
        outline = Outline(flat.paths, dtypes, shapes, devices, _ties(tensors, addresses))
        # From one save to the next, usually only values and addresses differ.
        self.layout = previous if previous and previous.outline == outline else Layout(outline)
        self.content = Content(self.layout.size, {"tree": flat.tree, "tensors": self.layout.table})
        self._optimizers = flat.optimizers
        order = self.layout.order.tolist()
        self._addresses = np.array(addresses, np.int64)[self.layout.order]
        self._placement = Placement(
            [tensors[index] for index in order],
            self._addresses,
            [devices[index] for index in order] if any(devices) else [],
            self.layout.offsets,
            self.layout.sizes,
        )

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def engine(self) -> Device | None:
        return self._placement.engine

    def fill(self, arena: Arena, *, lazy: bool) -> Fence | None:
        """Copy into memory of the file's size. Returns a fence if some of the copy is still going on."""
        placement, window = self._placement, memoryview(arena)
        placement.pin(arena)
        gpu.accelerators.await_offloads(placement.tensors)
        placement.follow_producers()
        self._write_header(window, 0)
        if lazy and self._optimizers:
            return self._fill_lazily(window)
        self.content.checksums = placement.gather(window, 0)
        return None

    def new_ring(self) -> Buffers:
        """For `blocks`, also those of later snapshots with the same `engine`."""
        return self._placement.new_buffers()

    def blocks(self, ring: Buffers) -> Iterator[Block]:
        """The file, through a few buffers. Any thread may iterate, but the state must hold still."""
        gpu.accelerators.await_offloads(self._placement.tensors)
        self._placement.synchronize()
        placement = self._placement

        def capture() -> Iterator[Block]:
            checksums = []
            for offset, size in block_ranges(0, self.size):
                window = ring.take(size)
                self._write_header(window, offset)
                of_window = placement.gather(window, offset)
                checksums += of_window
                yield Block.from_chunks(window, of_window)
            self.content.checksums = checksums

        return capture()

    def _fill_lazily(self, window: memoryview) -> Fence:
        placement, layout, content = self._placement, self.layout, self.content
        deferred = placement.by_engine & changes_only_in_step(self._optimizers, self._addresses, layout.sizes)
        chosen = np.flatnonzero(deferred).tolist()
        watched = [placement.tensors[index] for index in chosen]
        fence = Fence(watched, lambda index: layout.outline.paths[layout.order[chosen[index]]])
        job = placement.gather_lazily(window, deferred, owner=fence.storages)

        def finish() -> None:
            wait_for(job)
            content.checksums = job.checksums

        fence.arm(finish)
        return fence

    def _write_header(self, window: memoryview, offset: int) -> None:
        piece = memoryview(self.layout.header)[offset : offset + len(window)]
        window[: len(piece)] = piece


def _require_memory(flat: Flattened, addresses: list[int]) -> None:
    """The engine would read at the address, whatever that is."""
    offsets = map(Tensor.storage_offset, flat.tensors)
    for tensor, address, offset, path in zip(flat.tensors, addresses, offsets, flat.paths, strict=True):
        if (offset or not address) and not has_memory(tensor):
            why = "it is on the meta device" if tensor.is_meta else "its storage has been freed"
            raise Unsupported(f"{path} has no values to save: {why}")


def _ties(tensors: list[Tensor], addresses: list[int]) -> dict[int, int]:
    """Views of the same memory in the same way. Other views are stored as values of their own."""
    if len(set(addresses)) == len(addresses):
        return {}
    first_at: dict[int, int] = {}
    first_view: dict[object, int] = {}
    ties = {}
    for index, address in enumerate(addresses):
        if address and (first := first_at.setdefault(address, index)) != index:
            first_view.setdefault(view_key(tensors[first]), first)
            if (same := first_view.setdefault(view_key(tensors[index]), index)) != index:
                ties[index] = same
    return ties


def view_key(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are tied."""
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), flags
