"""The adapter for an Accelerator, which holds all that `save_state` would save."""

import weakref
from collections.abc import Callable
from typing import Any

from accelerate import DistributedType
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from tierctl.engine.integrations.accelerate.loaders import TESTED_WITH, LoaderState
from tierctl.engine.integrations.accelerate.parts import AcceleratorParts
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.state.flatten.live_objects import instances_of
from tierctl.engine.state.flatten.rng import RNG
from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import parameters_of
from tierctl.errors import Mismatch, Unsupported

_PREPARED = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_HOOKS = ("_save_model_state_pre_hook", "_load_model_state_pre_hook")
_USE_A_FOLDER = "call accelerator.save_state inside Checkpointer.save_dir"

_ddp_wrappers: weakref.WeakKeyDictionary[Module, weakref.ref[Module]] = weakref.WeakKeyDictionary()
"""The results of `_with_ddp_wrapper`, whose search is too slow to repeat for each save."""


def adapter(accelerator: Any) -> StateAdapter:
    return _AcceleratorState(accelerator)


class _AcceleratorState(StateAdapter):
    """Lists the live objects that an Accelerator has prepared or registered. Each loads its own state."""

    weights = "models.0"
    follows_changes = True

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        state = self._contents()
        if not self._accelerator.sync_gradients:
            raise Unsupported(
                "the Accelerator is accumulating gradients, which a checkpoint does not hold; "
                "save only when accelerator.sync_gradients is true"
            )
        for loader in state["loaders"]:
            loader.require_repeatable_order()
        return state

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        state = self._contents()
        for key, live in state.items():
            if isinstance(live, list) and wanted(key) and len(live) != (count := len(saved.get(key, ()))):
                raise Mismatch(
                    f"the Accelerator has {len(live)} {key}, and the checkpoint has {count}; prepare and "
                    "register the same objects before the restore, or leave these out with skip="
                )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A save follows an optimizer step. If fewer or more batches now make one, the count starts again.
        is_between_steps = state["step"] % self._accelerator.gradient_accumulation_steps == 0
        self._accelerator.step = state["step"] if is_between_steps else 0

    def all_weights(self) -> list[str]:
        return [f"models.{index}" for index in range(len(self._accelerator._models))]

    def parts(self) -> AcceleratorParts:
        return AcceleratorParts(self._contents())

    def before_restore(self) -> None:
        for loader in getattr(self._accelerator, "_dataloaders", ()):
            LoaderState(loader, self._accelerator).restart_first_iterator()

    def _contents(self) -> dict[str, Any]:
        accelerator = self._accelerator
        require_attributes(accelerator, (*_PREPARED, *_HOOKS, "step", "scaler"), TESTED_WITH)
        kind = accelerator.distributed_type
        if kind in (DistributedType.MEGATRON_LM, DistributedType.XLA):
            raise Unsupported(f"an Accelerator for {kind.value} cannot be saved; {_USE_A_FOLDER}")
        if any(getattr(accelerator, hooks) for hooks in _HOOKS):
            raise Unsupported(
                "the Accelerator has a pre-hook for save_state or load_state, which needs a folder; remove "
                f"the hook and give its data to register_for_checkpointing, or {_USE_A_FOLDER}"
            )
        models, optimizers = self._models_and_optimizers()
        schedulers = accelerator._schedulers
        return {
            "models": models,
            "optimizers": optimizers,
            "schedulers": [each for each in schedulers if not isinstance(each, DeepSpeedSchedulerWrapper)],
            "loaders": [LoaderState(loader, accelerator) for loader in accelerator._dataloaders],
            "objects": list(accelerator._custom_objects),
            "scaler": accelerator.scaler,
            "step": accelerator.step,
            "rng": RNG(),
        }

    def _models_and_optimizers(self) -> tuple[list[Any], list[Any]]:
        accelerator = self._accelerator
        models, kind = list(accelerator._models), accelerator.distributed_type
        if kind == DistributedType.DEEPSPEED:  # An engine brings its optimizer and its scheduler.
            return models, []
        optimizers = [wrapper.optimizer for wrapper in accelerator._optimizers]
        if kind == DistributedType.FSDP and not accelerator.is_fsdp2:
            return _under_fsdp1(models, optimizers)
        if kind in (DistributedType.NO, DistributedType.FSDP):
            return models, optimizers
        return list(map(_with_ddp_wrapper, models)), optimizers


def _with_ddp_wrapper(model: Module) -> Module:
    """Returns the model's DDP wrapper, or the model if it has none. Only the wrapper shows the replicas.

    The Accelerator keeps no reference to the wrapper that `prepare` returns, and neither does the model.
    """

    def wrapping(candidates: list[Any]) -> list[Module]:
        return [each for each in candidates if getattr(each, "module", None) is model]

    if model not in _ddp_wrappers or (found := _ddp_wrappers[model]()) is None:
        found, *_ = *wrapping(instances_of(DistributedDataParallel, lambda some: bool(wrapping(some)))), model
        _ddp_wrappers[model] = weakref.ref(found)
    return found


def _under_fsdp1(models: list[Module], optimizers: list[Any]) -> tuple[list[Any], list[Any]]:
    from tierctl.engine.integrations.fsdp1 import ModelShards, OptimizerShards  # FSDP is slow to import.

    owners = {id(parameter): model for model in models for parameter in model.parameters()}
    paired = [(optimizer, owners.get(id(parameters_of(optimizer)[0]))) for optimizer in optimizers]
    return list(map(ModelShards, models)), [OptimizerShards(o, model) if model else o for o, model in paired]
