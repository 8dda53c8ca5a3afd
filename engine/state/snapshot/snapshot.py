"""One save's view of the state: its tree, and the copying of its tensors into a file's bytes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tierctl._native import Arena, Device
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten.gc_pause import collector_paused
from tierctl.engine.state.flatten.parameters import Parameters, find_parameters
from tierctl.engine.state.flatten.tree import FlatState, has_memory
from tierctl.engine.state.snapshot.content import Content
from tierctl.engine.state.snapshot.fence import Fence, Watch, fenced, guard_storages, written_by_steps
from tierctl.engine.state.snapshot.file_layout import Layout, Outline
from tierctl.engine.state.snapshot.shard_owners import Replicas, ShardOwners, share
from tierctl.engine.state.snapshot.tensor_copy import UNSTAGED, Mask, Numbers, TensorCopier, digests_of
from tierctl.errors import SaveFailed, Unsupported
from tierctl.tiers.blocks import Block, Buffers, block_ranges

_WORTH_DEFERRING = 8 << 20
"""Fewer bytes on the host are copied at once, which takes no longer than putting up a fence."""
_WORTH_WATCHING = 4096
"""Likewise for one tensor, and watching it for writes."""
_FLAT = (), (1,)
"""The strides of a scalar and of a vector, as they are restored in any case."""


@dataclass
class _StepWrites:
    """The last answer of `written_by_steps`, which stands while its tensors stay where they are."""

    inputs: object = None
    mask: Mask = field(default_factory=lambda: np.zeros(0, bool))
    addresses: Numbers = field(default_factory=lambda: np.zeros(0, np.int64))


class SnapshotCache(NamedTuple):
    """What the next snapshot can reuse, since usually only values and addresses differ."""

    layout: Layout
    sharing: ShardOwners
    inputs: object
    """What the sharing was worked out from; None if that is too costly to compare."""
    parameters: Parameters | None
    step_writes: _StepWrites
    unequal: frozenset[int]
    """The tensors whose replicas differed, as they probably will again."""


class Snapshot:
    """One save's tensors. Plain data is captured on construction; tensors by `fill` or `blocks`."""

    @collector_paused()
    def __init__(
        self,
        state: Mapping[Any, Any],
        previous: SnapshotCache | None = None,
        rank: tuple[int, int] | None = None,
        *,
        check_finite: bool = False,
        timeout: float | None = None,
    ) -> None:
        """`rank` is this one's number and the count of all, where there are many."""
        flat = FlatState(state)
        self._tensors = tensors = flat.tensors
        addresses = list(map(Tensor.data_ptr, tensors))
        _require_memory(flat, addresses)
        self._addresses = np.array(addresses, np.int64)
        self._devices = gpu.accelerators.devices_of(tensors)
        dtypes, shapes = [t.dtype for t in tensors], [t.shape for t in tensors]
        ties = _ties(flat, self._addresses)
        strides = [t.stride() if n > 1 else _FLAT[n] for t, n in zip(tensors, map(len, shapes), strict=True)]
        self._outline = Outline(flat.paths, dtypes, shapes, self._devices, ties, frozenset(), strides)
        known = previous.parameters if previous else None
        self._parameters = find_parameters(state, flat, addresses, known) if check_finite else None
        # Replicas are compared in any case, so a sharing that is out of date would lose nothing.
        self._inputs = None if flat.dtensors or not rank else (flat.paths, dtypes, shapes, ties)
        is_same = previous and self._inputs and previous.inputs == self._inputs
        self._sharing = previous.sharing if previous and is_same else share(flat, ties, rank)
        self._replicated = [index for indices in self._sharing.groups.values() for index in indices]
        self._description = {"tree": flat.tree} | ({"wrapped": flat.wrapped} if flat.wrapped else {})
        self._optimizers = flat.optimizers
        self._step_writes = previous.step_writes if previous else _StepWrites()
        self._timeout = timeout
        self._deferred: list[int] = []
        self._expected: dict[int, int] = {}
        """The digests, as of the call, of the tensors that are first copied after `save` has returned."""
        unequal = previous.unequal.intersection(self._replicated) if previous and previous.unequal else ()
        self._arrange(previous and previous.layout, unequal, digested=self._replicated)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def engine(self) -> Device | None:
        return self._placement.engine

    @property
    def has_replicas(self) -> bool:
        return bool(self._replicated)

    @property
    def precedent(self) -> SnapshotCache:
        return SnapshotCache(
            self.layout, self._sharing, self._inputs, self._parameters, self._step_writes, self.unequal
        )

    def fill(self, arena: Arena, *, lazy: bool) -> Fence | None:
        """Copy into memory of the file's size. Returns a fence if some of the copy is still going on."""
        placement, window = self._placement, memoryview(arena)
        placement.pin(arena)
        gpu.accelerators.await_offloads(placement.tensors, self._timeout)
        self._write_header(window, 0)
        if lazy and self._optimizers and (fence := self._fill_lazily(window)):
            return fence
        placement.follow_producers()
        self.content.complete(placement.gather(window, 0), self._items, placement.nonfinite)
        digests = self._digests() if self._expected else {}
        for index in (index for index, digest in self._expected.items() if digests[index] != digest):
            raise self._changed_too_soon(index)
        return None

    def new_ring(self) -> Buffers:
        """For `blocks`, also those of later snapshots with the same `engine`."""
        return self._placement.new_buffers()

    def blocks(self, ring: Buffers) -> Iterator[Block]:
        """The file, through a few buffers. Any thread may iterate, but the state must hold still."""
        gpu.accelerators.await_offloads(self._placement.tensors, self._timeout)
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
            self.content.complete(checksums, self._items, placement.nonfinite)

        return capture()

    def replicas(self) -> dict[str, Replicas]:
        """This rank's copies, for the comparison, once `fill` and its fence have read them."""
        return self._as_replicas(self._digests())

    def read_replicas(self) -> dict[str, Replicas]:
        """The same without `fill`, by a read of their own."""
        tensors = [self._tensors[index] for index in self._replicated]
        gpu.accelerators.await_offloads(tensors, self._timeout)
        digests = digests_of(tensors, self._timeout).tolist()
        return self._as_replicas(dict(zip(self._replicated, digests, strict=True)))

    def rearrange(self, unequal: Collection[int]) -> None:
        """Lay the file out anew, with this rank's own copies of just these replicated tensors."""
        self._arrange(self.layout, unequal, digested=[])

    def rearrange_late(self, unequal: Collection[int], arena: Arena) -> None:
        """`rearrange` while the fence of a lazy `fill` stands. What the fence does not cover may have
        changed since, so it is taken from the arena, or else must still have the digest that it had."""
        digests, deferred, window = self._digests(), set(self._deferred), memoryview(arena)
        self._tensors, self._devices = list(self._tensors), list(self._devices)
        self._expected = {index: digests[index] for index in unequal if self.layout.table[index][3] is None}
        late = [index for index in self._expected if index not in deferred]
        guard_storages([self._tensors[index].untyped_storage() for index in late])
        for index in late:
            if self._tensors[index].data_ptr() != self._addresses[index]:
                raise self._changed_too_soon(index)
        layout = self.layout
        for index, offset, size in np.stack([layout.order, layout.offsets, layout.sizes], axis=1).tolist():
            if size and index not in deferred:
                copy = torch.frombuffer(window[offset : offset + size], dtype=torch.uint8).clone()
                self._tensors[index] = copy.view(self._outline.dtypes[index])
                self._addresses[index], self._devices[index] = copy.data_ptr(), None
        self._arrange(layout, unequal, digested=list(self._expected))

    def _arrange(self, previous: Layout | None, unequal: Collection[int], digested: list[int]) -> None:
        """The placement has the tensors of the file, and then those that are only read for their digests."""
        self.unequal = frozenset(unequal)
        sharing, tensors = self._sharing.with_unequal(unequal), self._tensors
        outline = self._outline._replace(absent=sharing.absent)
        self.layout = layout = previous if previous and previous.outline == outline else Layout(outline)
        self._outline = layout.outline  # Frees an equal one, which the garbage collector would have to walk.
        description = self._description | {"tensors": layout.table, "strides": layout.strides}
        extents = ((index, layout.table[index][3], tensors[index].nbytes) for index in sharing.compared)
        in_record = sorted((extent for extent in extents if extent[2]), key=lambda extent: extent[1])
        parameters = self._parameters.is_trainable if self._parameters else None
        self.content = Content(
            layout, description | sharing.description, parameters, in_record, sharing.scopes
        )
        unstaged = [index for index in digested if index in sharing.absent]
        items = [*layout.order.tolist(), *unstaged]
        self._items = np.array(items, np.int64)
        self._sizes = np.append(layout.sizes, np.array([tensors[i].nbytes for i in unstaged], np.int64))
        self._placement = TensorCopier(
            [tensors[index] for index in items],
            self._addresses[self._items],
            [self._devices[index] for index in items] if any(self._devices) else [],
            np.append(layout.offsets, np.full(len(unstaged), UNSTAGED)),
            self._sizes,
            counted=self._mask_of(list(parameters or ())),
            digested=self._mask_of(digested),
            timeout=self._timeout,
        )

    def _mask_of(self, indices: list[int]) -> Mask:
        """Over the placement's tensors."""
        mask = np.zeros(len(self._tensors), bool)
        mask[indices] = True
        return mask[self._items]

    def _digests(self) -> dict[int, int]:
        return dict(zip(self._items.tolist(), self._placement.digests.tolist(), strict=True))

    def _as_replicas(self, digests: Mapping[int, int]) -> dict[str, Replicas]:
        paths, buffers = self._outline.paths, self._sharing.buffers
        return {
            group: Replicas(
                each, [digests[i] for i in each], [None if i in buffers else paths[i] for i in each]
            )
            for group, each in self._sharing.groups.items()
        }

    def _changed_too_soon(self, index: int) -> SaveFailed:
        return SaveFailed(
            f"{self._outline.paths[index]} differs between the ranks, and was changed before this rank's own "
            "copy was taken; call ckpt.fence() before changing it, or save eagerly"
        )

    def _fill_lazily(self, window: memoryview) -> Fence | None:
        """None if too little could be deferred."""
        placement, content, items = self._placement, self.content, self._items
        addresses = self._addresses[items]
        deferred, dtensors = self._written_by_steps(addresses)
        deferred = deferred & placement.by_engine
        on_host = np.ones(len(items), bool)
        if any(self._devices):
            on_host = np.array([device is None for device in self._devices])[items]
        if on_host[deferred].all():
            deferred &= self._sizes > _WORTH_WATCHING
            if self._sizes[deferred].sum() < _WORTH_DEFERRING:
                return None
        chosen, sizes, on_host = items[deferred].tolist(), self._sizes[deferred], on_host[deferred]
        self._deferred, paths = chosen, self._outline.paths
        watch = Watch(
            [self._tensors[index] for index in chosen], addresses[deferred], sizes, on_host, dtensors
        )
        fence = Fence(watch, lambda number: paths[chosen[number]], placement.synchronize)
        placement.follow_producers()  # Also the kernels that take the watch's samples.
        job = placement.gather_lazily(window, deferred, owner=watch.storages)
        fence.arm(lambda: content.complete(placement.wait(job), items, placement.nonfinite))
        return fence

    def _written_by_steps(self, addresses: Numbers) -> tuple[Mask, dict[int, Any]]:
        optimizers, last = fenced(self._optimizers), self._step_writes
        inputs = self.layout, self._parameters, list(map(id, optimizers)), len(addresses)
        if inputs == last.inputs and np.array_equal(addresses[last.mask], last.addresses):
            return last.mask, {}
        mask, dtensors = written_by_steps(optimizers, addresses, self._sizes)
        # Only `_parameters` would show that one has been frozen since.
        last.inputs = inputs if self._parameters and not dtensors else None
        last.mask, last.addresses = mask, addresses[mask]
        return mask, dtensors

    def _write_header(self, window: memoryview, offset: int) -> None:
        piece = memoryview(self.layout.header)[offset : offset + len(window)]
        window[: len(piece)] = piece


