"""Creates the DTensors for which a restore has no live counterpart, modelled on the live ones."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tierctl.engine.state.shards.local import is_dtensor, is_wrapper, layers_of, local_tensor
from tierctl.engine.state.shards.spec import ShardingResolver
from tierctl.engine.state.shards.strides import strides_for
from tierctl.errors import Unsupported


class Saved(Protocol):
    """A whole tensor of a checkpoint."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def sharding(self) -> str | None: ...
    @property
    def placements(self) -> list[str]: ...
    @property
    def scope(self) -> str | None: ...


class _Live(NamedTuple):
    """A DTensor of the live state, with the saved tensor that it receives, if any."""

    name: str
    live: Any
    stored: Saved | None = None


class _Models(NamedTuple):
    """The live DTensors, indexed in the ways in which a new one finds its model."""

    by_name: dict[tuple[str, tuple[int, ...]], _Live]
    """Keyed by each suffix of the name, together with the shape."""
    by_sharding: dict[str | None, Any]
    meshes: dict[tuple[str | None, int], Any]
    """Keyed by scope name (None matches any scope) and number of dimensions."""


class NewDTensors:
    """Decides whether a new tensor must be a DTensor, and creates it.

    An optimizer has no state before its first step, nor has an object that wraps one, but both need DTensors
    to load.
    """

    def __init__(self, resolver: ShardingResolver, bare_name: Callable[[str], str]) -> None:
        """`bare_name` removes the names of wrappers such as DDP from a path."""
        self.holders: list[tuple[str, Any]] = []
        """The state's modules and objects by path, whose parameters can serve as models."""
        self._resolver = resolver
        self._bare_name = bare_name
        self._destinations: list[_Live] = []

    def add(self, stored: Saved, live: Tensor | None) -> None:
        """Notes the live counterpart of a saved tensor, even one of which this rank holds nothing."""
        if type(live) is not Tensor and is_dtensor(live):
            self._destinations.append(_Live(stored.name, live, stored))

    def create(self, stored: Saved, live: Tensor | None, like: Tensor | None, *, in_object: bool) -> Any:
        """Allocates a DTensor for `stored`, or returns None. `like` is the parameter whose state it is."""
        if like is None or (live is not None and is_dtensor(live) and live.shape == stored.shape):
            like = live
        if like is None:
            return (
                self._without_model(stored)
                if in_object and "torch.distributed.tensor" in sys.modules
                else None
            )
        is_sharded = is_dtensor(like) and (like.shape == stored.shape or stored.sharding)
        return _dtensor_like(like, stored) if is_sharded else None

    def _without_model(self, stored: Saved) -> Tensor | None:
        codes = stored.placements
        like = self._parameter_of(stored) if stored.shape else None
        if like is None and codes:
            like = self._models.by_sharding.get(stored.sharding)
        if like is not None:
            return _dtensor_like(like, stored)
        for scope in (stored.scope, None) if codes else ():
            if (mesh := self._models.meshes.get((scope, len(codes)))) is not None:
                return _empty_dtensor(stored, mesh, codes)
        return None

    def _parameter_of(self, stored: Saved) -> Any:
        """Returns the live parameter NAME for a tensor named like "state.NAME.exp_avg", or None.

        The result is also None for a tensor that was saved whole although its parameter was saved sharded.
        """
        words = stored.name.split(".")
        for start in (index + 1 for index, word in enumerate(words) if word == "state"):
            found = self._models.by_name.get((".".join(words[start:-1]), stored.shape))
            if found and (stored.placements or (found.stored and not found.stored.placements)):
                return found.live
        return None

    @cached_property
    def _models(self) -> _Models:
        models = _Models({}, {}, {})
        held = [each for path, holder in self.holders for each in _dtensors_in(holder, path)]
        for dtensor in sorted(self._destinations + held, key=lambda each: (not each.stored, len(each.name))):
            name, live, stored = dtensor
            try:
                sharding = self._resolver.of(live)
            except Unsupported:
                continue
            assert sharding
            words = self._bare_name(name).split(".")
            for start in range(len(words)):
                models.by_name.setdefault((".".join(words[start:]), sharding.shape), dtensor)
            present = json.dumps([sharding.shape, sharding.scope.name, sharding.placements])
            models.by_sharding.setdefault(stored.sharding if stored and stored.sharding else present, live)
            for scope in (sharding.scope.name, None):
                models.meshes.setdefault((scope, live.device_mesh.ndim), live.device_mesh)
        return models


def distributed_like(like: Any, local: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    """Returns `local` as this rank's part of a tensor that is distributed as `like` is, if that is."""
    if not is_dtensor(like):
        return local
    whole = {"shape": like.shape, "stride": like.stride() if strides is None else strides}
    dtensor: Tensor = type(like).from_local(local, like.device_mesh, like.placements, **whole)
    # With offloading, a DTensor is on the host although its mesh is not.
    return dtensor if dtensor.device == local.device else dtensor.to(local.device)


def with_saved_strides(dtensor: Tensor, saved: Sequence[int]) -> Tensor:
    """Returns a DTensor that reuses the memory of the unfilled `dtensor`, but has the saved strides."""
    local = local_tensor(dtensor)
    strides = strides_for(local.shape, saved)
    if not local.numel() or strides == local.stride():
        return dtensor
    return distributed_like(
        dtensor, local.as_strided(local.shape, strides), strides_for(dtensor.shape, saved)
    )


def _dtensor_like(like: Any, stored: Saved) -> Tensor:
    """Allocates a DTensor for `stored` that is sharded as `like` is, with an ordinary local tensor.

    If their shapes differ, it gets the mesh of `like`, and the saved placements if those suit that mesh.
    """
    if tuple(like.shape) != stored.shape:
        codes = stored.placements
        fits = len(codes) == like.device_mesh.ndim and not any("/" in code for code in codes)
        return _empty_dtensor(stored, like.device_mesh, codes if fits else [])
    if is_wrapper(local := layers_of(like)[1]):
        return distributed_like(like, torch.empty(local.shape, dtype=stored.dtype, device=local.device))
    return torch.empty_like(like.detach(), dtype=stored.dtype)


def _empty_dtensor(stored: Saved, mesh: Any, codes: list[str]) -> Tensor:
    """Allocates a DTensor with the placements in `codes`, or a replicated one if `codes` is empty.

    Strided shards cannot be created directly, and become plain shards.
    """
    from torch.distributed.tensor import Replicate, Shard, empty

    placements = [Replicate() if c == "R" else Shard(int(c[1:].partition("/")[0])) for c in codes] or None
    return empty(torch.Size(stored.shape), dtype=stored.dtype, device_mesh=mesh, placements=placements)


def _dtensors_in(holder: Any, path: str) -> Iterator[_Live]:
    """Yields the DTensor parameters of a module, or of the modules and optimizers that an object holds."""
    for value in [holder] if isinstance(holder, Module) else getattr(holder, "__dict__", {}).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Module):
                yield from (
                    _Live(f"{path}.{name}", p) for name, p in item.named_parameters() if is_dtensor(p)
                )
            elif isinstance(item, Optimizer):
                parameters = (p for group in item.param_groups for p in group["params"])
                yield from (_Live(path, p) for p in parameters if is_dtensor(p))
