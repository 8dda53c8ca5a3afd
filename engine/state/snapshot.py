"""One save's view of the state: its tree, and the copying of its tensors into a file's bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tierctl._native import Arena, CudaError, Device, Job
from tierctl.engine.state import gpu
from tierctl.engine.state.fence import Fence, changes_only_in_step
from tierctl.engine.state.part import Layout, Outline
from tierctl.engine.state.placement import Placement, finish
from tierctl.engine.state.tree import Flattened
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

    def __init__(self, state: Mapping[Any, Any], previous: Layout | None = None) -> None:
        flat = Flattened(state)
        tensors = flat.tensors
        addresses = list(map(Tensor.data_ptr, tensors))
        devices = gpu.accelerators.devices_of(tensors)
        dtypes, shapes = [t.dtype for t in tensors], [t.shape for t in tensors]
        outline = Outline(flat.paths, dtypes, shapes, devices, _ties(flat, addresses))
        # From one save to the next, usually only values and addresses differ.
        self.layout = previous if previous and previous.outline == outline else Layout(outline)
        self.content = Content(self.layout.size, {"tree": flat.tree, "tensors": self.layout.table})
        self._optimizers = flat.optimizers
        self._order = self.layout.order.tolist()
        self._tensors = [tensors[index] for index in self._order]
        self._addresses = np.array(addresses, np.int64)[self.layout.order]
        self._placement = self._place()

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def engine(self) -> Device | None:
        return self._placement.engine

    def fill(self, arena: Arena, *, lazy: bool) -> Fence | None:
        """Copy into memory of the file's size. Returns a fence if some of the copy is still going on."""
        try:
            self._placement.pin(arena)
        except CudaError as error:
            for device in self._placement.engines:
                gpu.accelerators.give_up(device, error)
            self._placement = self._place()
        window = memoryview(arena)
        self._write_header(window, 0)
        self._placement.follow_producers()
        if not (lazy and self._optimizers):
            self._finish(self._placement.gather(window, 0))
            return None
        deferred = changes_only_in_step(self._optimizers, self._addresses, self.layout.sizes)
        watched = {self._order[i]: self._tensors[i].detach() for i in np.flatnonzero(deferred).tolist()}
        fence = Fence(self._optimizers, watched, self.layout.outline.paths)
        job = self._placement.gather(window, 0, deferred, watched)
        fence.arm(lambda: self._finish(job))
        return fence

    def blocks(self) -> Iterator[Block]:
        """The file, through a few buffers. Any thread may iterate, but the state must hold still."""
        self._placement.synchronize()
        placement = self._placement

        def capture() -> Iterator[Block]:
            buffers, checksums = Buffers(placement.pin if placement.engine else None), []
            for offset, size in block_ranges(0, self.size):
                window = buffers.take(size)
                self._write_header(window, offset)
                finish(job := placement.gather(window, offset))
                checksums += job.checksums
                yield Block.from_chunks(window, job.checksums)
            self.content.checksums = checksums

        return capture()

    def _place(self) -> Placement:
        devices = self.layout.outline.devices
        in_order = [devices[index] for index in self._order] if any(devices) else []
        return Placement(self._tensors, self._addresses, in_order, self.layout.offsets, self.layout.sizes)

    def _write_header(self, window: memoryview, offset: int) -> None:
        piece = memoryview(self.layout.header)[offset : offset + len(window)]
        window[: len(piece)] = piece

    def _finish(self, job: Job) -> None:
        finish(job)
        self.content.checksums = job.checksums


def _ties(flat: Flattened, addresses: list[int]) -> dict[int, int]:
    """Views of the same memory in the same way. Other views are stored as values of their own."""
    if len(distinct := set(addresses)) == len(addresses) and 0 not in distinct:
        return {}
    first_at: dict[int, int] = {}
    first_view: dict[object, int] = {}
    ties = {}
    for index, address in enumerate(addresses):
        if not address:
            _require_data(flat.tensors[index], flat.paths[index])
        elif (first := first_at.setdefault(address, index)) != index:
            first_view.setdefault(view_key(flat.tensors[first]), first)
            if (same := first_view.setdefault(view_key(flat.tensors[index]), index)) != index:
                ties[index] = same
    return ties


def view_key(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are tied."""
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), flags


def _require_data(tensor: torch.Tensor, path: str) -> None:
    if tensor.numel():
        why = "it is on the meta device" if tensor.is_meta else "its storage has been freed"
        raise Unsupported(f"{path} has no values to save: {why}")
