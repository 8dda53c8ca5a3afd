"""Takes the snapshot of one save: flattens the state, and copies its tensors into the bytes of a file."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tierctl._native import Arena, Device
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.parameters import Parameters, find_parameters
from tierctl.engine.state.flatten.tree import has_memory
from tierctl.engine.state.shards.assignment import Assignment
from tierctl.engine.state.snapshot.copy_plan import UNSTAGED, CopyPlan, Mask, Numbers
from tierctl.engine.state.snapshot.fence import Fence, fenced, guard_storages, written_by_steps
from tierctl.engine.state.snapshot.file_layout import FileLayout, LayoutSpec
from tierctl.engine.state.snapshot.part_metadata import PartMetadata
from tierctl.engine.state.snapshot.shard_owners import ReplicaDigests, ShardOwners, assign_owners
from tierctl.engine.state.snapshot.splitter import Split, Splitter
from tierctl.engine.state.snapshot.tensor_copy import TensorCopier, digests_of
from tierctl.engine.state.snapshot.tensor_forms import TensorForms
from tierctl.engine.state.snapshot.ties import find_ties
from tierctl.engine.state.snapshot.write_detection import WriteDetector
from tierctl.errors import SaveFailed, Unsupported
from tierctl.tiers.blocks import Block, Buffers, block_ranges
from tierctl.tiers.util.gc_pause import collector_paused

_MIN_DEFERRED_BYTES = 8 << 20
"""If only host tensors could be deferred, and they total less than this, the whole copy is eager.

Copying them takes no longer than setting up a fence.
"""
_MAX_UNWATCHED_BYTES = 4096
"""A host tensor up to this size is copied eagerly, which takes no longer than watching it for writes."""


@dataclass
class SnapshotCache:
    """Results that the next snapshot can reuse, since usually only values and addresses change.

    The first item of each tuple is its cache key: the inputs of the result, or None if the result must not be
    reused. Nothing here references a tensor.
    """

    forms: TensorForms | None = None
    layout: FileLayout | None = None
    parameters: Parameters | None = None
    owners: tuple[object, ShardOwners] | None = None
    plan: tuple[object, Numbers, CopyPlan] | None = None
    """The cache key, the indices of the plan's tensors, and the plan."""
    step_writes: tuple[object, Mask, Numbers] | None = None
    """The cache key, the mask from `written_by_steps`, and the addresses that the mask selected."""
    unequal: frozenset[int] = frozenset()
    """The tensors whose replicas differed in the last save. They will probably differ again."""


