"""One save's view of the state: its tree, and the copying of its tensors into a file's bytes."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from tierctl._native import Arena, Device, crc32c
from tierctl.engine.state import gpu
from tierctl.engine.state.collector import collector_paused
from tierctl.engine.state.fence import Fence, changes_only_in_step
from tierctl.engine.state.part import Layout, Outline
from tierctl.engine.state.placement import Placement, wait_for
from tierctl.engine.state.sharing import share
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
    digested: list[tuple[int, int, int]] = field(default_factory=list)
    """The index, offset and size of each tensor that the record has a checksum of, in the file's order."""
    scopes: dict[str, list[int]] = field(default_factory=dict)

    def digesting(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Takes those checksums as the file's blocks go by."""
        digests, waiting, start = {str(index): 0 for index, _, _ in self.digested}, deque(self.digested), 0
        for block in blocks:
            end = start + len(block.data)
            while waiting and waiting[0][1] < end:
                index, offset, size = waiting[0]
                piece = block.data[max(0, offset - start) : offset + size - start]
                digests[str(index)] = crc32c(piece, digests[str(index)])
                if offset + size > end:
                    break
                waiting.popleft()
            start = end
            yield block
        if digests:
            self.description["digests"] = digests


class Snapshot:
    """Plain data is captured on construction; tensors by `fill` or `blocks`."""

    @collector_paused()
    def __init__(
        self, state: Mapping[Any, Any], previous: Layout | None = None, rank: tuple[int, int] | None = None
    ) -> None:
        """`rank` is this one's number and the count of all, where there are many."""
        flat = Flattened(state)
        tensors = flat.tensors
        addresses = list(map(Tensor.data_ptr, tensors))
        _require_memory(flat, addresses)
        devices = gpu.accelerators.devices_of(tensors)
        dtypes, shapes = [t.dtype for t in tensors], [t.shape for t in tensors]
        ties = _ties(flat, addresses)
        sharing = share(flat, ties, rank)
        outline = Outline(flat.paths, dtypes, shapes, devices, ties, sharing.absent)
        # From one save to the next, usually only values and addresses differ.
        self.layout = previous if previous and previous.outline == outline else Layout(outline)
        description = {"tree": flat.tree, "tensors": self.layout.table, **sharing.description}
        description |= {"wrapped": flat.wrapped} if flat.wrapped else {}
        extents = ((index, self.layout.table[index][3], tensors[index].nbytes) for index in sharing.compared)
        digested = sorted((extent for extent in extents if extent[2]), key=lambda extent: extent[1])
        self.content = Content(self.layout.size, description, digested=digested, scopes=sharing.scopes)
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


def _ties(flat: Flattened, addresses: list[int]) -> dict[int, int]:
    """Views of the same memory in the same way. Other views are stored as values of their own."""
    if len(set(addresses)) == len(addresses):
        return {}

    def key(index: int) -> object:
        """A shard and a plain tensor are not the same, even where they are the same memory."""
        dtensor = flat.dtensors.get(index)
        spec = None if dtensor is None else (dtensor.shape, dtensor.placements, dtensor.device_mesh)
        return view_key(flat.tensors[index]), spec

    first_at: dict[int, int] = {}
    first_view: dict[object, int] = {}
    ties = {}
    for index, address in enumerate(addresses):
        if address and (first := first_at.setdefault(address, index)) != index:
            first_view.setdefault(key(first), first)
            if (same := first_view.setdefault(key(index), index)) != index:
                ties[index] = same
    return ties


def view_key(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are tied."""
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), flags
