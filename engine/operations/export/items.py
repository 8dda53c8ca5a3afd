"""The tensors of an export, and how they are read and cast in batches."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tierctl.engine.operations.export.leaves import Leaf
from tierctl.engine.operations.export.source import Source
from tierctl.engine.state.flatten.converters import dtype_name
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.errors import Refused

_MIN_BATCH_SIZE = 32 << 20
"""In bytes. A batch reads whole chunks from each part, so smaller batches would reread many chunks."""
_SLAB = 1 << 20
"""How many elements are checked for their range at a time."""


class Item(NamedTuple):
    """One tensor to export, with the name and the dtype that it gets."""

    name: str
    leaf: Leaf
    stored: StoredTensor
    dtype: torch.dtype
    file: str | None = None
    """The adapter's file that it belongs to, if any."""

    @property
    def size(self) -> int:
        return math.prod(self.stored.shape) * self.dtype.itemsize


def split_by_size(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Splits a list into slices of at most `limit` bytes. A larger item gets a slice of its own."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total + size > limit and index > start:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def batches(items: Sequence[Item]) -> list[Sequence[Item]]:
    """Splits the items into batches no larger than the largest tensor or `_MIN_BATCH_SIZE`."""
    sizes = [max(item.size, item.stored.size) for item in items]
    return [items[span] for span in split_by_size(sizes, max([_MIN_BATCH_SIZE, *sizes]))]


def fetch(source: Source, batch: Sequence[Item]) -> list[Tensor]:
    """Reads the tensors of a batch, and casts them."""
    tensors = source.tensors([item.stored for item in batch])
    for index, item in enumerate(batch):
        if item.dtype != item.stored.dtype:
            _require_range(tensors[index], item)
            tensors[index] = tensors[index].to(item.dtype)
    return tensors


def _require_range(tensor: Tensor, item: Item) -> None:
    """Refuses a cast that would overflow. NaNs are allowed, and so are infinities if the dtype has them."""
    limit = torch.finfo(item.dtype).max
    if torch.finfo(tensor.dtype).max <= limit or not tensor.numel():
        return
    has_infinity = torch.tensor(math.inf).to(item.dtype).item() == math.inf
    for slab in tensor.view(-1).split(_SLAB):
        magnitudes = (slab.float() if slab.itemsize == 1 else slab).abs()
        largest = magnitudes.nan_to_num_(nan=0, posinf=0 if has_infinity else math.inf).max().item()
        if largest > limit:
            raise Refused(
                f"{item.name} has a value of magnitude {largest:.6g}, and {dtype_name(item.dtype)} ends at "
                f"{limit:.6g}; choose a --dtype with more range, or none"
            )
