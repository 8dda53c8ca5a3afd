"""Creates the tensors for which a restore has no live counterpart, with the right strides and sharding."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tierctl._native import advise_huge_pages
from tierctl.engine.state.flatten.tree import join, parameters_of
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.shards.spec import ShardingResolver, is_dtensor, local_of
from tierctl.engine.state.snapshot.file_layout import StoredTensor, row_major_strides
from tierctl.errors import Unsupported
from tierctl.tiers.format.record import are_dense_strides

_HUGE_PAGE = 2 << 20


def empty_tensor(stored: StoredTensor, device: torch.device, strides: tuple[int, ...]) -> Tensor:
    """Allocates an ordinary tensor for `stored`. Empty `strides` mean row-major."""
    if strides:
        strides = strides_for(stored.shape, strides)
        tensor = torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=device)
    else:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
    if stored.size >= _HUGE_PAGE and tensor.is_cpu:
        advise_huge_pages(tensor.data_ptr(), tensor.nbytes)  # Page faults cost more than the copy.
    return tensor


def strides_for(shape: Sequence[int], saved: Sequence[int]) -> tuple[int, ...]:
    """Returns dense strides for `shape` with the same axis order as the `saved` strides.

    The saved strides may belong to a shard of another shape. If none were saved, the result is row-major.
    """
    if not saved or len(saved) != len(shape):
        return row_major_strides(shape)
    if are_dense_strides(shape, saved):
        return tuple(saved)
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (saved[axis], -axis)):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def with_saved_strides(dtensor: Any, saved: Sequence[int]) -> Any:
    """Returns a DTensor that reuses the memory of the unfilled `dtensor`, but has the saved strides."""
    local = local_of(dtensor)
    strides = strides_for(local.shape, saved)
    if not local.numel() or strides == local.stride():
        return dtensor
    local = local.as_strided(local.shape, strides)
    whole = {"shape": dtensor.shape, "stride": strides_for(dtensor.shape, saved)}
    return type(dtensor).from_local(local, dtensor.device_mesh, dtensor.placements, **whole)


def dtensor_like(like: Any, stored: StoredTensor) -> Tensor:
    """Allocates a DTensor for `stored` that is sharded as `like` is.

    If their shapes differ, it gets the mesh of `like`, and the saved placements if those suit that mesh.
    """
    if tuple(like.shape) == stored.shape:
        return torch.empty_like(like.detach(), dtype=stored.dtype)
    codes = stored.placements
    fits = len(codes) == like.device_mesh.ndim and not any("/" in code for code in codes)
    return _empty_dtensor(stored, like.device_mesh, codes if fits else [])


def _empty_dtensor(stored: StoredTensor, mesh: Any, codes: list[str]) -> Tensor:
    """Allocates a DTensor with the placements in `codes`, or a replicated one if `codes` is empty.

    Strided shards cannot be created directly, and become plain shards.
    """
    from torch.distributed.tensor import Replicate, Shard, empty

    placements = [Replicate() if c == "R" else Shard(int(c[1:].partition("/")[0])) for c in codes] or None
    return empty(torch.Size(stored.shape), dtype=stored.dtype, device_mesh=mesh, placements=placements)


class LiveDTensor(NamedTuple):
    """A DTensor of the live state, with the saved tensor that it receives, if any."""

    name: str
    live: Any
    stored: StoredTensor | None = None


def dtensors_in(holder: Any, path: str) -> Iterator[LiveDTensor]:
    """Yields the DTensor parameters of a module, or of the modules and optimizers that an object holds."""
    for value in [holder] if isinstance(holder, Module) else getattr(holder, "__dict__", {}).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Module):
                named = item.named_parameters()
                yield from (LiveDTensor(join(path, name), p) for name, p in named if is_dtensor(p))
            elif isinstance(item, Optimizer):
                yield from (LiveDTensor(path, p) for p in parameters_of(item) if is_dtensor(p))


class DTensorFactory:
    """Creates DTensors for saved tensors that an object's `state_dict` lacks, modelled on the live DTensors.

    An object that wraps an optimizer has no state before the first step, but needs DTensors to load.
    """

    def __init__(self, dtensors: Iterable[LiveDTensor], resolver: ShardingResolver) -> None:
        self._by_name: dict[tuple[str, tuple[int, ...]], LiveDTensor] = {}
        """The live DTensors, keyed by each suffix of their name together with their shape."""
        self._by_sharding: dict[str | None, Any] = {}
        self._meshes: dict[tuple[str | None, int], Any] = {}
        """The live meshes, keyed by scope name (None matches any scope) and number of dimensions."""
        for dtensor in sorted(dtensors, key=lambda dtensor: (not dtensor.stored, len(dtensor.name))):
            name, live, stored = dtensor
            try:
                sharding = resolver.of(live)
            except Unsupported:
                continue
            assert sharding
            words = without_wrappers(name).split(".")
            for start in range(len(words)):
                self._by_name.setdefault((".".join(words[start:]), sharding.shape), dtensor)
            present = json.dumps([sharding.shape, sharding.scope.name, sharding.placements])
            self._by_sharding.setdefault(stored.sharding if stored and stored.sharding else present, live)
            for scope in (sharding.scope.name, None):
                self._meshes.setdefault((scope, live.device_mesh.ndim), live.device_mesh)

    def new_dtensor(self, stored: StoredTensor) -> Tensor | None:
        """Allocates a DTensor for `stored`. Returns None if it should be restored as an ordinary tensor."""
        codes = stored.placements
        like = self._parameter_of(stored) if stored.shape else None
        if like is None and codes:
            like = self._by_sharding.get(stored.sharding)
        if like is not None:
            return dtensor_like(like, stored)
        for scope in (stored.scope, None) if codes else ():
            if (mesh := self._meshes.get((scope, len(codes)))) is not None:
                return _empty_dtensor(stored, mesh, codes)
        return None

    def _parameter_of(self, stored: StoredTensor) -> Any:
        """Returns the live parameter NAME for a tensor named like "state.NAME.exp_avg", or None.

        The result is also None for a tensor that was saved whole although its parameter was saved sharded.
        """
        words = stored.name.split(".")
        for start in (index + 1 for index, word in enumerate(words) if word == "state"):
            found = self._by_name.get((".".join(words[start:-1]), stored.shape))
            if found and (stored.placements or (found.stored and not found.stored.placements)):
                return found.live
        return None
