"""Decides whether a PEFT model's frozen embeddings belong to its adapter. It never asks the hub."""

from functools import cache
from typing import Any


def embedding_layers(model: Any) -> list[Any]:
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (AttributeError, NotImplementedError):  # Not every model has any.
        return []
    return [layer for layer in layers if layer is not None]


def saves_embeddings(model: Any) -> bool:
    """Whether an embedding has an adapter, or has been resized."""
    return any(hasattr(layer, "base_layer") for layer in embedding_layers(model)) or _is_resized(model)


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
