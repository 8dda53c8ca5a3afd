"""Rectangular regions of a tensor, and how work on equal tensors is spread over their replicas."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Box(NamedTuple):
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
        """The index of this region in a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, outer.start, strict=True))

    def offset_in(self, outer: "Box") -> int:
        """In elements, counted in row-major order."""
        offset = 0
        for first, origin, extent in zip(self.start, *outer, strict=True):
            offset = offset * extent + first - origin
        return offset

    def stretch_in(self, outer: "Box") -> "Box":
        """The smallest region around this one whose elements lie in a row in `outer`."""
        lead = next((axis for axis, extent in enumerate(self.size) if extent != 1), len(self.size)) + 1
        return Box((*self.start[:lead], *outer.start[lead:]), (*self.size[:lead], *outer.size[lead:]))


def spread(sizes: Sequence[int], count: int) -> list[int]:
    """For each item, which of `count` replicas takes it: runs of about equal bytes, which read well."""
    total = sum(sizes) or 1
    ends = zip(accumulate(sizes), sizes, strict=True)
    return [min(count - 1, (end - size // 2) * count // (total + 1)) for end, size in ends]
