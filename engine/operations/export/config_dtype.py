"""Makes the dtype in a model's config.json that of the exported weights, since loaders cast to it."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tierctl.engine.operations.export.items import Item
from tierctl.engine.state.flatten.converters import dtype_name
from tierctl.errors import Error

_KEYS = ("dtype", "torch_dtype")
"""Releases of transformers before 4.56 have only the second."""


def main_dtype(items: Sequence[Item]) -> str | None:
    """The floating dtype of most of the elements. A model cannot be built in an 8-bit one."""
    counts = Counter[str]()
    for item in items:
        if item.dtype.is_floating_point and item.dtype.itemsize > 1:
            counts[dtype_name(item.dtype)] += item.size // item.dtype.itemsize
    return max(counts, key=counts.__getitem__, default=None)


def with_dtype(read: Callable[[], bytes], dtype: str) -> bytes:
    """The config that `read` returns, with this dtype for the model and its parts."""
    try:
        config = json.loads(read())
        _replace(config, dtype)
    except (ValueError, AttributeError, RecursionError) as error:
        raise Error(f"config.json cannot be understood: {error}; leave it out with --tensors-only") from None
    if config.keys().isdisjoint(_KEYS):
        config["dtype"] = dtype
    return json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"


def _replace(config: Any, dtype: str) -> None:
    config.update(dict.fromkeys(config.keys() & _KEYS, dtype))
    for part in config.values():
        if isinstance(part, dict) and "model_type" in part:
            _replace(part, dtype)
