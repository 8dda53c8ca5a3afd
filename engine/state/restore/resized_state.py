"""Finds the new shape of a resized parameter's optimizer state, and its value where it has grown."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tierctl.engine.state.flatten.tree import MAPPINGS, TENSORS, Node, is_plain, tag_of
from tierctl.engine.state.snapshot.file_layout import StoredTensor

_Shape = tuple[int, ...]

_SETTINGS = {"sum": "initial_accumulator_value", "step_size": "lr"}
"""The state of Adagrad and of Rprop, which starts at this setting of the parameter's group."""
_COPIES = ("ax", "z", "p0", "x0", "master", "slow", "param", "params")
"""Words in the names of state that holds weights: an average, a starting point or a master copy."""


def resized_shapes(
    entry: Node, table: Sequence[StoredTensor], old: _Shape, new: _Shape
) -> dict[Any, _Shape] | None:
    """Returns the new shape of each tensor in one parameter's saved state, or None if some has none.

    Each tensor must be a scalar, or have a value for each element, each row or each column.
    """
    if tag_of(entry) not in MAPPINGS or len(old) != len(new):
        return None
    shapes = {}
    for key, node in zip(entry[1], entry[2], strict=True):
        if is_plain(node):
            continue
        shape = _resized(str(key), table[node[1]].shape, old, new) if tag_of(node) in TENSORS else None
        if shape is None:
            return None
        shapes[key] = shape
    return shapes


def neutral_value(key: object, parameter: Tensor, group: Mapping[str, Any]) -> Tensor | float:
    """Returns what a new optimizer has in that entry of the parameter's state. `group` is the live one."""
    if (setting := _SETTINGS.get(str(key), "")) in group:
        return float(group[setting])
    return 0 if {*str(key).split("_")}.isdisjoint(_COPIES) else parameter


def _resized(key: str, shape: _Shape, old: _Shape, new: _Shape) -> _Shape | None:
    words = key.split("_")
    if "row" in words or "col" in words:  # Adafactor averages over one of the last two axes, and may keep it.
        axis = len(old) - (1 if "row" in words else 2)
        for reduced in ((), (1,)):
            if shape == (*old[:axis], *reduced, *old[axis + 1 :]):
                return (*new[:axis], *reduced, *new[axis + 1 :])
    if not shape or (key == "step" and shape == (1,)):
        return shape
    return new if shape == old else None
