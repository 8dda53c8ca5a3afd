"""Saves and restores a Megatron optimizer under its parameters' keys, in place and at any layout."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from itertools import count
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import param_group_identifier_keys
from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.integrations.megatron.leaves import TESTED_WITH, join_by_key
from tierctl.engine.integrations.megatron.model import finish_parameter_gather, sharded_dicts_of
from tierctl.engine.integrations.megatron.partitions import (
    REMEDY,
    Partition,
    find_partitions,
    members_of,
    ranges_of,
    torch_optimizer_of,
)
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.state.flatten.state_adapters import ByKey, StateAdapter
from tierctl.errors import Mismatch, Unsupported

Group = dict[str, Any]
States = dict[Tensor, dict[str, Any]]
"""The state of torch's optimizers, by the tensor that they update."""

_EXPERTS = "is_expert_parallel"


class OptimizerState(StateAdapter):
    """The adapter for a Megatron or torch optimizer of a Megatron model.

    Under each parameter's key it stores the master weights, each tensor of the optimizer's state, and a
    summary: the optimizer's class, the names of those tensors, and the step count.
    """

    def __init__(self, optimizer: Any, chunks: Sequence[Any]) -> None:
        self._members = members_of(optimizer)
        self._chunks = chunks
        self._loading: States = {}
        self._group_steps: dict[Tensor, int] = {}

    @cached_property
    def partitions(self) -> dict[Tensor, Partition]:
        return find_partitions(self._members, sharded_dicts_of(self._chunks))

    def optimizers(self) -> list[Optimizer]:
        return list(map(torch_optimizer_of, self._members))

    def written_after_step(self) -> Iterable[Tensor]:
        """Returns the weights. A step copies the master weights to them, and gathers the other ranks'."""
        parameters = (parameter for chunk in self._chunks for parameter in chunk.parameters())
        return [parameter for parameter in parameters if parameter.requires_grad and self._members]

    def state_dict(self) -> dict[str, Any]:
        states: States = {}
        summaries: dict[str, Any] = {}
        for optimizer, group, partition in self._walk():
            state = states[partition.main] = optimizer.state.get(partition.main, {})
            summary = _summary(optimizer, group, partition, state)
            summaries |= {region.key: summary for region in partition.regions}
        groups = [_settings(group) for optimizer in self.optimizers() for group in optimizer.param_groups]
        return self._state(states, summaries) | {"param_groups": groups}

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        """Returns the tensors to fill. Those that a new optimizer lacks are allocated, but not installed."""
        if "parameters" not in saved:
            raise Mismatch("the state has a Megatron optimizer where the checkpoint has something else")
        self._loading, self._group_steps = {}, {}
        for optimizer, _, partition in self._walk():
            paths = {f"state.{region.key}" for region in partition.regions}
            if any(map(wanted, paths)):
                summary = _saved_summary(saved["parameters"], partition.regions[0].key, optimizer)
                is_read = all(wanted(f"{path}.{name}") for path in paths for name in summary["tensors"])
                self._prepare(partition.main, optimizer.state.get(partition.main, {}), summary, is_read)
        for optimizer in self.optimizers() if wanted("param_groups") else ():
            for group in optimizer.param_groups:
                _matching_group(group, 0, saved["param_groups"])
        state = self._state(self._loading, {})
        if scalers := saved.get("grad_scalers"):
            state["grad_scalers"] = {n: each for n, each in state["grad_scalers"].items() if n in scalers}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        positions = count()
        for optimizer in self.optimizers():
            groups, states, numbers = [], {}, count()
            for group in optimizer.param_groups:
                new: Group = group | {"params": []}
                if saved_groups := state.get("param_groups"):
                    saved = _matching_group(group, next(positions), saved_groups)
                    new |= {name: value for name, value in saved.items() if name != _EXPERTS}
                for main, number in zip(group["params"], numbers, strict=False):
                    new["params"].append(number)
                    if own := self._loading.get(main, optimizer.state.get(main)):
                        states[number] = own
                    if main in self._group_steps:
                        new["step"] = self._group_steps[main]
                    elif main in self._loading:
                        new.pop("step", None)
                groups.append(new)
            optimizer.load_state_dict({"state": states, "param_groups": groups})
        self._loading, self._group_steps = {}, {}
        # Experts get an optimizer of their own under expert parallelism. The first one's scale is the loss's.
        scalers, restored = self._grad_scalers(), state.get("grad_scalers", {})
        for number in scalers.keys() - restored.keys() if 0 in restored else ():
            scalers[number].load_state_dict(deepcopy(scalers[0].state_dict()))

    @torch.no_grad()
    def after_restore(self, was_read: Callable[[Tensor], bool]) -> None:
        """Sets the master weights from the weights, where the restore has read only one of the two.

        The next step would otherwise overwrite the weights with other values.
        """
        for parameter, main, start in (each for member in self._members for each in ranges_of(member)):
            if main.dtype != parameter.dtype and was_read(parameter) != was_read(main):
                weights, master = parameter.view(-1)[start : start + main.numel()], main.view(-1)
                if not torch.equal(master.to(weights.dtype), weights):
                    master.copy_(weights)

    def _grad_scalers(self) -> dict[int, Any]:
        scalers = (getattr(member, "grad_scaler", None) for member in self._members)
        return {number: scaler for number, scaler in enumerate(scalers) if scaler is not None}

    def _walk(self) -> list[tuple[Optimizer, Group, Partition]]:
        partitions = self.partitions  # It refuses the optimizers that have no single torch optimizer.
        return [
            (optimizer, group, partitions[main])
            for optimizer in self.optimizers()
            for group in optimizer.param_groups
            for main in group["params"]
        ]

    def _prepare(self, main: Tensor, live: dict[str, Any], summary: dict[str, Any], is_read: bool) -> None:
        """Notes the state to give to one partition. `is_read` is whether the restore fills all of it."""
        allocate = torch.empty_like if is_read else torch.zeros_like
        state = {name: live.get(name) for name in summary["tensors"]}
        state |= {name: allocate(main) for name, tensor in state.items() if tensor is None}
        if summary["step"] is not None:
            state["step"] = summary["step"]  # torch's optimizers turn it into a tensor on the right device.
        elif summary["group_step"] is not None:
            self._group_steps[main] = summary["group_step"]
        self._loading[main] = state

    def _state(self, states: States, summaries: dict[str, Any]) -> dict[str, Any]:
        shards: dict[str, list[Any]] = defaultdict(list)
        for main, state in states.items():
            for name in _tensor_names(state):
                shards[name] += self.partitions[main].shards(state[name])
        by_key: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, each in shards.items():
            for key, shard in join_by_key(each).items():
                by_key[key][name] = shard
        masters = (pair for p in self.partitions.values() if p.has_master for pair in p.shards(p.main))
        return {
            "master": join_by_key(masters),
            "state": dict(by_key),
            "parameters": ByKey(summaries),
            "grad_scalers": self._grad_scalers(),
        }


