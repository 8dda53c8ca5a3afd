"""Loads the quantization state of bitsandbytes' 4-bit weights, which its modules save but do not load."""

from collections.abc import Collection, Mapping
from typing import Any

from torch.nn import Module

_SETTINGS = ".quant_state.bitsandbytes__"
"""Occurs in the key of a weight's settings. They are JSON in a tensor, whose length depends on the values."""


def quantization_keys(keys: Collection[Any]) -> dict[str, str]:
    """Maps each key that holds a part of a 4-bit weight's quantization state to that weight's key."""
    weights = {key.partition(_SETTINGS)[0] for key in keys if type(key) is str and _SETTINGS in key}
    if not weights:
        return {}
    owners = {k: k.partition(_SETTINGS)[0] if _SETTINGS in k else k.rpartition(".")[0] for k in keys}
    return {key: weight for key, weight in owners.items() if weight in weights}


def load_quantization(module: Module, state: Mapping[str, Any]) -> None:
    entries: dict[str, dict[str, Any]] = {}
    for key, weight in quantization_keys(state).items():
        entries.setdefault(weight, {})[key.removeprefix(f"{weight}.")] = state[key]
    for name, saved in entries.items():
        parameter: Any = module.get_parameter(name)
        live = parameter.quant_state
        loaded = type(live).from_dict(saved, parameter.device)
        if loaded.shape != live.shape:
            raise ValueError(f"{name} has shape {[*loaded.shape]} in the checkpoint and {[*live.shape]} here")
        vars(live).update(vars(loaded))  # In place, since the layer holds the same object.