def _require_memory(flat: FlatState, addresses: list[int]) -> None:
    """The engine would read at the address, whatever that is."""
    offsets = list(map(Tensor.storage_offset, flat.tensors))
    if all(addresses) and not any(offsets):
        return
    for tensor, address, offset, path in zip(flat.tensors, addresses, offsets, flat.paths, strict=True):
        if (offset or not address) and not has_memory(tensor):
            why = "it is on the meta device" if tensor.is_meta else "its storage has been freed"
            raise Unsupported(f"{path} has no values to save: {why}")


def _ties(flat: FlatState, addresses: Numbers) -> dict[int, int]:
    """Views of the same memory in the same way. Other views are stored as values of their own."""

    def key(index: int) -> object:
        """A shard and a plain tensor are not the same, even where they are the same memory."""
        dtensor = flat.dtensors.get(index)
        spec = None if dtensor is None else (dtensor.shape, dtensor.placements, dtensor.device_mesh)
        return view_key(flat.tensors[index]), spec

    first_view: dict[object, int] = {}
    candidates = _repeated(addresses.tobytes())
    firsts = ((index, first_view.setdefault(key(index), index)) for index in candidates)
    return {index: first for index, first in firsts if first != index}


@lru_cache(maxsize=1)
def _repeated(addresses: bytes) -> list[int]:
    """The indices of the addresses that occur more than once. They rarely change between saves."""
    numbers = np.frombuffer(addresses, np.int64)
    _, inverse, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return np.flatnonzero((counts[inverse] > 1) & (numbers != 0)).tolist()


def view_key(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are tied."""
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), flags
