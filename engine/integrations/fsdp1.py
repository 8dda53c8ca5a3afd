"""Adapters for a model and an optimizer under FullyShardedDataParallel (FSDP1). Tested with torch 2.13.

FSDP1 concatenates parameters into flat ones, and each rank holds a range of each. Its own state dicts gather
them. These adapters describe the ranges in place instead, under the names that the unwrapped model has.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn import Module
from torch.optim import Optimizer

from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.state.flatten.state_adapters import ByKey, StateAdapter
from tierctl.engine.state.flatten.tree import is_dense, join, parameters_of
from tierctl.engine.state.flatten.wrappers import without_private_wrappers
from tierctl.engine.state.restore.optimizers import load_optimizer
from tierctl.engine.state.shards.shard import Shard
from tierctl.errors import Mismatch, Unsupported

_TESTED_WITH = "torch 2.13"
_METADATA = ("_param_infos", "_shared_param_infos", "_shard_param_infos", "_shapes", "_strides", "_params")


class _Range(NamedTuple):
    """This rank's elements of one original parameter."""

    name: str
    shape: torch.Size
    start: int
    """The index of the first element in the flattened original parameter."""
    held: slice
    """The elements' position in the tensor that holds them."""
    may_differ: bool = False

    def shard_of(self, holder: Tensor, *, trainable: bool = False) -> Shard:
        local = holder.detach().view(-1)[self.held]
        return Shard.flat(local, self.shape, self.start, trainable=trainable, may_differ=self.may_differ)


class _Layout:
    """The shards of a model's parameters on this rank."""

    def __init__(self, model: Module) -> None:
        self.shards: dict[str, Shard] = {}
        """By name. The names of a tied parameter have the same Shard."""
        self.ranges: dict[Tensor, list[_Range]] = {}
        """What each parameter that an optimizer may have contains: a flat parameter has several ranges."""
        handles = _handles_in(model)
        with _unwrapped(model) as module:
            self._paths: dict[Module, list[str]] = {}
            for path, part in module.named_modules(remove_duplicate=False):
                self._paths.setdefault(part, []).append(path)
            for handle in handles:
                self._add(handle.flat_param)
            for name, parameter in module.named_parameters():
                if parameter not in self.ranges:  # FSDP ignores it, and so does not synchronize it.
                    whole = slice(0, parameter.numel())
                    self.ranges[parameter] = [
                        _Range(without_private_wrappers(name), parameter.shape, 0, whole, may_differ=True)
                    ]

    def _names(self, module: Module, name: str) -> list[str]:
        return [without_private_wrappers(join(path, name)) for path in self._paths[module]]

    def _add(self, flat: Any) -> None:
        require_attributes(flat, (*_METADATA, "_param_extensions"), _TESTED_WITH)
        memory = getattr(flat, "_local_shard", flat)  # It is set in the first forward pass.
        self.ranges[flat] = []
        for index, (info, local) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            names, shape = self._names(info.module, info.param_name), flat._shapes[index]
            if flat._param_extensions[index] is not None:
                raise Unsupported(f"{names[0]} is tensor-parallel under FSDP1; shard it with fully_shard")
            if not torch.empty_strided(shape, flat._strides[index], device="meta").is_contiguous():
                raise Unsupported(f"{names[0]} was not contiguous when FSDP wrapped it; make it contiguous")
            offset, count = local.offset_in_shard or 0, local.numel_in_shard or 0
            in_flat = _Range(names[0], shape, local.intra_param_start_idx or 0, slice(offset, offset + count))
            self.ranges[flat].append(in_flat)
            parameter = flat if flat._params is None else flat._params[index]
            if parameter is not flat:
                self.ranges[parameter] = [in_flat._replace(held=slice(0, count))]
            self.shards |= dict.fromkeys(names, in_flat.shard_of(memory, trainable=parameter.requires_grad))
        for tie in flat._shared_param_infos:
            shard = self.shards[self._names(tie.prim_module, tie.prim_param_name)[0]]
            self.shards |= dict.fromkeys(self._names(tie.module, tie.param_name), shard)


