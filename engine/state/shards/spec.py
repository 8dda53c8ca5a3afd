"""Which region of a tensor this rank has, and which other ranks have the same."""

import math
import sys
from collections.abc import Iterable, Sequence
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
from tierctl.errors import Unsupported


def is_dtensor(value: object) -> bool:
    """Without importing it, which takes a second."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def local_of(dtensor: Any) -> Tensor:
    local: Any = dtensor._local_tensor
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class ReplicaGroup:
    """Ranks that share tensors, in the order of a mesh or of a group."""

    ranks: Sequence[int]
    groups: Sequence[Any] = ()
    """If they are replicas, this rank's process groups that together span them."""

    @classmethod
    def of_group(cls, group: Any) -> "ReplicaGroup":
        return cls(dist.get_process_group_ranks(group), [group])

    @cached_property
    def name(self) -> str:
        """The same on each of them."""
        return f"{self.ranks[0]}+{len(self.ranks)}-{crc32c(repr(list(self.ranks)).encode()):08x}"


@dataclass(frozen=True, eq=False)
class Sharding:
    shape: tuple[int, ...]
    box: Box
    scope: ReplicaGroup
    """Those who together have the whole tensor."""
    replicas: ReplicaGroup
    """Those who have this very region."""
    placements: tuple[str, ...] = ()


class Shardings:
    """Knows what DTensors and DDP prove. Tensors that are laid out alike get the same Sharding."""

    def __init__(self) -> None:
        self.buffers: set[int] = set()
        """The addresses of DDP's buffers."""
        self._by_address: dict[int, ReplicaGroup] = {}
        self._trained: set[int] = set()
        self._made: dict[object, Sharding] = {}
        self._teams: dict[object, ReplicaGroup] = {}

    def learn(self, module: Module) -> None:
        for ddp in (part for part in module.modules() if isinstance(part, DistributedDataParallel)):
            hooks = (getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ()))
            if "post_localSGD_hook" in hooks:  # Its replicas drift apart between averagings.
                continue
            team = self._teams.get(ddp.process_group) or ReplicaGroup.of_group(ddp.process_group)
            self._teams[ddp.process_group] = team
            for name, parameter in ddp.module.named_parameters():
                # Frozen ones too: DDP has made them equal, and nothing trains them apart.
                if name not in ddp.parameters_to_ignore and not is_dtensor(parameter) and parameter.numel():
                    self._by_address[parameter.data_ptr()] = team
                    self._trained.update([parameter.data_ptr()] * parameter.requires_grad)
            self.buffers |= {buffer.data_ptr() for buffer in ddp.module.buffers() if not is_dtensor(buffer)}

    def learn_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        """Their state is as replicated as their parameters, unless they split those between the ranks."""
        if not self._by_address:
            return
        owned = {
            o: [p for group in o.param_groups for p in group["params"] if not is_dtensor(p)]
            for o in optimizers
        }
        if not self._trained <= {p.data_ptr() for parameters in owned.values() for p in parameters}:
            return
        for optimizer, parameters in owned.items():
            is_torchs = type(optimizer).__module__.startswith("torch.optim.")
            if is_torchs or all(optimizer.state.get(p) for p in parameters if p.requires_grad):
                for parameter in parameters:
                    self._learn_state(parameter, optimizer.state.get(parameter))

    def of(self, tensor: Tensor) -> Sharding | None:
        if is_dtensor(tensor):
            return self._of_dtensor(tensor)
        team = self._by_address.get(tensor.data_ptr()) if self._by_address else None
        return self.whole(tuple(tensor.shape), team) if team else None

    def whole(self, shape: tuple[int, ...], team: ReplicaGroup) -> Sharding:
        if (shape, team) not in self._made:
            self._made[shape, team] = Sharding(shape, Box.whole(shape), team, team)
        return self._made[shape, team]

    def _learn_state(self, parameter: Tensor, state: object) -> None:
        if (team := self._by_address.get(parameter.data_ptr())) and isinstance(state, dict):
            for value in state.values():
                if (
                    type(value) is Tensor
                    and value.ndim
                    and value.layout is torch.strided
                    and value.shape == parameter.shape
                ):
                    self._by_address[value.data_ptr()] = team

    def _of_dtensor(self, dtensor: Any) -> Sharding:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        mesh, placements, shape = dtensor.device_mesh, tuple(dtensor.placements), tuple(dtensor.shape)
        key = id(mesh), placements, shape
        if key not in self._made:
            spelt = tuple(map(_spell, placements))
            _require_box(mesh, placements, spelt)
            size, start = compute_local_shape_and_global_offset(shape, mesh, placements)
            copied = tuple(axis for axis, word in enumerate(spelt) if word == "R" and mesh.size(axis) > 1)
            box = Box(tuple(map(int, start)), tuple(map(int, size)))
            self._made[key] = Sharding(shape, box, self._team(mesh, None), self._team(mesh, copied), spelt)
        return self._made[key]

    def _team(self, mesh: Any, axes: tuple[int, ...] | None) -> ReplicaGroup:
        """All of the mesh, or those that differ from this rank along these axes alone."""
        if (id(mesh), axes) not in self._teams:
            here = enumerate(mesh.get_coordinate())
            index = tuple(slice(None) if axes is None or axis in axes else at for axis, at in here)
            groups = [mesh.get_group(axis) for axis in axes or ()]
            self._teams[id(mesh), axes] = ReplicaGroup(mesh.mesh[index].flatten().tolist(), groups)
        return self._teams[id(mesh), axes]


def _spell(placement: Any) -> str:
    if placement.is_replicate():
        return "R"
    if placement.is_partial() or not hasattr(placement, "dim"):
        raise Unsupported(f"it is placed as {placement}; redistribute it to Shard or Replicate first")
    return f"S{placement.dim}" + (f"/{placement.split_factor}" if hasattr(placement, "split_factor") else "")


def _require_box(mesh: Any, placements: tuple[Any, ...], spelt: tuple[str, ...]) -> None:
    """A strided shard is one region only where later axes of the mesh have cut the same dimension."""
    if mesh.get_coordinate() is None:
        raise Unsupported("this rank is not in its mesh; leave it out of this rank's state")
    for axis, placement in enumerate(placements):
        later = [
            mesh.size(other)
            for other in range(axis + 1, len(spelt))
            if spelt[other].split("/")[0] == spelt[axis].split("/")[0]
        ]
        if "/" in spelt[axis] and mesh.size(axis) > 1 and placement.split_factor != math.prod(later):
            raise Unsupported(f"its shards are interleaved ({placement}); redistribute it to Shard first")


def dtensor_like(like: Any, shape: tuple[int, ...], dtype: torch.dtype, spelt: Sequence[str]) -> Tensor:
    """Laid out as `like`; or, for another shape, on its mesh as it was saved, if that can be."""
    from torch.distributed.tensor import Replicate, Shard, empty

    if tuple(like.shape) == shape:
        return torch.empty_like(like.detach(), dtype=dtype)
    fits = len(spelt) == like.device_mesh.ndim and not any("/" in word for word in spelt)
    placements = [Shard(int(word[1:])) if word != "R" else Replicate() for word in spelt if fits]
    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements or None)
