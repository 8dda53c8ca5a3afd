"""Saves and restores the model and optimizers of Lightning's sharded strategies, each rank its own shards.

As in Lightning's own sharded checkpoints, everything else is rank 0's.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.nn import Module

from tierctl.engine.integrations.fsdp1 import ModelShards, OptimizerShards
from tierctl.engine.integrations.imported import ResumingCheckpointer
from tierctl.engine.integrations.lightning.format import IS_SHARDED, OPTIMIZERS
from tierctl.engine.integrations.lightning.imported import load_into_shards
from tierctl.engine.integrations.lightning.optimizers import NAMES
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.load.loader import Restored
from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import leaves
from tierctl.engine.state.flatten.wrappers import uncompiled, without_wrappers
from tierctl.engine.state.shards.local import is_dtensor
from tierctl.engine.state.shards.shard import Shard
from tierctl.errors import Mismatch, Unsupported
from tierctl.policies.planning.lineage import Name

TESTED_WITH = "Lightning 2.6"
STRATEGIES = (FSDPStrategy, ModelParallelStrategy)


class ShardedState:
    """The sharded part of a trainer's state."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._strategy = trainer, trainer.strategy
        self._is_fsdp1 = isinstance(trainer.strategy, FSDPStrategy)
        self._keys: set[str] = set()
        """The keys of the module's state dict in the last save, before any hook changed it."""

    def route_paths(self, is_ours: Callable[[Any], bool], io: CheckpointIO) -> None:
        """Has the strategy pass some paths to `io`, on every rank. It still handles the others itself."""
        strategy, kind = self._strategy, type(self._strategy)

        def save(checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
            method = io.save_checkpoint if is_ours(filepath) else partial(kind.save_checkpoint, strategy)
            method(checkpoint, filepath, storage_options)

        def load(checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
            method = (
                io.load_checkpoint if is_ours(checkpoint_path) else partial(kind.load_checkpoint, strategy)
            )
            return method(checkpoint_path, weights_only=weights_only)

        vars(strategy).update(save_checkpoint=save, load_checkpoint=load)

    @contextmanager
    def without_gathering(self) -> Iterator[None]:
        """Within the block, the strategy puts this rank's own shards into a checkpoint dict."""
        methods = {
            "lightning_module_state_dict": self._weights,
            "optimizer_state": methodcaller("state_dict"),
        }
        require_attributes(self._strategy, methods, TESTED_WITH)
        vars(self._strategy).update(methods)
        try:
            yield
        finally:
            for name in methods:
                del vars(self._strategy)[name]

    def to_save(self, state: dict[str, Any]) -> dict[str, Any]:
        """Returns what this rank saves, given the result of `to_state`."""
        state["trainer"].pop("optimizer_states", None)
        for key, value in state["trainer"].items():
            if any(isinstance(leaf, Shard) or is_dtensor(leaf) for leaf in leaves(value)):
                raise Unsupported(
                    f"checkpoint[{key!r}] has a sharded tensor, but only rank 0 saves that entry; make the "
                    "tensor a parameter or a buffer of the module"
                )
        self._require_loadable(set(state["model"]))
        shards = {"model": state["model"], OPTIMIZERS: self._optimizers()}
        state["resume"][IS_SHARDED] = True
        if self._is_fsdp1:
            state["resume"][NAMES] = [optimizer.names() for optimizer in shards[OPTIMIZERS]]
        else:
            shards["model"] = _Weights(self._trainer.lightning_module, state["model"])
        return state | shards if self._trainer.is_global_zero else shards

    def restore(
        self, checkpointer: ResumingCheckpointer, name: Name
    ) -> tuple[Restored | None, dict[str, Any]]:
        """Fills the model, and for a fit the optimizers. Rank 0 also gets the state's other keys."""
        trainer = self._trainer
        module = trainer.lightning_module
        is_strict = module.strict_loading
        weights = module if is_strict else _SavedWeights(module)
        model = ModelShards(self._model, strict=is_strict) if self._is_fsdp1 else weights
        state: dict[str, Any] = {"model": model} | self.on_first_rank("trainer", "resume")
        if trainer.state.fn == "fit":
            state[OPTIMIZERS] = self._optimizers()
        try:
            with checkpointer.resume(state, name) as folder:
                if (restored := checkpointer.restored) and folder:
                    state = load_into_shards(trainer, folder, restored.step)
        except Mismatch as error:
            if OPTIMIZERS not in error.missing:
                raise
            raise Mismatch(
                "this checkpoint was saved by a strategy that does not shard; write it to a file with "
                'torch.save(load_checkpoint(policy), "x.ckpt"), and pass that as ckpt_path'
            ) from None
        (state.get("trainer") or {}).pop("optimizer_states", None)  # An evaluation need not broadcast them.
        return restored, {key: state.get(key) for key in ("trainer", "resume")}

    def on_first_rank(self, *keys: str) -> dict[str, Any]:
        """Returns a state into which only rank 0 restores these keys."""
        return dict.fromkeys(keys if self._trainer.is_global_zero else ())

    @property
    def _model(self) -> Module:
        assert self._strategy.model is not None
        return self._strategy.model

    def _weights(self) -> dict[str, Any]:
        if self._is_fsdp1:
            weights = ModelShards(self._model).state_dict()
        else:
            entries = self._trainer.lightning_module.state_dict()
            weights = {uncompiled(key): value for key, value in entries.items()}
        self._keys = set(weights)
        return weights

    def _require_loadable(self, keys: set[str]) -> None:
        """Raises for a hook's changes to the state dict, since the restore precedes `on_load_checkpoint`."""
        if added := keys - self._keys:
            raise Unsupported(
                f"a hook has added {min(added)} to the state dict, which a sharded strategy cannot load; "
                "keep the module's own names"
            )
        if (dropped := self._keys - keys) and self._trainer.lightning_module.strict_loading:
            raise Unsupported(
                f"a hook has dropped {min(dropped)} from the state dict; under a sharded strategy, that "
                "needs strict_loading = False on the module"
            )

    def _optimizers(self) -> list[Any]:
        optimizers = self._trainer.optimizers
        return [OptimizerShards(each, self._model) if self._is_fsdp1 else each for each in optimizers]


class _Weights(Module):
    """Wraps a LightningModule, and has only some entries of its state dict, such as those that a hook left.

    It is a module so that the optimizers' state is matched by the names of its parameters.
    """

    def __init__(self, module: Module, entries: dict[str, Any]) -> None:
        super().__init__()
        self._orig_mod = module  # A wrapper's name, which is not part of any path.
        self._entries = entries

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return self._entries

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # type: ignore[override]
        self._orig_mod.load_state_dict(state, strict=False)


class _SavedWeights(StateAdapter):
    """Restores the entries that the checkpoint has into a module without `strict_loading`."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        return self._module.state_dict()

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> Any:
        names = set(map(without_wrappers, saved))
        entries = {key: value for key, value in self.state_dict().items() if without_wrappers(key) in names}
        return _Weights(self._module, entries)

    def load_state_dict(self, state: Any) -> None:
        """Does nothing: the template is a module, which has loaded its state."""
