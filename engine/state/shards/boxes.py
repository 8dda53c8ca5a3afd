"""Rectangular regions of a tensor, and an even division of work among replicas."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple


class Box(NamedTuple):
    """A rectangular region of a tensor: its first index and its extent along each axis."""

    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: "Box") -> "Box":
        start = tuple(map(max, self.start, other.start))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        return Box(start, tuple(max(0, end - first) for first, end in zip(start, ends, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Returns the slices that select this region from a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, outer.start, strict=True))

    def offset_in(self, outer: "Box") -> int:
        """Returns how many elements of `outer` precede this region, in row-major order."""
        offset = 0
        for first, origin, extent in zip(self.start, *outer, strict=True):
            offset = offset * extent + first - origin
        return offset

    def contiguous_in(self, outer: "Box") -> "Box":
        """Returns the smallest region around this one whose elements are consecutive in `outer`."""
        lead = next((axis for axis, extent in enumerate(self.size) if extent != 1), len(self.size)) + 1
        return Box((*self.start[:lead], *outer.start[lead:]), (*self.size[:lead], *outer.size[lead:]))


@lru_cache(maxsize=1 << 14)
def boxes_of(region: Box, shape: tuple[int, ...]) -> tuple[Box, ...]:
    """Returns the boxes of a Shard's region, in the order of their elements. An empty region has none.

    A region with one axis is a range of the flattened tensor.
    """
    if len(region.start) != 1:
        return (region,) if region.volume else ()
    return tuple(_split_range(region.start[0], region.start[0] + region.size[0], shape))


def _split_range(start: int, stop: int, shape: tuple[int, ...]) -> list[Box]:
    """Splits a flat range into the end of one row, some whole rows, and the start of another row."""
    if start >= stop or not shape:
        return [Box((), ())] * (start < stop)
    row = math.prod(shape[1:])
    (first, head), (last, tail) = divmod(start, row), divmod(stop, row)

    def within(index: int, begin: int, end: int) -> list[Box]:
        return [Box((index, *box.start), (1, *box.size)) for box in _split_range(begin, end, shape[1:])]

    if first == last:
        return within(first, head, tail)
    whole = first + bool(head)
    rows = [Box((whole, *[0] * len(shape[1:])), (last - whole, *shape[1:]))] * (last > whole)
    return [*(within(first, head, row) if head else ()), *rows, *within(last, 0, tail)]


def split_evenly(sizes: Sequence[int], count: int) -> list[int]:
    """Assigns each item to one of `count` replicas, and returns the replica's index for each.

    Every replica gets about the same number of bytes. Its items are consecutive, which makes them fast to
    read.
    """
    total = sum(sizes) or 1
    ends = zip(accumulate(sizes), sizes, strict=True)
    return [min(count - 1, (end - size // 2) * count // (total + 1)) for end, size in ends]
