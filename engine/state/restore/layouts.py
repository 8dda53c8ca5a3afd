"""Chooses the strides and the sharding of the tensors that a restore makes anew."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tierctl.engine.state.flatten.tree import join, parameters_of
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.shards.spec import Shardings, dtensor_like, is_dtensor, local_of
from tierctl.engine.state.snapshot.file_layout import Stored, row_major_strides
from tierctl.errors import Unsupported
from tierctl.tiers.format.record import are_dense_strides


def strides_for(shape: Sequence[int], saved: Sequence[int]) -> tuple[int, ...]:
    """The saved strides; or, if those were a shard's of another shape, dense ones in the same order."""
    if not saved or len(saved) != len(shape):
        return row_major_strides(shape)
    if are_dense_strides(shape, saved):
        return tuple(saved)
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (saved[axis], -axis)):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def with_saved_strides(dtensor: Any, saved: Sequence[int]) -> Tensor:
    """A DTensor that is not filled yet, or another in its place whose shard has the saved strides."""
    local = local_of(dtensor)
    strides = strides_for(local.shape, saved)
    if not local.numel() or strides == local.stride():
        return dtensor  # type: ignore[no-any-return]
    return type(dtensor).from_local(  # type: ignore[no-any-return]
        local.as_strided(local.shape, strides),
        dtensor.device_mesh,
        dtensor.placements,
        shape=dtensor.shape,
        stride=strides_for(dtensor.shape, saved),
    )


class Example(NamedTuple):
    """A live DTensor, with the saved tensor that it receives, if any."""

    name: str
    live: Any
    stored: Stored | None = None


def examples_in(holder: Any, path: str) -> Iterator[Example]:
    """The DTensor parameters of a module, or of the modules and optimizers among an object's attributes."""
    for value in [holder] if isinstance(holder, Module) else getattr(holder, "__dict__", {}).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Module):
                yield from (Example(join(path, n), p) for n, p in item.named_parameters() if is_dtensor(p))
            elif isinstance(item, Optimizer):
                yield from (Example(path, p) for p in parameters_of(item) if is_dtensor(p))


class Examples:
    """Shards the tensors for which an object's `state_dict` showed no place, after the state's DTensors.

    An object that wraps an optimizer shows none before the first step, yet needs DTensors to load.
    """

    def __init__(self, examples: Iterable[Example], shardings: Shardings) -> None:
        self._by_name: dict[tuple[str, tuple[int, ...]], Example] = {}
        self._by_sharding: dict[str, Any] = {}
        self._meshes: dict[object, Any] = {}
        for example in sorted(examples, key=lambda example: (not example.stored, len(example.name))):
            name, live, stored = example
            try:
                sharding = shardings.of(live)
            except Unsupported:
                continue
            assert sharding
            words = without_wrappers(name).split(".")
            for start in range(len(words)):
                self._by_name.setdefault((".".join(words[start:]), sharding.shape), example)
            now = json.dumps([sharding.shape, sharding.scope.name, sharding.placements])
            self._by_sharding.setdefault(stored.sharding if stored and stored.sharding else now, live)
            for scope in (sharding.scope.name, None):
                self._meshes.setdefault((scope, live.device_mesh.ndim), live)

    def new_dtensor(self, stored: Stored) -> Tensor | None:
        """None if `stored` is to be an ordinary tensor."""
        placements = _placements(stored)
        like = self._parameter_of(stored) if stored.shape else None
        if like is None and placements:
            like = self._by_sharding.get(stored.sharding or "")
        if like is not None:
            return dtensor_like(like, stored.shape, stored.dtype, placements)
        if not placements:
            return None
        for scope in (json.loads(stored.sharding or "")[1], None):
            if (neighbour := self._meshes.get((scope, len(placements)))) is not None:
                return _as_saved(stored, neighbour.device_mesh, placements)
        return None

    def _parameter_of(self, stored: Stored) -> Any:
        """The parameter NAME, for "state.NAME.exp_avg" and its like, if that was sharded as NAME was."""
        words = stored.name.split(".")
        for start in (index + 1 for index, word in enumerate(words) if word == "state"):
            found = self._by_name.get((".".join(words[start:-1]), stored.shape))
            if found and (_placements(stored) or (found.stored and not _placements(found.stored))):
                return found.live
        return None


def _placements(stored: Stored) -> list[str]:
    """Empty unless it was saved from a DTensor."""
    return json.loads(stored.sharding)[2] if stored.sharding else []


def _as_saved(stored: Stored, mesh: Any, spelt: list[str]) -> Tensor:
    """Strided shards cannot be made by themselves, and become plain ones."""
    from torch.distributed.tensor import Replicate, Shard, empty

    placements = [Replicate() if word == "R" else Shard(int(word[1:].partition("/")[0])) for word in spelt]
    return empty(torch.Size(stored.shape), dtype=stored.dtype, device_mesh=mesh, placements=placements)
