"""Cuts tensors of any strides into slices that torch can copy with little scratch memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

SLICE_BYTES = 16 << 20
"""The maximum number of bytes that torch copies at a time, which bounds its scratch memory on a GPU.

Slices end at multiples of this size in the file. An arena's pinned blocks also end at such multiples, and no
copy may span two blocks.
"""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def pair_views(tensor: Tensor, start: int, memory: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields views of `tensor`, each with the view of `memory` that corresponds to it.

    `memory` is a buffer for the tensor's bytes in row-major order, from byte `start` on.
    """
    tensor = tensor.detach()
    width, cursor = tensor.element_size(), 0
    if not (tensor.is_conj() or tensor.is_neg()):  # Many dtypes have no copy kernel, so copy integers.
        tensor = tensor.view(_INTEGERS.get(width, tensor.dtype))
    for view in _views(tensor, start // width, (start + len(memory)) // width):
        yield view, memory[cursor : cursor + view.nbytes].view(view.dtype).view(view.shape)
        cursor += view.nbytes


def byte_slices(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor's bytes in row-major order, on its device.

    Every slice but the last is SLICE_BYTES long.
    """
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        if tensor.numel():
            yield from tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).split(SLICE_BYTES)
        return
    for start in range(0, tensor.nbytes, SLICE_BYTES):
        buffer = torch.empty(min(SLICE_BYTES, tensor.nbytes - start), dtype=torch.uint8, device=tensor.device)
        for view, target in pair_views(tensor, start, buffer):
            target.copy_(view)
        yield buffer


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Yields views that together cover the elements from `start` to `stop`, in row-major order."""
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
