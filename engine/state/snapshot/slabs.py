"""Cuts tensors of any strides into slabs that torch copies with little scratch memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SLAB = 16 << 20
"""torch copies at most this much at a time, which bounds its scratch memory on a GPU. Slabs end at
multiples of this in the file, as do the pinned blocks of an arena, of which no copy may span two."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def are_flat(tensors: Sequence[Tensor]) -> NDArray[np.bool_]:
    """For each, whether its memory is its values, in order."""
    contiguous, negated, conjugated = (
        np.fromiter(map(test, tensors), bool, len(tensors))
        for test in (Tensor.is_contiguous, Tensor.is_neg, Tensor.is_conj)
    )
    flat: NDArray[np.bool_] = contiguous & ~(negated | conjugated)
    return flat


def views_with_places(tensor: Tensor, start: int, memory: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the tensor, each with its place in `memory`, which stands for its bytes from `start` on."""
    tensor, width, cursor = tensor.detach(), tensor.element_size(), 0
    if not (tensor.is_conj() or tensor.is_neg()):  # Many dtypes have no copy of their own.
        tensor = tensor.view(_INTEGERS.get(width, tensor.dtype))
    for view in _views(tensor, start // width, (start + len(memory)) // width):
        yield view, memory[cursor : cursor + view.nbytes].view(view.dtype).view(view.shape)
        cursor += view.nbytes


def byte_slabs(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor's bytes in row-major order, on its own device. All but the last have the size SLAB."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        if tensor.numel():
            yield from tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).split(SLAB)
        return
    for start in range(0, tensor.nbytes, SLAB):
        slab = torch.empty(min(SLAB, tensor.nbytes - start), dtype=torch.uint8, device=tensor.device)
        for view, place in views_with_places(tensor, start, slab):
            place.copy_(view)
        yield slab


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that together are the elements from `start` to `stop`, counted in row-major order."""
    if start == stop:
        return
    if stop - start == tensor.numel():
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    first_whole, end_whole = -(-start // row), stop // row
    if first_whole > end_whole:
        yield from _views(tensor[end_whole], start % row, stop % row)
        return
    if start % row:
        yield from _views(tensor[first_whole - 1], start % row, row)
    if first_whole < end_whole:
        yield tensor[first_whole:end_whole]
    if stop % row:
        yield from _views(tensor[end_whole], 0, stop % row)