class ModelShards(StateAdapter):
    """A model that is or contains FSDP1 wrappers. `strict` is as for `load_state_dict`."""

    def __init__(self, model: Module, *, strict: bool = True) -> None:
        self._model, self._is_strict = model, strict

    def state_dict(self) -> dict[str, Any]:
        shards = _Layout(self._model).shards
        state: dict[str, Any] = {}
        with _unwrapped(self._model) as module:
            trainable = {
                without_private_wrappers(name)
                for name, each in module.named_parameters()
                if each.requires_grad
            }
            entries = {without_private_wrappers(key): value for key, value in module.state_dict().items()}
        memory = {local.untyped_storage().data_ptr() for each in shards.values() for local in each.locals}
        for key, value in entries.items():
            if key.rpartition(".")[2] == "_flat_param":
                state |= shards
            elif key in shards:
                state[key] = shards[key]
            elif type(value) is not Tensor or not is_dense(value) or key.endswith("_extra_state"):
                state[key] = value
            elif value.numel() and value.untyped_storage().data_ptr() in memory:
                raise Unsupported(f"the state dict renames a parameter to {key}; under FSDP1, keep its name")
            else:
                state[key] = Shard(value, value.shape, trainable=key in trainable, may_differ=True)
        return state

    def modules(self) -> dict[str, Module]:
        return {"": self._model}

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        state = self.state_dict()
        for key, live in state.items():
            is_buffer = isinstance(live, Shard) and live.may_differ and not live.trainable
            if is_buffer and (dtype := getattr(saved.get(key), "dtype", live.dtype)) != live.dtype:
                # With mixed precision, FSDP casts the buffers in its first forward pass.
                state[key] = Shard(live.locals[0].to(dtype), live.global_shape, may_differ=True)
        if self._is_strict:
            return state
        dropped = {key: Shard.empty(t.shape, t.dtype) for key, t in saved.items() if isinstance(t, Tensor)}
        return dropped | {key: value for key, value in state.items() if key in saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Runs the model's loading code, for its extra state and its hooks. The parameters are filled."""
        shards = _Layout(self._model).shards
        with _unwrapped(self._model) as module:
            own = module.state_dict()
            for key in own:
                if (name := without_private_wrappers(key)) in state and name not in shards:
                    own[key] = state[name].locals[0] if isinstance(state[name], Shard) else state[name]
            module.load_state_dict(own, strict=False)
        # After an evaluation, FSDP may still hold gathered parameters, and would use them again.
        for handle in _handles_in(self._model):
            if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
                handle.reshard(free_unsharded_flat_param=True)


class OptimizerShards(StateAdapter):
    """The optimizer of a model under FSDP1. Its state dict has parameter names in place of numbers."""

    def __init__(self, optimizer: Optimizer, model: Module) -> None:
        self._optimizer, self._model = optimizer, model

    def state_dict(self) -> dict[str, Any]:
        ranges, own = self._ranges(), self._optimizer.state_dict()
        state = ByKey()
        for parameter, each in _held(ranges):
            if entries := self._optimizer.state.get(parameter):
                state[each.name] = {key: _described(key, v, parameter, each) for key, v in entries.items()}
        groups = zip(own["param_groups"], self._names(ranges), strict=True)
        return own | {"state": state, "param_groups": [group | {"params": names} for group, names in groups]}

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        ranges = self._ranges()
        if [{*group["params"]} for group in saved["param_groups"]] != list(map(set, self._names(ranges))):
            raise Mismatch("an optimizer has other parameters or groups than in the checkpoint")
        self._tensors: dict[Tensor, dict[str, Tensor]] = {}
        self._skipped = {p for p, each in _held(ranges) if not wanted(f"state.{each.name}")}
        state = ByKey()
        for parameter, each in _held(ranges):
            if each.name not in saved["state"] or not wanted(f"state.{each.name}"):
                continue
            state[each.name], tensors = {}, self._tensors.setdefault(parameter, {})
            for key, value in saved["state"][each.name].items():
                if _is_elementwise(value, each.shape):
                    if key not in tensors:
                        tensors[key] = self._tensor_to_fill(parameter, key, value.dtype)
                    state[each.name][key] = each.shard_of(tensors[key])
        return {"state": state, "param_groups": self.state_dict()["param_groups"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own, numbers = (
            self._optimizer.state_dict(),
            {p: n for n, p in enumerate(parameters_of(self._optimizer))},
        )
        live_state, restored = self._optimizer.state, state.get("state", {})
        by_number = {numbers[p]: live_state[p] for p in self._skipped if p in live_state}
        for parameter, each in _held(self._ranges()):
            if each.name in restored:
                by_number[numbers[parameter]] = restored[each.name] | self._tensors[parameter]
        groups = [
            saved | {key: live[key] for key in live.keys() & {"params", "param_names"}}
            for saved, live in zip(state["param_groups"], own["param_groups"], strict=True)
        ]
        load_optimizer(self._optimizer, state | {"state": by_number, "param_groups": groups})

    def names(self) -> list[list[str]]:
        """The names of the original parameters in each group."""
        return self._names(self._ranges())

    def _ranges(self) -> dict[Tensor, list[_Range]]:
        ranges, parameters = _Layout(self._model).ranges, parameters_of(self._optimizer)
        if any(parameter not in ranges for parameter in parameters):
            raise Unsupported("an optimizer has a parameter that is not in the FSDP model; add it there")
        return {parameter: ranges[parameter] for parameter in parameters}

    def _names(self, ranges: Mapping[Tensor, list[_Range]]) -> list[list[str]]:
        groups = self._optimizer.param_groups
        return [
            [each.name for parameter in group["params"] for each in ranges[parameter]] for group in groups
        ]

    def _tensor_to_fill(self, parameter: Tensor, key: str, dtype: torch.dtype) -> Tensor:
        """The live tensor if there is one. A new one is zeroed, since a flat parameter has padding."""
        live = self._optimizer.state.get(parameter, {}).get(key)
        if isinstance(live, Tensor) and (live.shape, live.dtype) == (parameter.shape, dtype):
            return live
        return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)


def _held(ranges: Mapping[Tensor, list[_Range]]) -> Iterator[tuple[Tensor, _Range]]:
    """Yields the ranges that are not empty. An optimizer never steps the others on this rank."""
    return ((p, each) for p, found in ranges.items() for each in found if each.held.stop > each.held.start)


def _is_elementwise(value: object, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and value.ndim > 0


def _described(key: str, value: Any, parameter: Tensor, each: _Range) -> Any:
    """Returns an entry of a parameter's optimizer state, as a Shard if it has a value for each element."""
    if _is_elementwise(value, parameter.shape):
        return each.shard_of(value)
    if isinstance(value, Tensor) and value.ndim:
        raise Unsupported(
            f"the optimizer's {key} of {each.name} does not have the parameter's shape, and so its shards "
            "are unknown under FSDP1; use fully_shard, or another optimizer"
        )
    return value


def _handles_in(model: Module) -> list[Any]:
    wrappers = FullyShardedDataParallel.fsdp_modules(model)
    for wrapper in wrappers:
        require_attributes(wrapper, ["_handle"], _TESTED_WITH)
    return [wrapper._handle for wrapper in wrappers if wrapper._handle]


@contextmanager
def _unwrapped(model: Module) -> Iterator[Module]:
    """Yields the model without its FSDP wrappers, whose state dict hooks would gather the parameters."""
    wrapped = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if isinstance(child, FullyShardedDataParallel)
    ]
    try:
        for parent, name, wrapper in wrapped:
            parent._modules[name] = wrapper.module
        yield model.module if isinstance(model, FullyShardedDataParallel) else model
    finally:
        for parent, name, wrapper in wrapped:
            parent._modules[name] = wrapper
