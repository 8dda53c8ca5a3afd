"""Builds a state from Megatron's live objects. Unlike a sharded state dict, it never goes out of date."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.utils import unwrap_model
from torch import Tensor

from tierctl.engine.integrations.megatron.leaves import TESTED_WITH
from tierctl.engine.integrations.megatron.model import finish_parameter_gather, sharded_dicts_of
from tierctl.engine.integrations.megatron.optimizer import OptimizerState
from tierctl.engine.integrations.megatron.sharded_dict import ShardedDict
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.state.flatten.rng import RNG
from tierctl.engine.state.flatten.state_adapters import PerRank, StateAdapter
from tierctl.errors import UsageError
from tierctl.tiers.util.log import log

_SEEDED_APART = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
"""The kinds of parallelism whose ranks Megatron seeds differently."""


def training_state(model: Any, optimizer: Any = None, scheduler: Any = None) -> dict[str, Any]:
    """Returns a `state` for `save` and `restore`, which stays valid for the whole job. Add your own keys.

    Its keys are "model", "optim" and "sched" for the arguments, and "rng" and "rng_tracker" for the global
    generators and Megatron's.

    Args:
        model: A Megatron model, or a list of this rank's chunks, with or without their wrappers.
        optimizer: The result of `get_megatron_optimizer`, or a torch optimizer.
        scheduler: An OptimizerParamScheduler, or any other object with a state dict.

    Raises:
        Unsupported: The optimizer's state could not be restored exactly.
    """
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    if not chunks or not all(hasattr(chunk, "sharded_state_dict") for chunk in chunks):
        raise UsageError("training_state takes a Megatron model, or a list of its chunks")
    optim = None if optimizer is None else OptimizerState(optimizer, chunks)
    if optim:
        _ = optim.partitions  # What cannot be saved is refused now, and not at the first save.
    config = getattr(chunks[0], "config", None)
    sizes = [getattr(config, f"{kind}_parallel_size", None) for kind in _SEEDED_APART]
    state = {
        "model": _ModelState(chunks, getattr(optimizer, "model_chunks", None) or chunks),
        "optim": optim,
        "sched": _Scheduler(scheduler) if isinstance(scheduler, OptimizerParamScheduler) else scheduler,
        "rng": _generators("rng", sizes, RNG().state_dict, RNG().load_state_dict),
        "rng_tracker": _generators("rng_tracker", sizes, _get_tracker_states, _set_tracker_states),
    }
    return {key: value for key, value in state.items() if value is not None}


class _ModelState(StateAdapter):
    """The adapter for a model. It stores the same as the model's sharded state dict."""

    weights = ShardedDict.weights

    def __init__(self, chunks: Sequence[Any], wrappers: Sequence[Any]) -> None:
        self._chunks, self._wrappers = chunks, wrappers
        self._loading = ShardedDict([])

    def state_dict(self) -> dict[str, Any]:
        finish_parameter_gather(self._wrappers)
        return ShardedDict(sharded_dicts_of(self._chunks)).state_dict()

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        self._loading = ShardedDict(sharded_dicts_of(self._chunks))
        return self._loading.template(saved, wanted)

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads the extra state. The weights have been filled in place."""
        loading, self._loading = self._loading, ShardedDict([])
        for chunk, loaded in zip(self._chunks, loading.load_state_dict(state), strict=True):
            unwrap_model(chunk).load_state_dict(loaded)


class _Scheduler:
    """Saves and restores an OptimizerParamScheduler."""

    def __init__(self, scheduler: Any) -> None:
        require_attributes(scheduler, ["num_steps", "optimizer", "override_opt_param_scheduler"], TESTED_WITH)
        self._scheduler = scheduler
        self._limits = [
            {name: group[name] for name in ("max_lr", "min_lr") if name in group}
            for group in scheduler.optimizer.param_groups
        ]

    def state_dict(self) -> Any:
        return self._scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        scheduler = self._scheduler
        if scheduler.override_opt_param_scheduler:  # The optimizer has just loaded the saved limits.
            for group, limits in zip(scheduler.optimizer.param_groups, self._limits, strict=True):
                group.update(limits)
        scheduler.num_steps = 0  # Its load_state_dict adds the saved count to this one.
        scheduler.load_state_dict(state)


def _generators(key: str, sizes: list[Any], get: Callable[[], Any], put: Callable[[Any], object]) -> PerRank:
    """Returns generators that restore only at these sizes, even if all ranks saved the same state."""

    def load(saved: dict[str, Any]) -> None:
        if saved["parallel_sizes"] == sizes:
            put(saved["states"])
        else:
            log.warning("%s was saved at other model-parallel sizes; it is left as it is", key)

    return PerRank(lambda: {"parallel_sizes": sizes, "states": get()}, load)


def _get_tracker_states() -> dict[str, Tensor]:
    states = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {name: tensor_parallel.convert_cuda_rng_state(state) for name, state in states.items()}


def _set_tracker_states(states: dict[str, Tensor]) -> None:
    tracker = tensor_parallel.get_cuda_rng_tracker()
    for_graphs = tensor_parallel.is_graph_safe_cuda_rng_tracker(tracker)
    if states:
        convert = tensor_parallel.convert_cuda_rng_state
        tracker.set_states({name: convert(state, to_graphable=for_graphs) for name, state in states.items()})
