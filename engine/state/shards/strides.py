"""Computes dense strides for a shape."""

import math
from collections.abc import Sequence

from tierctl.tiers.format.record import are_dense_strides


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_for(shape: Sequence[int], saved: Sequence[int]) -> tuple[int, ...]:
    """Returns dense strides for `shape` with the same axis order as the `saved` strides.

    The saved strides may belong to a shard of another shape. If none were saved, the result is row-major.
    """
    if not saved or len(saved) != len(shape):
        return row_major_strides(shape)
    if are_dense_strides(shape, saved):
        return tuple(saved)
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (saved[axis], -axis)):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)
