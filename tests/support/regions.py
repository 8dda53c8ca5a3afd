"""Random divisions of a tensor into the regions of Shards."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tierctl


class Division(NamedTuple):
    """For each rank, its regions as (start, size). A pair of numbers is a range of the flattened tensor."""

    by_rank: tuple
    omits_empty: bool = False
    """Whether a rank without a region leaves the key out of its state."""


def examples(strategy, count):
    """Starting ranks takes far longer than an example does, so all go into one checkpoint."""
    found = []

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(example):
        found.append(example)

    collect()
    return found


@st.composite
def _boxes(draw, start, size, depth):
    axes = [axis for axis, extent in enumerate(size) if extent > 1]
    if not (axes and depth and draw(st.integers(0, 3))):
        return [(start, size)]
    axis = draw(st.sampled_from(axes))
    cut = draw(st.integers(1, size[axis] - 1))

    def at(numbers, value):
        return (*numbers[:axis], value, *numbers[axis + 1 :])

    lower = draw(_boxes(start, at(size, cut), depth - 1))
    return lower + draw(_boxes(at(start, start[axis] + cut), at(size, size[axis] - cut), depth - 1))


@st.composite
def divisions(draw, shape, ranks):
    """Boxes or flat ranges that cover the shape, each held by one or more of the ranks."""
    if draw(st.booleans()):
        regions = draw(_boxes((0,) * len(shape), shape, 3))
    else:
        cuts = sorted(draw(st.lists(st.integers(0, math.prod(shape)), max_size=4)))
        regions = [(start, stop - start) for start, stop in pairwise([0, *cuts, math.prod(shape)])]
    holders = [draw(st.sets(st.integers(0, ranks - 1), min_size=1)) for _ in regions]
    by_rank = ([r for r, held in zip(regions, holders, strict=True) if rank in held] for rank in range(ranks))
    return Division(tuple(map(tuple, by_rank)), draw(st.booleans()))


def values_in(whole, region):
    start, size = region
    if isinstance(start, int):
        return whole.reshape(-1)[start : start + size]
    return whole[tuple(slice(first, first + extent) for first, extent in zip(start, size, strict=True))]


def shard_of(whole, regions):
    """Copies these regions of `whole` into a Shard."""
    shards = [tierctl.Shard.empty(whole.shape, whole.dtype)]
    for region in regions:
        local = values_in(whole, region).clone(memory_format=torch.contiguous_format)
        make = tierctl.Shard.flat if isinstance(region[0], int) else tierctl.Shard
        shards.append(make(local, whole.shape, region[0]))
    return tierctl.Shard.join(shards[1:] or shards)
