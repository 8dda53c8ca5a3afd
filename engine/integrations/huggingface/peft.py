"""Selects the tensors of a PEFT model that loading its base model again would not bring back."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module

from tierctl.engine.integrations.pretrained.embeddings import embedding_layers, saves_embeddings
from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.shards.local import is_wrapper
from tierctl.engine.state.shards.shard import Shard

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class PeftState(StateAdapter):
    """The trained tensors, the adapters and the running statistics, and the embeddings where PEFT saves them.

    A restore takes the embeddings if the checkpoint has them, since the base model's config may be absent.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        for module in model.modules():
            if isinstance(module, FSDPModule):  # After an evaluation, it may hold gathered parameters.
                module.reshard()
        words = {*model.peft_config, *_STATISTICS}
        named = dict(chain(model.named_parameters(), model.named_buffers()))
        self._trained = {
            name: t for name, t in named.items() if t.requires_grad or words & {*name.split(".")}
        }
        ids = {id(parameter) for layer in embedding_layers(model) for parameter in layer.parameters()}
        self._embeddings = {n: t for n, t in named.items() if id(t) in ids and n not in self._trained}
        self._saves_embeddings = saves_embeddings(model)

    def tensors(self) -> list[Tensor]:
        return [*self._trained.values(), *(self._embeddings.values() if self._saves_embeddings else ())]

    def all_weights(self) -> list[str]:
        return [""]

    def modules(self) -> dict[str, Module]:
        return {"": self._model}

    def state_dict(self) -> dict[str, Any]:
        return self._with_embeddings(lambda _: self._saves_embeddings)

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        return self._with_embeddings(saved.__contains__)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Does nothing: the tensors have been filled in place."""

    def _with_embeddings(self, is_included: Callable[[str], bool]) -> dict[str, Any]:
        """As Shards, the replicas of the embeddings are stored once."""
        included = ((name, each) for name, each in self._embeddings.items() if is_included(name))
        return self._trained | {name: t if is_wrapper(t) else Shard(t, t.shape) for name, t in included}
