"""Reads a few values of each tensor, to see writes that torch's version counters miss."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tierctl._native import Segments
from tierctl.engine.state.snapshot.tensor_copy import Mask, Numbers

_PLACES = 5
"""In each tensor: its start, its end, and evenly between."""
_WIDTH = 16
"""The bytes that are read at each place of a tensor on the host."""
_ON_DEVICE = 16
"""About how many elements are read of a tensor on an accelerator, where more cost no more."""


class Samples:
    """The values at some places of contiguous tensors, as of construction. Their memory must stay alive."""

    def __init__(self, tensors: Sequence[Tensor], addresses: Numbers, sizes: Numbers, on_host: Mask) -> None:
        self._on_host = np.flatnonzero(on_host & (sizes > 0))
        self._segments = _places_in(addresses[self._on_host].tobytes(), sizes[self._on_host].tobytes())

        self._views: dict[object, dict[int, Tensor]] = defaultdict(dict)
        for index in np.flatnonzero(~on_host & (sizes > 0)).tolist():
            tensor = tensors[index].detach()
            tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            count = min(tensor.numel(), _ON_DEVICE)
            step = max(1, (tensor.numel() - 1) // max(1, count - 1))
            self._views[tensor.device, tensor.dtype][index] = tensor.as_strided((count,), (step,))
        self._then = self._read_host()
        self._then_on_devices = self._read_devices()

    def first_changed(self, synchronize: Callable[[], None]) -> int | None:
        """The index of a tensor with another value at one of its places. `synchronize` has a timeout."""
        for row in np.flatnonzero((self._read_host() != self._then).any(axis=1))[:1]:
            return int(self._on_host[row])
        if on_devices := self._read_devices():
            synchronize()
        for views, then, now in zip(self._views.values(), self._then_on_devices, on_devices, strict=True):
            if not torch.equal(then, now):
                pieces = (then != now).cpu().split([view.nbytes for view in views.values()])
                return next(index for index, piece in zip(views, pieces, strict=True) if piece.any())
        return None

    def _read_host(self) -> np.ndarray[tuple[int, int], np.dtype[np.uint8]]:
        values = np.zeros((len(self._on_host), _PLACES * _WIDTH), np.uint8)
        if values.size:
            self._segments.gather(values, 0, checksum=False, threads=0).wait(0)
        return values

    def _read_devices(self) -> list[Tensor]:
        """As bytes, since a NaN is not equal to itself. It only queues work on the current streams."""
        return [torch.cat(list(views.values())).view(torch.uint8) for views in self._views.values()]


@lru_cache(maxsize=1)
def _places_in(addresses: bytes, sizes: bytes) -> Segments:
    """The places to read in the tensors with these addresses and sizes, which rarely change between saves."""
    starts, lengths = (np.frombuffer(numbers, np.int64)[:, None] for numbers in (addresses, sizes))
    widths = np.minimum(lengths, _WIDTH)
    rows = np.zeros((len(starts), _PLACES, 4), np.int64)
    rows[..., 0] = starts + (lengths - widths) * np.arange(_PLACES) // (_PLACES - 1)
    rows[..., 1] = np.arange(rows[..., 1].size).reshape(-1, _PLACES) * _WIDTH
    rows[..., 2] = widths
    return Segments(rows, [], None)