class Snapshot:
    """The contents of one save.

    The constructor copies the plain data. The tensors are copied later, by `fill` or `blocks`.
    """

    @collector_paused()
    def __init__(
        self,
        flat: FlatState,
        previous: SnapshotCache | None = None,
        rank: tuple[int, int] | None = None,
        assignment: Assignment | None = None,
        *,
        check_finite: bool = False,
        timeout: float | None = None,
        splitter: Splitter | None = None,
    ) -> None:
        """`rank` is this rank and the number of ranks, or None for a process that saves alone.

        A state with Shards needs their `assignment`.
        """
        self.cache = reused = SnapshotCache(**vars(previous)) if previous else SnapshotCache()
        self._tensors = tensors = flat.tensors
        addresses = list(map(Tensor.data_ptr, tensors))
        _require_memory(flat, addresses)
        self._addresses = np.array(addresses, np.int64)
        if not (reused.forms and reused.forms.fit(flat)):
            reused.forms = TensorForms(flat)
        forms = reused.forms
        self._devices, dtypes, shapes, strides = forms.devices, forms.dtypes, forms.shapes, forms.strides
        ties = find_ties(flat, self._addresses.tobytes())
        self._may_reuse_plan = not forms.has_bits
        """Whether the layout fully determines the `CopyPlan`. A layout omits the conj and neg bits."""
        known = reused.parameters
        needs_parameters = check_finite or (splitter and splitter.is_incremental)
        reused.parameters = find_parameters(flat, addresses, known) if needs_parameters else None
        self._check_finite, self._splitter = check_finite, splitter
        self._split = split = splitter.split(flat, reused.parameters, ties) if splitter else Split()
        self._spec = LayoutSpec(
            flat.paths, dtypes, shapes, self._devices, ties, frozenset(), strides, split.sections
        )
        # Replicas are compared in any case, so an outdated assignment of owners would lose nothing.
        is_cached = (rank or assignment) and not flat.wrappers
        inputs = (flat.paths, dtypes, shapes, ties, flat.shards, assignment) if is_cached else None
        if not (inputs and reused.owners and reused.owners[0] == inputs):
            keeps_base = bool(splitter and splitter.is_incremental)
            reused.owners = inputs, assign_owners(flat, ties, rank, assignment, modules_apart=keeps_base)
        self._owners = reused.owners[1]
        self._replicated = [index for indices in self._owners.groups.values() for index in indices]
        if self._replicated:  # The snapshot may be repeated later, when a tensor's `data` is another.
            self._tensors = list(map(Tensor.detach, tensors))
        optional = {"wrapped": flat.wrapped, "attachments": flat.attachments, **split.description}
        self._description = {"tree": flat.tree} | {key: value for key, value in optional.items() if value}
        self._adapters = flat.adapters
        self._optimizers = flat.optimizers + [o for each in flat.adapters for o in each.optimizers()]
        self._timeout = timeout
        self._deferred: list[int] = []
        self._expected: dict[int, int] = {}
        """For each tensor that is first copied after `save` has returned, its digest as of the call."""
        self._arrange(reused.unequal and reused.unequal.intersection(self._replicated), self._replicated)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def engine(self) -> Device | None:
        return self._copier.engine

    @property
    def has_replicas(self) -> bool:
        return bool(self._replicated)

    def fill(
        self, arena: Arena, *, lazy: bool, on_ready: Callable[[int], None] | None = None
    ) -> Fence | None:
        """Copies the file into `arena`, which must have `size` bytes.

        Returns a fence if the copy is still running. `on_ready` is as in `TensorCopier`.
        """
        copier, window = self._copier, memoryview(arena)
        copier.on_ready = on_ready
        copier.pin(arena)
        gpu.accelerators.wait_for_offloads(copier.tensors, self._timeout)
        self._write_headers(window, 0)
        if lazy and self._optimizers and (fence := self._fill_lazily(window)):
            return fence
        copier.follow_producers()
        self.metadata.complete(copier.gather(window, 0), self._indices, copier.nonfinite)
        digests = self._digests() if self._expected else {}
        for index, expected in self._expected.items():
            if digests[index] != expected:
                raise self._changed_too_soon(index)
        return None

    def new_buffers(self) -> Buffers:
        """Returns buffers for `blocks`. Later snapshots with the same `engine` can use them too."""
        return self._copier.new_buffers()

    def blocks(self, ring: Buffers) -> Iterator[Block]:
        """Streams the file through a few buffers. Any thread may iterate, but the state must not change."""
        copier = self._copier
        gpu.accelerators.wait_for_offloads(copier.tensors, self._timeout)
        copier.synchronize()

        def stream() -> Iterator[Block]:
            checksums = []
            for offset, size in block_ranges(0, self.size):
                window = ring.take(size)
                self._write_headers(window, offset)
                of_window = copier.gather(window, offset)
                checksums += of_window
                yield Block.from_chunks(window, of_window)
            self.metadata.complete(checksums, self._indices, copier.nonfinite)

        return stream()

    def replicas(self) -> dict[str, ReplicaDigests]:
        """Returns the digests of this rank's replicated tensors, once `fill` and its fence have finished."""
        return self._as_replicas(self._digests())

    def read_replicas(self) -> dict[str, ReplicaDigests]:
        """Like `replicas`, but reads the tensors itself and needs no `fill`."""
        tensors = [self._tensors[index] for index in self._replicated]
        gpu.accelerators.wait_for_offloads(tensors, self._timeout)
        digests = digests_of(tensors, self._timeout).tolist()
        return self._as_replicas(dict(zip(self._replicated, digests, strict=True)))

    def rearrange(self, unequal: Collection[int]) -> None:
        """Lays the file out again, so that this rank stores its own copies of the `unequal` replicas."""
        self._arrange(unequal, digested=[])

    def rearrange_late(self, unequal: Collection[int], arena: Arena) -> None:
        """Like `rearrange`, after a lazy `fill` of `arena` whose fence is still in place.

        Tensors that the fence does not protect may have changed since the `fill`, so their bytes are taken
        from the arena. A tensor that is not in the arena must still have its digest from that `fill`.
        """
        layout, digests, deferred = self.layout, self._digests(), set(self._deferred)
        self._devices, self._may_reuse_plan = list(self._devices), False
        self._expected = {index: digests[index] for index in unequal if layout.table[index][3] is None}
        late = [index for index in self._expected if index not in deferred]
        guard_storages([self._tensors[index].untyped_storage() for index in late])
        for index in late:
            if self._tensors[index].data_ptr() != self._addresses[index]:
                raise self._changed_too_soon(index)
        for index, offset, size in np.stack([layout.order, layout.offsets, layout.sizes], axis=1).tolist():
            if size and index not in deferred:
                copy = torch.frombuffer(memoryview(arena)[offset : offset + size], dtype=torch.uint8).clone()
                self._tensors[index] = copy.view(self._spec.dtypes[index])
                self._addresses[index], self._devices[index] = copy.data_ptr(), None
        self._arrange(unequal, digested=list(self._expected))

    def _arrange(self, unequal: Collection[int], digested: list[int]) -> None:
        """Lays out the file, and prepares its metadata and its copier."""
        reused, owners = self.cache, self._owners.with_unequal(unequal)
        self.unequal = reused.unequal = frozenset(unequal)
        spec = self._spec._replace(absent=owners.absent)
        if not (reused.layout and reused.layout.spec == spec):
            reused.layout = FileLayout(spec)
        self.layout = layout = reused.layout
        self._spec = layout.spec  # Frees the duplicate spec, which the garbage collector would have to walk.
        description = self._description | {"tensors": layout.table, "strides": layout.strides}
        extents = ((index, layout.table[index][3], self._tensors[index].nbytes) for index in owners.compared)
        in_record = sorted((extent for extent in extents if extent[2]), key=lambda extent: extent[1])
        parameters = reused.parameters.is_trainable if reused.parameters and self._check_finite else None
        description |= owners.description
        self.metadata = PartMetadata(
            layout, description, parameters, in_record, owners.scopes, self._split.weights, self._splitter
        )
        inputs = (layout, parameters, digested) if self._may_reuse_plan else None
        if not (inputs and reused.plan and reused.plan[0] == inputs):
            reused.plan = inputs, *self._plan(list(parameters or ()), digested)
        _, self._indices, plan = reused.plan
        tensors = list(map(self._tensors.__getitem__, self._indices.tolist()))
        self._copier = TensorCopier(tensors, plan, self._addresses[self._indices])

    def _plan(self, counted: list[int], digested: list[int]) -> tuple[Numbers, CopyPlan]:
        """Plans the copy of the file's tensors, followed by those that are only read for their digests."""
        unstaged = [index for index in digested if index in self._spec.absent]
        indices = [*self.layout.order.tolist(), *unstaged]
        is_counted, is_digested = np.zeros((2, len(self._tensors)), bool)
        is_counted[counted] = is_digested[digested] = True
        order = np.array(indices, np.int64)
        return order, CopyPlan(
            [self._tensors[index] for index in indices],
            [self._devices[index] for index in indices] if any(self._devices) else [],
            np.append(self.layout.offsets, np.full(len(unstaged), UNSTAGED)),
            counted=is_counted[order],
            digested=is_digested[order],
            timeout=self._timeout,
        )

    def _digests(self) -> dict[int, int]:
        return dict(zip(self._indices.tolist(), self._copier.digests.tolist(), strict=True))

    def _as_replicas(self, digests: Mapping[int, int]) -> dict[str, ReplicaDigests]:
        paths, buffers = self._spec.paths, self._owners.buffers
        return {
            name: ReplicaDigests(
                own, [digests[i] for i in own], [None if i in buffers else paths[i] for i in own]
            )
            for name, own in self._owners.groups.items()
        }

    def _changed_too_soon(self, index: int) -> SaveFailed:
        return SaveFailed(
            f"{self._spec.paths[index]} differs between the ranks, and was changed before this rank's own "
            "copy was taken; call ckpt.fence() before changing it, or save eagerly"
        )

    def _fill_lazily(self, window: memoryview) -> Fence | None:
        """Starts the copy and returns its fence. Returns None if too little could be deferred."""
        copier, plan, indices = self._copier, self._copier.plan, self._indices
        deferred, wrappers = self._written_by_steps()
        deferred = deferred & plan.by_engine
        if plan.on_host[deferred].all():
            deferred &= plan.sizes > _MAX_UNWATCHED_BYTES
            if plan.sizes[deferred].sum() < _MIN_DEFERRED_BYTES:
                return None
        self._deferred = chosen = indices[deferred].tolist()
        tensors, paths = [self._tensors[index] for index in chosen], self._spec.paths
        addresses, sizes, on_host = copier.addresses[deferred], plan.sizes[deferred], plan.on_host[deferred]
        detector = WriteDetector(tensors, addresses, sizes, on_host, wrappers)
        guard_storages(detector.storages)

        def find_change() -> str | None:
            change = detector.first_change(copier.call_on_devices)
            return f"{paths[chosen[change[0]]]} was {change[1]}" if change else None

        copier.follow_producers()  # This includes the kernels that take the detector's samples.
        job = copier.gather_lazily(window, deferred, owner=detector.storages)
        metadata = self.metadata  # The callbacks must not reference the whole snapshot.
        return Fence(find_change, lambda: metadata.complete(copier.wait(job), indices, copier.nonfinite))

    def _written_by_steps(self) -> tuple[Mask, dict[int, Any]]:
        """Calls `written_by_steps` for the copier's tensors, and caches the result until they move."""
        reused, addresses, optimizers = self.cache, self._copier.addresses, fenced(self._optimizers)
        inputs = self.layout, reused.parameters, list(map(id, optimizers)), len(addresses)
        last = reused.step_writes
        if last and last[0] == inputs and np.array_equal(addresses[last[1]], last[2]):
            return last[1], {}
        are_fenced = (s for s in self._adapters if 0 < len(fenced(own := s.optimizers())) == len(own))
        others = [tensor for adapter in are_fenced for tensor in adapter.written_after_step()]
        mask, wrappers = written_by_steps(optimizers, others, addresses, self._copier.plan.sizes)
        # Without `parameters`, nothing would show that a parameter has been frozen since.
        reused.step_writes = (inputs, mask, addresses[mask]) if reused.parameters and not wrappers else None
        return mask, wrappers

    def _write_headers(self, window: memoryview, offset: int) -> None:
        for start, header in self.layout.headers.items():
            if (first := max(start, offset)) < (end := min(start + len(header), offset + len(window))):
                window[first - offset : end - offset] = memoryview(header)[first - start : end - start]


def _require_memory(flat: FlatState, addresses: list[int]) -> None:
    """Raises for a tensor without memory, since the copy engine would read from its invalid address."""
    offsets = list(map(Tensor.storage_offset, flat.tensors))
    if all(addresses) and not any(offsets):
        return
    for tensor, address, offset, path in zip(flat.tensors, addresses, offsets, flat.paths, strict=True):
        if (offset or not address) and not has_memory(tensor):
            why = "it is on the meta device" if tensor.is_meta else "its storage has been freed"
            raise Unsupported(f"{path} has no values to save: {why}")
