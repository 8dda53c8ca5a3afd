"""What an export writes, and how its tensors are read and cast a few at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tierctl.engine.operations.export.leaves import Leaf
from tierctl.engine.operations.export.source import Source
from tierctl.engine.state.flatten.converters import dtype_name
from tierctl.engine.state.snapshot.file_layout import Stored
from tierctl.errors import Refused

_SMALLEST_BATCH = 32 << 20
"""Each batch reads whole chunks from each part, so much smaller ones would read a lot twice."""
_SLAB = 1 << 20
"""In elements."""


class Item(NamedTuple):
    """One tensor under one name."""

    name: str
    leaf: Leaf
    stored: Stored
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.stored.shape) * self.dtype.itemsize


def runs(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Cuts a list into runs of at most `limit` bytes. A larger item is a run of its own."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total + size > limit and index > start:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def batches(items: Sequence[Item]) -> list[Sequence[Item]]:
    """Each needs no more memory than the largest tensor does."""
    sizes = [max(item.size, item.stored.size) for item in items]
    return [items[run] for run in runs(sizes, max([_SMALLEST_BATCH, *sizes]))]


def fetch(source: Source, batch: Sequence[Item]) -> list[Tensor]:
    tensors = source.tensors([item.stored for item in batch])
    for index, item in enumerate(batch):
        if item.dtype != item.stored.dtype:
            _require_range(tensors[index], item)
            tensors[index] = tensors[index].to(item.dtype)
    return tensors


def _require_range(tensor: Tensor, item: Item) -> None:
    """Infinities and NaNs that were saved pass, where the dtype has them."""
    most = torch.finfo(item.dtype).max
    if torch.finfo(tensor.dtype).max <= most or not tensor.numel():
        return
    has_infinity = torch.tensor(math.inf).to(item.dtype).item() == math.inf
    for slab in tensor.view(-1).split(_SLAB):
        magnitudes = (slab.float() if slab.itemsize == 1 else slab).abs()
        largest = magnitudes.nan_to_num_(nan=0, posinf=0 if has_infinity else math.inf).max().item()
        if largest > most:
            raise Refused(
                f"{item.name} has a value of magnitude {largest:.6g}, and {dtype_name(item.dtype)} ends at "
                f"{most:.6g}; choose a --dtype with more range, or none"
            )
