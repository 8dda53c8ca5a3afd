"""Checks that the ranks' Shards cover their tensors exactly, and finds the regions that are replicas."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.state.shards.boxes import Box, boxes_of
from tierctl.errors import Unsupported
from tierctl.tiers.util.gc_pause import collector_paused

_ONLY_NUMBERS = str.maketrans("[](),", "     ")


class ShardForm(NamedTuple):
    """A Shard without its values, as the ranks exchange it."""

    dtype: str
    shape: tuple[int, ...]
    may_differ: bool
    regions: tuple[Box, ...]
    trainable: bool


ShardLayout = dict[str, ShardForm]
"""The Shards of one rank, by path."""


class _Tensor(NamedTuple):
    """A `ShardForm` without its regions."""

    dtype: str
    shape: Sequence[int]
    may_differ: bool
    trainable: bool

    @property
    def is_buffer(self) -> bool:
        """Whether each replica is stored. A lazy snapshot could not compare them before the next forward."""
        return self.may_differ and not self.trainable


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
    """Returns JSON for `assign`: the regions of each distinct form, and the paths.

    The regions are one text for each form, so that rank 0 creates few objects for a rank. The paths have the
    rest of each form, and the index of each path's form. Most ranks have the same ones.
    """
    forms = {form: index for index, form in enumerate(dict.fromkeys(layout.values()))}
    regions = [";".join(region_key(r, form.shape) for r in form.regions if r.volume) for form in forms]
    tensors = [_Tensor(form.dtype, form.shape, form.may_differ, form.trainable) for form in forms]
    return [regions, [tensors, {path: forms[form] for path, form in layout.items()}]]


@collector_paused()
def assign(layouts: Sequence[tuple[list[int], list[Any]]]) -> Assignment:
    """Checks the distinct layouts, each given with the ranks that have it. Raises `Unsupported`.

    In place of its paths, a layout may have the number of an earlier layout with the same paths.
    """
    alike: dict[int, list[tuple[list[int], list[str]]]] = defaultdict(list)
    for number, (ranks, (regions, paths)) in enumerate(layouts):
        alike[paths if isinstance(paths, int) else number].append((ranks, regions))
    holders: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for first in alike:
        _, (_, (_, indices)) = layouts[first]
        for path, form in indices.items():
            holders[path].append((first, form))
    distributions: dict[str, int] = {}
    numbers: dict[object, int] = {}
    groups: dict[tuple[int, ...], int] = {}
    replicas = []
    for path, found in holders.items():
        if (key := tuple(found)) not in numbers:
            numbers[key] = len(numbers)
            views = [(layouts[first][0], _Tensor(*layouts[first][1][1][0][form])) for first, form in found]
            shape = _agreed_shape(path, views)
            held = ((ranks, regions[form]) for first, form in found for ranks, regions in alike[first])
            by_region = _ranks_by_region(path, shape, held)
            _require_exact_cover(path, shape, by_region)
            if all(tensor.is_buffer for _, tensor in views):
                by_region = {}
            shared = {region: tuple(sorted(ranks)) for region, ranks in by_region.items() if len(ranks) > 1}
            replicas.append({region: groups.setdefault(r, len(groups)) for region, r in shared.items()})
        distributions[path] = numbers[key]
    return Assignment(distributions, replicas, list(map(list, groups)))


def guess_assignment(layout: ShardLayout, rank_count: int) -> Assignment:
    """Assumes that all ranks have the tensors that this rank holds whole. It serves to estimate a size."""
    replicas = [{region_key(Box.whole(form.shape), form.shape): 0} for form in layout.values()]
    return Assignment({path: n for n, path in enumerate(layout)}, replicas, [list(range(rank_count))])


def _agreed_shape(path: str, views: Sequence[tuple[list[int], _Tensor]]) -> Sequence[int]:
    """Returns a tensor's shape, after checking that the ranks describe the tensor alike."""
    first_ranks, first = views[0]
    for ranks, tensor in views:
        if (tensor.dtype, list(tensor.shape)) != (first.dtype, list(first.shape)):
            raise Unsupported(
                f"{path} cannot be saved: it is {first.dtype} {list(first.shape)} on "
                f"{name_ranks(first_ranks)}, but {tensor.dtype} {list(tensor.shape)} on {name_ranks(ranks)}"
            )
        if tensor.may_differ != first.may_differ:
            raise Unsupported(f"{path} cannot be saved: only some of its Shards have may_differ=True")
    return first.shape


