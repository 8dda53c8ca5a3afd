"""Determines which region of a tensor this rank holds, and which other ranks hold the same region."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tierctl._native import crc32c
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.shards.local import inner_tensors, is_dtensor, is_wrapper, local_tensor
from tierctl.errors import Unsupported
from tierctl.tiers.format.shards import SHARD_SCOPE


@dataclass(frozen=True, eq=False)
class ReplicaGroup:
    """Ranks that share tensors, in the order of their device mesh or process group."""

    ranks: Sequence[int]
    groups: Sequence[Any] = ()
    """For replicas: this rank's process groups that together span all of `ranks`."""
    label: str = ""
    """For the ranks of Shards, which may be unknown: a name that no group of a mesh or of DDP has."""

    @cached_property
    def name(self) -> str:
        """Identifies the group. It is the same on each of its ranks, and is stored in records."""
        if self.label:
            return self.label
        return f"{self.ranks[0]}+{len(self.ranks)}-{crc32c(repr(list(self.ranks)).encode()):08x}"


@dataclass(frozen=True, eq=False)
class Sharding:
    """How a tensor of the global shape `shape` is distributed. `box` is this rank's region."""

    shape: tuple[int, ...]
    box: Box
    scope: ReplicaGroup
    """The ranks that together hold the whole tensor."""
    replicas: ReplicaGroup
    """The ranks that hold the same region as this one."""
    placements: tuple[str, ...] = ()
    """A DTensor's placements as codes: "R" replicates, "S0" shards dimension 0, and "S0/2" is strided."""

    @classmethod
    def of_region(
        cls, shape: tuple[int, ...], box: Box, scope: str = SHARD_SCOPE, replicas: ReplicaGroup | None = None
    ) -> "Sharding":
        """Describes a region of a Shard. The ranks of its scope are not listed."""
        unlisted = ReplicaGroup((), label=scope)
        return cls(shape, box, unlisted, replicas or unlisted)

    @property
    def is_of_shard(self) -> bool:
        return not self.scope.ranks


class ShardingResolver:
    """Finds the `Sharding` of DTensors and of the tensors that DDP replicates.

    Tensors that are distributed alike get the same `Sharding` object.
    """

    def __init__(self) -> None:
        self.buffers: set[int] = set()
        """The addresses of the buffers that may differ between replicas."""
        self._by_address: dict[int, ReplicaGroup] = {}
        self._trained: set[int] = set()
        self._cache: dict[object, Sharding] = {}
        self._groups: dict[object, ReplicaGroup] = {}

    def add_module(self, module: Module) -> None:
        """Registers the parameters and buffers of each DDP wrapper in `module`."""
        for ddp in (part for part in module.modules() if isinstance(part, DistributedDataParallel)):
            hooks = (getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ()))
            if "post_localSGD_hook" in hooks:  # Its replicas drift apart between averagings.
                continue
            group = ddp.process_group
            if group not in self._groups:
                self._groups[group] = ReplicaGroup(dist.get_process_group_ranks(group), [group])
            for name, parameter in ddp.module.named_parameters():
                # This includes frozen parameters: DDP has made them equal, and they stay so.
                if name not in ddp.parameters_to_ignore:
                    addresses = _plain_addresses([parameter])
                    self._by_address |= dict.fromkeys(addresses, self._groups[group])
                    self._trained |= addresses if parameter.requires_grad else set()
            self.add_buffers(ddp.module)

    def add_buffers(self, module: Module) -> None:
        """Registers the buffers of a module that is trained with data parallelism."""
        self.buffers |= _plain_addresses(module.buffers())

    def add_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        """Registers optimizer state as replicated wherever its parameter is.

        Nothing is registered if the ranks may have divided the parameters or the state among themselves.
        """
        if not self._by_address:
            return
        owned = {o: [p for g in o.param_groups for p in g["params"] if not is_dtensor(p)] for o in optimizers}
        if not self._trained <= _plain_addresses(p for parameters in owned.values() for p in parameters):
            return
        for optimizer, parameters in owned.items():
            is_builtin = type(optimizer).__module__.startswith("torch.optim.")
            if is_builtin or all(optimizer.state.get(p) for p in parameters if p.requires_grad):
                for parameter in parameters:
                    self._add_state(parameter, optimizer.state.get(parameter))

    def of(self, tensor: Tensor) -> Sharding | None:
        """Returns the tensor's sharding, or None if it is not known to be distributed."""
        if is_dtensor(tensor):
            return self._of_dtensor(tensor)
        if not (self._by_address and (replicas := self._replicas_of(tensor))):
            return None
        shape = tuple(tensor.shape)
        if (shape, replicas) not in self._cache:
            self._cache[shape, replicas] = Sharding(shape, Box.whole(shape), replicas, replicas)
        return self._cache[shape, replicas]

    def _replicas_of(self, tensor: Tensor) -> ReplicaGroup | None:
        local = local_tensor(tensor)
        return None if is_wrapper(local) else self._by_address.get(local.data_ptr())

    def _add_state(self, parameter: Tensor, state: object) -> None:
        if (replicas := self._replicas_of(parameter)) and isinstance(state, dict):
            for value in state.values():
                is_plain = type(value) is Tensor and value.layout is torch.strided
                if is_plain and value.ndim and value.shape == parameter.shape:
                    self._by_address[value.data_ptr()] = replicas

    def _of_dtensor(self, dtensor: Any) -> Sharding:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        mesh, placements, shape = dtensor.device_mesh, tuple(dtensor.placements), tuple(dtensor.shape)
        key = id(mesh), placements, shape
        if key not in self._cache:
            codes = tuple(map(_code_of, placements))
            _require_box(mesh, placements, codes)
            size, start = compute_local_shape_and_global_offset(shape, mesh, placements)
            copied = tuple(axis for axis, code in enumerate(codes) if code == "R" and mesh.size(axis) > 1)
            box = Box(tuple(map(int, start)), tuple(map(int, size)))
            scope, replicas = self._group_along(mesh, None), self._group_along(mesh, copied)
            self._cache[key] = Sharding(shape, box, scope, replicas, codes)
        return self._cache[key]

    def _group_along(self, mesh: Any, axes: tuple[int, ...] | None) -> ReplicaGroup:
        """Returns the ranks whose coordinates differ from this rank's only along `axes`.

        None means all axes.
        """
        if (id(mesh), axes) not in self._groups:
            here = enumerate(mesh.get_coordinate())
            index = tuple(slice(None) if axes is None or axis in axes else at for axis, at in here)
            groups = [mesh.get_group(axis) for axis in axes or ()]
            self._groups[id(mesh), axes] = ReplicaGroup(mesh.mesh[index].flatten().tolist(), groups)
        return self._groups[id(mesh), axes]


