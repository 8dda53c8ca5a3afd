"""Selects the tensors of a PEFT model that loading its base model again would not bring back."""

from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any

from torch import Tensor

from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.shards.local import is_wrapper
from tierctl.engine.state.shards.shard import Shard

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class PeftState(StateAdapter):
    """The trained tensors, the adapters and the running statistics, and the embeddings where PEFT saves them.

    A restore takes the embeddings if the checkpoint has them, since the base model's config may be absent.
    """

    def __init__(self, model: Any) -> None:
        words = {*model.peft_config, *_STATISTICS}
        named = dict(chain(model.named_parameters(), model.named_buffers()))
        self._trained = {
            name: t for name, t in named.items() if t.requires_grad or words & {*name.split(".")}
        }
        layers = _embedding_layers(model)
        ids = {id(parameter) for layer in layers for parameter in layer.parameters()}
        self._embeddings = {n: t for n, t in named.items() if id(t) in ids and n not in self._trained}
        self._saves_embeddings = any(hasattr(layer, "base_layer") for layer in layers) or _is_resized(model)

    def tensors(self) -> list[Tensor]:
        return [*self._trained.values(), *(self._embeddings.values() if self._saves_embeddings else ())]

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


def _embedding_layers(model: Any) -> list[Any]:
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (AttributeError, NotImplementedError):  # Not every model has any.
        return []
    return [layer for layer in layers if layer is not None]


def _is_resized(model: Any) -> bool:
    config: Any = getattr(model, "config", None)
    if not (base := getattr(config, "name_or_path", None)):
        return False
    before = _vocabulary_of(config.__class__, base)
    return before is not None and before != config.get_text_config().vocab_size


@cache
def _vocabulary_of(config_class: Any, base: str) -> int | None:
    try:
        config = config_class.from_pretrained(base, local_files_only=True)
    except (OSError, ValueError):
        return None
    return getattr(config.get_text_config(), "vocab_size", None)