class _LoneOptimizerState(OptimizerState):
    """The adapter for an optimizer beside a sharded state dict, which cannot gather its own weights."""

    def state_dict(self) -> dict[str, Any]:
        finish_parameter_gather(self._chunks)
        return super().state_dict()

    def after_restore(self, was_read: Callable[[Tensor], bool]) -> None:
        """Leaves the master weights as they are if the model may be loaded in another way."""
        if any(was_read(parameter) for chunk in self._chunks for parameter in chunk.parameters()):
            with suppress(Unsupported):  # Such an optimizer can only have been skipped.
                super().after_restore(was_read)


def optimizer_adapter(optimizer: Any) -> StateAdapter | None:
    """Returns the adapter for a distributed optimizer, whose own `state_dict` leaves out the moments.

    Megatron's other optimizers do not know their model. They get None, and are saved for each rank.
    """
    if not _is_distributed(optimizer):
        return None
    require_attributes(optimizer, ["model_chunks"], TESTED_WITH)
    return _LoneOptimizerState(optimizer, optimizer.model_chunks)


def _is_distributed(optimizer: Any) -> bool:
    chained = getattr(optimizer, "chained_optimizers", ())
    return isinstance(optimizer, DistributedOptimizer) or any(map(_is_distributed, chained))


def _tensor_names(state: dict[str, Any]) -> list[str]:
    return sorted(name for name, value in state.items() if name != "step" and value is not None)


def _summary(optimizer: Optimizer, group: Group, partition: Partition, state: dict[str, Any]) -> Any:
    """Describes a partition's state. torch counts steps for each parameter, and FusedAdam for each group."""
    main, names = partition.main, _tensor_names(state)
    for name in names:
        value = state[name]
        if type(value) is not Tensor or (value.shape, value.dtype) != (main.shape, main.dtype):
            problem = f"has a {name} that is not a tensor like its parameter"
            raise Unsupported(f"{type(optimizer).__name__} {problem}; {REMEDY}")
    step = state.get("step")
    return {
        "optimizer": type(optimizer).__name__,
        "tensors": names,
        "step": step.item() if isinstance(step, Tensor) else step,
        "group_step": int(group["step"]) if step is None and "step" in group else None,
    }


def _saved_summary(summaries: dict[str, Any], key: str, optimizer: Optimizer) -> Any:
    if key not in summaries:
        raise Mismatch(f"the checkpoint has no optimizer state for {key}; name the optimizer in skip=")
    saved, live = summaries[key]["optimizer"], type(optimizer).__name__
    if saved != live:
        raise Mismatch(f"{key} is trained by {live} here, but by {saved} in the checkpoint")
    return summaries[key]


def _settings(group: Group) -> Group:
    return {name: value for name, value in group.items() if name not in ("params", "step")}


def _matching_group(group: Group, position: int, saved: list[Group]) -> Group:
    """Returns the saved settings of a group, by the keys that identify a group in Megatron.

    Experts have groups of their own only under expert parallelism, and a job may set new learning rates.
    """
    for ignored in ((), (_EXPERTS,), (_EXPERTS, "max_lr", "min_lr")):
        names = [name for name in param_group_identifier_keys if name not in ignored]
        found = [i for i, other in enumerate(saved) if all(other.get(n) == group.get(n) for n in names)]
        if found:
            return saved[position if position in found else found[0]]
    identity = {name: group[name] for name in param_group_identifier_keys if name in group}
    raise Mismatch(f"the checkpoint has no parameter group with {identity}; name the optimizer in skip=")