def distribution_key(tensor: Tensor) -> object:
    """Returns a value that is equal for tensors that are distributed alike."""
    dtensor: Any = tensor
    return (dtensor.shape, dtensor.placements, dtensor.device_mesh) if is_dtensor(tensor) else None


def is_whole(tensor: Tensor) -> bool:
    """Whether this rank has all of the tensor's values."""
    dtensor: Any = tensor
    if not is_dtensor(tensor):
        return True
    return tensor.shape == local_tensor(tensor).shape and not any(p.is_partial() for p in dtensor.placements)


def place_in_mesh(tensor: Tensor) -> str:
    """Describes which part of a tensor this rank has, like "S0 1/4". It is empty for the whole tensor."""
    if is_whole(tensor):
        return ""
    dtensor: Any = tensor
    mesh = dtensor.device_mesh
    axes = zip(map(_code_of, dtensor.placements), mesh.get_coordinate() or (), mesh.shape, strict=False)
    return ", ".join(f"{code} {at}/{count}" for code, at, count in axes if code != "R" and count > 1)


def distributed_buffers(modules: Iterable[Module], tensors: Mapping[int, Tensor]) -> frozenset[int]:
    """Returns the keys of the DTensors among `tensors` that are buffers of the modules, or `nn.Buffer`s."""
    buffers = (buffer for module in modules for buffer in module.buffers() if is_dtensor(buffer))
    addresses = {inner.data_ptr() for buffer in buffers for inner in inner_tensors(buffer)} - {0}
    return frozenset(
        key
        for key, tensor in tensors.items()
        if is_dtensor(tensor)
        and (local_tensor(tensor).data_ptr() in addresses or getattr(tensor, "_is_buffer", False))
    )


def _plain_addresses(tensors: Iterable[Tensor]) -> set[int]:
    """Returns the addresses of the memory of those tensors that are not DTensors."""
    inner = (each for tensor in tensors if not is_dtensor(tensor) for each in inner_tensors(tensor))
    return {each.data_ptr() for each in inner if each.layout is torch.strided and each.numel()}


def _code_of(placement: Any) -> str:
    if placement.is_replicate():
        return "R"
    if placement.is_partial() or not hasattr(placement, "dim"):
        raise Unsupported(f"it is placed as {placement}; redistribute it to Shard or Replicate first")
    return f"S{placement.dim}" + (f"/{placement.split_factor}" if hasattr(placement, "split_factor") else "")


def _require_box(mesh: Any, placements: tuple[Any, ...], codes: tuple[str, ...]) -> None:
    """Raises unless this rank holds a single rectangular region.

    A strided shard is rectangular only if later axes of the mesh split the same dimension by its
    `split_factor`.
    """
    if mesh.get_coordinate() is None:
        raise Unsupported("this rank is not in its mesh; leave it out of this rank's state")
    dimensions = [code.partition("/")[0] for code in codes]
    for axis, placement in enumerate(placements):
        later = [mesh.size(a) for a in range(axis + 1, len(codes)) if dimensions[a] == dimensions[axis]]
        if "/" in codes[axis] and mesh.size(axis) > 1 and placement.split_factor != math.prod(later):
            raise Unsupported(f"its shards are interleaved ({placement}); redistribute it to Shard first")
