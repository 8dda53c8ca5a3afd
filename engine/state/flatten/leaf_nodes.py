"""The nodes of the values that contain no others: scalars and tensors."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor
from torch.nn.parameter import Parameter

from tierctl.tiers.format.record import Node

AS_IS = frozenset({str, bool, type(None)})
"""The types of which every value is its own node."""
_LARGEST_INT = 1 << 256


def is_json(value: Any) -> bool:
    kind = type(value)
    if kind is int:
        return bool(abs(value) < _LARGEST_INT)
    return kind in AS_IS or (kind is float and math.isfinite(value))


def are_json_ints(values: Sequence[Any]) -> bool:
    """Whether all values are integers that are stored as they are, like an optimizer's parameter numbers."""
    return {*map(type, values)} == {int} and min(values) > -_LARGEST_INT and max(values) < _LARGEST_INT


@cache
def plain_tensor_node(index: int) -> Node:
    """Returns a cached node, since a new tuple per tensor would trigger garbage collection in every save."""
    return "tensor", index


def tensor_node(tensor: Tensor, index: int) -> Node:
    if type(tensor) is not Tensor and isinstance(tensor, Parameter):
        return "parameter", index, tensor.requires_grad
    return "trainable" if tensor.requires_grad and tensor.is_leaf else "tensor", index
