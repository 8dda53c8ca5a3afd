"""The state of a DeepSpeed engine, in a form that depends on neither the ZeRO stage nor the world size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from tierctl.engine.integrations.deepspeed import checks
from tierctl.engine.integrations.deepspeed.optimizer import OptimizerState
from tierctl.engine.integrations.deepspeed.partitions import (
    Partition,
    Piece,
    copy_weights,
    is_partitioned,
    memory_of,
    partitions_of,
    require_partitions,
    weights_of,
)
from tierctl.engine.integrations.deepspeed.parts import EngineParts
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.wrappers import uncompiled
from tierctl.engine.state.shards.shard import Shard
from tierctl.errors import Mismatch

_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class EngineState(StateAdapter):
    """Describes an engine for one save or restore. With `only`, the module's other tensors are left out."""

    weights = "weights"

    def __init__(self, engine: Any, only: Iterable[Tensor] | None = None) -> None:
        self._engine = engine
        self._only = None if only is None else set(map(id, only))
        self._stale: list[tuple[Piece, Tensor]] = []
        """The master weights that a restore does not read, and so must set from the weights."""

    def state_dict(self) -> dict[str, Any]:
        engine, weights = self._engine, self._weights()
        state: dict[str, Any] = {"weights": weights}
        if copies := self._master_copies():
            # With the frozen parameters and the buffers, which are stored once, the bare module loads these.
            shards = {key: piece.shard(master) for key, (piece, master) in copies.items()}
            state["master"] = weights | {
                n: shards[id(v)] for n, v in self._entries.items() if id(v) in shards
            }
        if self._optimizer:
            state["optimizer"] = self._optimizer.state_dict()
        if scaler := self._dynamic_loss_scaler():
            state["loss_scale"] = {name: getattr(scaler, name) for name in _LOSS_SCALE}
        state["counters"] = {name: getattr(engine, name) for name in _COUNTERS}
        state["counters"]["gradient_accumulation_steps"] = engine.gradient_accumulation_steps()
        return state | self._objects()

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        weights = {name: value for name, value in self._weights().items() if isinstance(value, Shard)}
        if not isinstance(saved, dict) or not {"weights", "counters"} <= saved.keys():
            raise Mismatch("the state has a DeepSpeed engine where the checkpoint has something else")
        unmatched = saved["weights"].keys() ^ self._entries.keys()
        if name := min((name for name in unmatched if wanted(f"weights.{name}")), default=None):
            raise Mismatch(
                f"only the {'module' if name in self._entries else 'checkpoint'} has weights.{name}"
            )
        state = {"weights": weights, "master": self._master_template(saved, wanted)}
        if self._optimizer and wanted("optimizer"):
            if "optimizer" not in saved:
                raise Mismatch(
                    'the DeepSpeed engine had no optimizer when it was saved; pass only=["model.weights"]'
                )
            state["optimizer"] = self._optimizer.template(
                saved["optimizer"], lambda p: wanted(f"optimizer.{p}")
            )
        return state | self._objects()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine, wrapper = self._engine, self._engine.optimizer
        self._load_weights(state["weights"])
        for piece, master in self._stale:
            copy_weights(piece, master)
        if self._optimizer and "optimizer" in state:
            self._optimizer.load_state_dict(state["optimizer"])
            if hasattr(wrapper, "_relink_hp_params_optimizer_state"):
                wrapper._relink_hp_params_optimizer_state()  # For safe_get_full_optimizer_state.
        if scaler := self._dynamic_loss_scaler():
            vars(scaler).update({k: v for k, v in state.get("loss_scale", {}).items() if k in _LOSS_SCALE})
        counters = state.get("counters", {})
        vars(engine).update({name: counters[name] for name in _COUNTERS if name in counters})
        accumulated = engine.gradient_accumulation_steps()
        if "micro_steps" in counters and counters.get("gradient_accumulation_steps") != accumulated:
            engine.micro_steps = engine.global_steps * accumulated  # Or the next step would come too early.

    def modules(self) -> dict[str, Module]:
        return dict.fromkeys(("weights", "master"), self._engine.module)

    def parts(self) -> EngineParts:
        self._check()
        optimizer = next(iter(self.optimizers()), None)
        return EngineParts(self._engine, self._entries, self._partitions, optimizer, self._objects())

    def optimizers(self) -> Sequence[Optimizer]:
        wrapper, basic = self._engine.optimizer, self._engine.basic_optimizer
        # The wrapper's optimizer is not always `basic_optimizer`: ZeRO creates Adagrad anew.
        return () if basic is None else (basic if wrapper is basic else wrapper.optimizer,)

    def written_after_step(self) -> Iterator[Tensor]:
        for partition in self._partitions:
            trained = [
                memory_of(piece.parameter) for piece in partition.pieces if piece.parameter.requires_grad
            ]
            if trained:
                yield from filter(Tensor.is_contiguous, (partition.master, *trained))

    @cached_property
    def _module_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._engine.module.state_dict(keep_vars=True)
        return state

    @cached_property
    def _entries(self) -> dict[str, Any]:
        """The entries of the module's state dict that are saved, without torch.compile's prefixes."""
        entries = self._module_state.items()
        return {uncompiled(k): v for k, v in entries if self._only is None or id(v) in self._only}

    @cached_property
    def _partitions(self) -> list[Partition]:
        return partitions_of(self._engine)

    @cached_property
    def _optimizer(self) -> OptimizerState | None:
        names = {id(value): name for name, value in reversed(self._entries.items())}
        return next((OptimizerState(each, self._partitions, names) for each in self.optimizers()), None)

    def _weights(self) -> dict[str, Any]:
        """Checks the engine, and returns its module's state dict with Shards for parameters and buffers."""
        self._check()
        shards: dict[int, Shard] = {}  # Tied parameters share one.
        for name, value in self._entries.items():
            if isinstance(value, Parameter):
                shards[id(value)] = weights_of(value)
            elif (
                type(value) is Tensor and value.layout is torch.strided and not name.endswith("_extra_state")
            ):
                shards[id(value)] = Shard(value.detach(), value.shape, may_differ=True)
        return {name: shards.get(id(value), value) for name, value in self._entries.items()}

    def _check(self) -> None:
        engine = self._engine
        checks.require_supported(engine)
        partitioned = list(engine.module.parameters()) if engine.zero_optimization_partition_weights() else []
        require_partitions(partitioned)
        optimized = [piece.parameter for partition in self._partitions for piece in partition.pieces]
        checks.require_no_gradients(engine.optimizer, optimized)
        listed = set(map(id, self._entries.values()))
        if not listed.issuperset(map(id, optimized + (partitioned if self._only is None else []))):
            raise checks.unsupported("a parameter that its module's state_dict omits or converts")
        for name in self._entries:  # Like "weight.absmax" of bitsandbytes, which no module would load.
            if name.rpartition(".")[0] in self._entries:
                raise checks.unsupported(f"a quantized weight, which has {name}")

    def _master_copies(self) -> dict[int, tuple[Piece, Tensor]]:
        """Returns where each parameter's master weights lie, by its id, unless they are the weights."""
        copies = ((each.pieces, each.master.detach()) for each in self._partitions if each.is_copy)
        return {id(piece.parameter): (piece, master) for pieces, master in copies for piece in pieces}

    def _master_template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Shard]:
        """Returns the master weights to read, and notes the others in `_stale`.

        Master weights follow their weights, whatever `only` and `skip` say, since they overwrite them.
        """
        outlines = {k: v for k, v in saved.get("master", {}).items() if isinstance(v, Tensor)}
        restored = {id(value) for name, value in self._entries.items() if wanted(f"weights.{name}")}
        copies = {key: copy for key, copy in self._master_copies().items() if key in restored}
        shards: dict[int, Shard] = {}
        template = {name: Shard.empty(value.shape, value.dtype) for name, value in outlines.items()}
        for name, value in self._entries.items():
            if id(value) in copies and name in outlines and wanted(f"master.{name}"):
                piece, master = copies[id(value)]
                # A parameter that was frozen has no master weights, only its weights under that name.
                if outlines[name].dtype == master.dtype or outlines[name].dtype != value.dtype:
                    template[name] = shards.setdefault(id(value), piece.shard(master))
        self._stale = [copy for key, copy in copies.items() if key not in shards]
        return template

    def _load_weights(self, restored: dict[str, Any]) -> None:
        """Lets the module load its extra state and run its hooks. The Shards have been filled in place."""
        engine, state = self._engine, self._module_state
        if partitioned := list(filter(is_partitioned, engine.module.parameters())):
            engine.optimizer.empty_partition_cache()  # Gathered copies still have the old values.
            for parameter in partitioned:
                parameter.ds_secondary_tensor = None
        for key, value in state.items():
            if not isinstance(entry := restored.get(uncompiled(key), value), Shard):
                state[key] = entry
        engine.module.load_state_dict(state, strict=False)  # `template` has compared the keys.
        if hasattr(engine.optimizer, "checkpoint_event_epilogue"):
            engine.optimizer.checkpoint_event_epilogue()  # Gathers the parameters that stay whole.

    def _dynamic_loss_scaler(self) -> Any:
        wrapper = self._engine.optimizer
        scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", None)
        if not (getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False)):
            return None
        require_attributes(scaler, _LOSS_SCALE, checks.TESTED_WITH)
        return scaler

    def _objects(self) -> dict[str, Any]:
        """Returns the engine's parts that have a working state dict of their own."""
        engine = self._engine
        scaler = getattr(engine.optimizer, "torch_autocast_gradscaler", engine.torch_autocast_z0_gradscaler)
        objects = {"scheduler": engine.lr_scheduler, "grad_scaler": scaler}
        return {key: value for key, value in objects.items() if value is not None}
