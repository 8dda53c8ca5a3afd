"""Relates the names in a PEFT adapter's file, which lack the adapter's own name, to those in a model."""

import re
from collections.abc import Iterable
from typing import Any

from torch.nn import Module


def adapter_weights(live: Any, names: Iterable[Any]) -> dict[str, str]:
    """Returns those `names` that belong to the model's only adapter, by their names in its file."""
    modules = live.modules() if isinstance(live, Module) else ()
    adapters = {name for each in modules for name in vars(each).get("peft_config") or ()}
    if len(adapters) != 1:
        return {}
    own = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapters.pop())}(?=\.|$)")
    return {
        own.sub("", name).replace("lora_magnitude_vector.weight", "lora_magnitude_vector"): name
        for name in names
        if own.search(name)
    }
