"""Checks that the ranks' Shards cover their tensors exactly, and finds the regions that are replicas."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.state.shards.boxes import Box, boxes_of
from tierctl.errors import Unsupported


class ShardForm(NamedTuple):
    """A Shard without its values, as the ranks exchange it."""

    dtype: str
    shape: tuple[int, ...]
    may_differ: bool
    regions: tuple[Box, ...]
    trainable: bool

    @property
    def is_buffer(self) -> bool:
        """Whether each replica is stored. A lazy snapshot could not compare them before the next forward."""
        return self.may_differ and not self.trainable


ShardLayout = dict[str, ShardForm]
"""The Shards of one rank, by path."""


class Assignment(NamedTuple):
    """How the Shards of all ranks are distributed. Its fields are JSON, and it is the same on every rank.

    Tensors that are distributed alike share a number, so its size is not the product of ranks and tensors.
    """

    distributions: dict[str, int]
    """The number of each path's distribution."""
    replicas: list[dict[str, int]]
    """For each distribution: the index in `groups` of each region that has replicas, by `region_key`."""
    groups: list[list[int]]
    """The ranks of each group of replicas."""


def region_key(region: Box, shape: tuple[int, ...]) -> str:
    """Returns a text that is equal for equal regions, even if one is a box and the other a flat range."""
    return repr([tuple(box) for box in boxes_of(region, shape)])


def encode_layout(layout: ShardLayout) -> list[Any]:
    """Returns JSON for `assign`: the distinct forms, and the index of each path's form."""
    forms = {form: index for index, form in enumerate(dict.fromkeys(layout.values()))}
    return [list(forms), {path: forms[form] for path, form in layout.items()}]


def assign(layouts: Sequence[tuple[list[int], list[Any]]]) -> Assignment:
    """Checks the distinct layouts, each given with the ranks that have it. Raises `Unsupported`.

    In place of its paths, a layout may have the number of an earlier layout with the same paths and indices.
    """
    alike: dict[int, list[int]] = defaultdict(list)
    for number, (_, (_, paths)) in enumerate(layouts):
        alike[paths if isinstance(paths, int) else number].append(number)
    holders: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for first in alike:
        for path, form in layouts[first][1][1].items():
            holders[path].append((first, form))
    distributions: dict[str, int] = {}
    numbers: dict[object, int] = {}
    groups: dict[tuple[int, ...], int] = {}
    replicas = []
    for path, found in holders.items():
        if (key := tuple(found)) not in numbers:
            numbers[key] = len(numbers)
            held = sorted((number, form) for first, form in found for number in alike[first])
            forms = [(layouts[n][0], ShardForm(*layouts[n][1][0][form])) for n, form in held]
            by_region = _checked_regions(path, forms)
            if all(form.is_buffer for _, form in forms):
                by_region = {}
            shared = {region: tuple(sorted(ranks)) for region, ranks in by_region.items() if len(ranks) > 1}
            replicas.append({region: groups.setdefault(r, len(groups)) for region, r in shared.items()})
        distributions[path] = numbers[key]
    return Assignment(distributions, replicas, list(map(list, groups)))


def guess_assignment(layout: ShardLayout, rank_count: int) -> Assignment:
    """Assumes that all ranks have the tensors that this rank holds whole. It serves to estimate a size."""
    replicas = [{region_key(Box.whole(form.shape), form.shape): 0} for form in layout.values()]
    return Assignment({path: n for n, path in enumerate(layout)}, replicas, [list(range(rank_count))])


def _checked_regions(path: str, forms: Sequence[tuple[list[int], ShardForm]]) -> dict[str, list[int]]:
    """Returns the ranks of each region of one tensor, after checking that the regions cover it exactly."""
    first_ranks, (dtype, shape, may_differ, *_) = forms[0]
    shape = tuple(shape)
    ranks_of: dict[str, list[int]] = defaultdict(list)
    boxes: dict[str, Sequence[Box]] = {}
    for ranks, form in forms:
        if (form.dtype, tuple(form.shape)) != (dtype, shape):
            raise Unsupported(
                f"{path} cannot be saved: it is {dtype} {list(shape)} on {name_ranks(first_ranks)}, but "
                f"{form.dtype} {list(form.shape)} on {name_ranks(ranks)}"
            )
        if form.may_differ != may_differ:
            raise Unsupported(f"{path} cannot be saved: only some of its Shards have may_differ=True")
        for region in (Box(tuple(start), tuple(size)) for start, size in form.regions):
            if region.volume:
                key = region_key(region, shape)
                if not set(ranks).isdisjoint(ranks_of[key][-1:]):
                    raise _overlap(path, ranks, boxes[key][0].start)
                boxes[key] = boxes_of(region, shape)
                ranks_of[key] += ranks
    _require_exact_cover(path, shape, boxes, ranks_of)
    return ranks_of


def _require_exact_cover(
    path: str, shape: tuple[int, ...], boxes: Mapping[str, Sequence[Box]], ranks_of: Mapping[str, list[int]]
) -> None:
    """Raises unless each element is in exactly one box.

    Each box adds 1 or -1 at each of its corners, so that the sum over all corners at or before an element is
    the number of boxes that hold it. The cover is exact if only a 1 at the origin remains. Unlike a
    comparison of all pairs, this takes linear time.
    """
    corners = Counter({(0,) * len(shape): -1} if math.prod(shape) else {})
    for box in (box for each in boxes.values() for box in each):
        ends = [(a, a + n) if a + n < extent else (a,) for a, n, extent in zip(*box, shape, strict=True)]
        for corner in product(*ends):
            corners[corner] += (-1) ** sum(at != a for at, a in zip(corner, box.start, strict=True))
    element = min((corner for corner, count in corners.items() if count), default=None)
    if element is None:
        return
    if corners[element] < 0:
        raise Unsupported(
            f"{path} cannot be saved: no rank's Shard has the element {list(element)} of its {list(shape)}; "
            "check the offsets, and that every rank saves it under the same path"
        )
    point = Box(element, (1,) * len(shape))
    keys = [key for key, each in boxes.items() if any(box.overlap(point).volume for box in each)]
    raise _overlap(path, {ranks_of[key][0] for key in keys}, element)


def _overlap(path: str, ranks: Collection[int], element: Sequence[int]) -> Unsupported:
    return Unsupported(
        f"{path} cannot be saved: Shards of {name_ranks(ranks)} overlap at its element {list(element)}; "
        "regions must be either disjoint or equal"
    )