def _ranks_by_region(
    path: str, shape: Sequence[int], held: Iterable[tuple[list[int], str]]
) -> dict[str, list[int]]:
    """Returns the ranks of each `region_key`. Raises if a rank has a region twice."""
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for ranks, regions in held:
        for key in regions.split(";") if regions else ():
            if (earlier := ranks_of[key]) and earlier[-1] == ranks[-1]:
                raise _overlap(path, ranks, _boxes_in(key, shape)[0][0].tolist() if shape else ())
            earlier += ranks
    return ranks_of


def _boxes_in(keys: str, shape: Sequence[int]) -> tuple[Any, Any]:
    """Parses `region_key`s of a tensor with axes. Returns arrays with each box's start, and with its stop."""
    numbers = np.fromstring(keys.translate(_ONLY_NUMBERS), np.int64, sep=" ")
    starts, sizes = numbers.reshape(-1, 2, len(shape)).swapaxes(0, 1)
    return starts, starts + sizes


def _require_exact_cover(path: str, shape: Sequence[int], ranks_of: Mapping[str, list[int]]) -> None:
    """Raises unless each element is in exactly one of the regions."""
    wrong: tuple[list[int], int] | None
    if not shape or not math.prod(shape):  # There is at most one region, the whole.
        wrong = ([], 0) if math.prod(shape) and not ranks_of else None
    else:
        wrong = _first_not_held_once(*_boxes_in("".join(ranks_of), shape), shape)
    if not wrong:
        return
    element, count = wrong
    if not count:
        raise Unsupported(
            f"{path} cannot be saved: no rank's Shard has the element {element} of its {list(shape)}; "
            "check the offsets, and that every rank saves it under the same path"
        )

    def has_element(key: str) -> bool:
        starts, stops = _boxes_in(key, shape)
        return bool(((starts <= element) & (stops > element)).all(1).any())

    raise _overlap(path, {ranks[0] for key, ranks in ranks_of.items() if has_element(key)}, element)


def _first_not_held_once(starts: Any, stops: Any, shape: Sequence[int]) -> tuple[list[int], int] | None:
    """Returns the first element that is not in exactly one box, and the number of boxes that hold it.

    Each box adds 1 or -1 at each of its corners, so that the sum over all corners at or before an element is
    the number of boxes that hold it. A -1 at the origin then makes every corner's total 0 if the cover is
    exact. Unlike a comparison of all pairs, this takes only one sort.
    """
    corners, stops = np.vstack([starts, [0] * len(shape)]), np.vstack([stops, shape])
    signs = np.append(np.ones(len(starts), np.int64), -1)
    for axis, extent in enumerate(shape):
        inner = stops[:, axis] < extent
        far = corners[inner]
        far[:, axis] = stops[inner, axis]
        corners, stops = np.vstack([corners, far]), np.vstack([stops, stops[inner]])
        signs = np.append(signs, -signs[inner])
    order = np.lexsort(corners.T[::-1])
    corners = corners[order]
    firsts = np.flatnonzero(np.append(True, (corners[1:] != corners[:-1]).any(1)))
    totals = np.add.reduceat(signs[order], firsts)
    if not len(wrong := np.flatnonzero(totals)):
        return None
    return corners[firsts[wrong[0]]].tolist(), 1 + int(totals[wrong[0]])


def _overlap(path: str, ranks: Collection[int], element: Sequence[int]) -> Unsupported:
    return Unsupported(
        f"{path} cannot be saved: Shards of {name_ranks(ranks)} overlap at its element {list(element)}; "
        "regions must be either disjoint or equal"
    )
