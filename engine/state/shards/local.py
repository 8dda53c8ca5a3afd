"""Finds the ordinary tensors inside DTensors and other tensor subclasses that wrap their memory."""

import dataclasses
import enum
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_SETTINGS_DEPTH = 8


class SubclassParts(NamedTuple):
    """The result of a subclass's `__tensor_flatten__`."""

    tensors: dict[str, Tensor]
    metadata: Any


def is_dtensor(value: object) -> bool:
    """Whether `value` is a DTensor. It avoids importing DTensor, which takes a second."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass that implements its own operations, as DTensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def local_tensor(tensor: Tensor) -> Tensor:
    """Returns the tensor with this rank's values: the last of `layers_of`."""
    return tensor if type(tensor) is Tensor else layers_of(tensor)[-1]


def layers_of(tensor: Tensor) -> list[Tensor]:
    """Returns the tensor, followed by those inside it for as long as they have its values unchanged.

    That goes through a DTensor, and through a subclass that only changes how operations run, like the
    weights of float8 training. It stops at an ordinary tensor, or at a subclass such as a quantized one.
    """
    layers: list[Any] = [tensor]
    while is_wrapper(outer := layers[-1]):
        if is_dtensor(outer):
            layers.append(layers[-1]._local_tensor)
        elif type(outer).__name__ == "AsyncCollectiveTensor":
            layers.append(layers[-1].wait())
        elif (inner := _same_values_inside(outer)) is not None:
            layers.append(inner)
        else:
            break
    return layers


def inner_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the ordinary tensors that hold this rank's memory of a tensor."""
    if not is_wrapper(local := local_tensor(tensor)):
        yield local
    elif parts := parts_of(local):
        for inner in parts.tensors.values():
            yield from inner_tensors(inner)


def parts_of(subclass: Any) -> SubclassParts | None:
    """Flattens a subclass. Returns None if it does not support that."""
    if subclass.is_nested or not hasattr(subclass, "__tensor_flatten__"):
        return None
    try:
        names, metadata = subclass.__tensor_flatten__()
    except NotImplementedError:
        return None
    tensors = {name: getattr(subclass, name) for name in names}
    return SubclassParts(tensors, metadata) if all(isinstance(t, Tensor) for t in tensors.values()) else None


def settings_of(value: Any, path: str = "metadata", depth: int = 0) -> dict[str, Any]:
    """Returns the numbers and other leaves of a subclass's metadata by path, without its devices.

    A leaf that is neither a number nor an array is given as text that is the same in every process.
    """
    if isinstance(value, Number | Tensor | np.ndarray) and not isinstance(value, bool | enum.Enum):
        return {path: value}
    if isinstance(value, torch.device):
        return {}
    if isinstance(value, bool | str | bytes | torch.dtype | torch.layout | enum.Enum | None):
        return {path: str(value)}
    if isinstance(value, set | frozenset):
        return {path: str(sorted(map(str, value)))}
    found = {}
    if isinstance(value, Mapping | list | tuple):
        items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    else:
        found[path] = getattr(value, "__qualname__", type(value).__qualname__)
        names = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(type(value)) else []
        names += [] if callable(value) else getattr(value, "__dict__", ())
        items = [(name, getattr(value, name, None)) for name in names]
    for key, item in items if depth < _MAX_SETTINGS_DEPTH else ():
        found |= settings_of(item, f"{path}.{key}", depth + 1)
    return found


def _same_values_inside(subclass: Tensor) -> Tensor | None:
    """Returns a subclass's only inner tensor, if it has the same shape and dtype and no number scales it."""

    def is_alike(inner: Tensor) -> bool:
        return (inner.shape, inner.dtype) == (subclass.shape, subclass.dtype) and not is_dtensor(inner)

    parts = parts_of(subclass)
    if parts and len(parts.tensors) > 1 and any(map(is_alike, parts.tensors.values())):
        with suppress(NotImplementedError):  # What `detach` drops is a cache, which no state dict has.
            parts = parts_of(subclass.detach())
    if not parts or len(parts.tensors) != 1:
        return None
    (inner,) = parts.tensors.values()
    return inner if is_alike(inner) and {*map(type, settings_of(parts.metadata).values())} <= {str} else None
