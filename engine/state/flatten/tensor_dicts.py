"""Recognizes the large dicts of plain tensors in a state, whose nodes are the same in every save."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from tierctl.engine.state.flatten.tensor_guard import TensorGuard
from tierctl.tiers.format.record import Node

_MIN_ITEMS = 16
"""A smaller dict is walked faster than it is compared."""


class TensorDict(NamedTuple):
    """A dict of tensors, like a module's state dict, or a dict of such dicts, like an optimizer's state."""

    structure: object
    """All of its keys. Their types are only `str` and `int`, so equal keys are stored alike."""
    tensors: list[Tensor]

    @classmethod
    def of(cls, mapping: Mapping[Any, Any]) -> "TensorDict | None":
        if len(mapping) < _MIN_ITEMS:
            return None
        keys, values, sizes = list(mapping), list(mapping.values()), None
        if (kinds := {*map(type, values)}) == {dict}:
            keys += chain.from_iterable(values)
            sizes, values = list(map(len, values)), list(chain.from_iterable(map(dict.values, values)))
            kinds = {*map(type, values)}
        return cls((keys, sizes), values) if kinds == {Tensor} and {*map(type, keys)} <= {str, int} else None


class FlatDict(NamedTuple):
    """What flattening made of a `TensorDict`. It references no tensor."""

    structure: object
    guard: TensorGuard
    keys: list[Node]
    children: list[Node]
    paths: list[str]


FlatDicts = dict[tuple[str, int, int], FlatDict]
"""By the dict's path, its depth, and the index of its first tensor."""
