"""Presents a DeepSpeed engine to a source as a module, an optimizer over its parameters and a scheduler."""

from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.integrations.deepspeed.partitions import Partition
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.sources.contents import SourceTensor
from tierctl.engine.state.sources.optimizers import SavedOptimizer
from tierctl.engine.state.sources.parts import Parts
from tierctl.engine.state.sources.weights import converted

_POSITION = "last_batch_iteration"
"""All the state that DeepSpeed's own schedulers have."""


class EngineParts(Parts):
    """The parts of an engine. The other arguments are what its adapter has found in it."""

    def __init__(
        self,
        engine: Any,
        entries: dict[str, Any],
        partitions: list[Partition],
        optimizer: Optimizer | None,
        objects: dict[str, Any],
    ) -> None:
        self._engine, self._entries, self._partitions = engine, entries, partitions
        self._class = type(optimizer).__name__
        live = {"weights": engine.module, **objects}
        self._has_own_scheduler = hasattr(live.get("scheduler"), _POSITION)
        if self._has_own_scheduler:
            del live["scheduler"]
        if optimizer and partitions:
            live["optimizer"] = self._over_whole_parameters(optimizer)
        super().__init__(live)

    def joined(self, saved: dict[str, Any], step: int) -> dict[str, Any]:
        engine = self._engine
        accumulated = engine.gradient_accumulation_steps()
        saved["counters"] = {
            "global_steps": step,
            "global_samples": step * engine.train_batch_size(),
            "micro_steps": step * accumulated,
            "gradient_accumulation_steps": accumulated,
        }
        if self._has_own_scheduler:
            saved["scheduler"] = {_POSITION: step - 1}
        if isinstance(weights := saved.get("weights"), dict):
            names = {without_wrappers(name): name for name in self._entries}
            saved["weights"] = weights = {names.get(name, name): value for name, value in weights.items()}
            # The master weights get the source's own precision, and not that of the rounded weights.
            if self._partitions:
                as_master = cache(self._as_master)  # Tied weights stay one tensor.
                saved["master"] = {k: as_master(v) for k, v in weights.items() if isinstance(v, SourceTensor)}
        if isinstance(optimizer := saved.pop("optimizer", None), SavedOptimizer):
            saved["optimizer"] = self._by_name(optimizer)
        return saved

    def _as_master(self, value: Any) -> Any:
        dtype = self._partitions[0].master.dtype
        return converted(value, dtype) if isinstance(value, SourceTensor) else value

    def _over_whole_parameters(self, optimizer: Optimizer) -> Optimizer:
        """Returns an optimizer with the groups that the engine was given. It serves only for matching."""
        members: list[list[Tensor]] = [[] for _ in optimizer.param_groups]
        for partition in self._partitions:
            members[partition.group] += (piece.parameter for piece in partition.pieces)
        members = getattr(self._engine.optimizer, "bit16_groups", members)  # ZeRO-2 may reorder its pieces.
        groups = zip(optimizer.param_groups, members, strict=True)
        settings = ({k: v for k, v in g.items() if k != "param_names"} | {"params": [*m]} for g, m in groups)
        return Optimizer(settings, dict(optimizer.defaults))

    def _by_name(self, saved: SavedOptimizer) -> dict[str, Any]:
        own = {id(value): name for name, value in reversed(self._entries.items())}
        groups = saved.state_dict["param_groups"]
        keys = (key for group in groups for key in group["params"])
        name = {key: own.get(id(live), str(key)) for key, live in zip(keys, saved.parameters, strict=True)}
        state = {
            name[key]: {k: v if k == "step" else self._as_master(v) for k, v in entries.items()}
            for key, entries in saved.state_dict["state"].items()
        }
        groups = [group | {"params": [name[key] for key in group["params"]]} for group in groups]
        return {"class": self._class, "groups": groups, "state": state}
