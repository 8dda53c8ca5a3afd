"""Samples the values of tensors, to detect writes that change no version counter."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tierctl._native import Segments
from tierctl.engine.state.snapshot.copy_plan import Mask, Numbers

CallOnDevices = Callable[[Callable[[], object]], None]
"""Runs a function that waits for accelerators, with a timeout."""

_SAMPLES = 5
"""The number of samples of a tensor on the host: at its start, at its end, and evenly between."""
_WIDTH = 16
"""The bytes in each of those samples."""
_DEVICE_SAMPLES = 16
"""About how many elements are sampled from a tensor on an accelerator, where extra samples cost no time."""


class Samples:
    """A few values of each contiguous tensor, which reveal writes that torch's version counters miss.

    The tensors' memory must stay alive for as long as this object is used.
    """

    def __init__(self, tensors: Sequence[Tensor], addresses: Numbers, sizes: Numbers, on_host: Mask) -> None:
        self._on_host = np.flatnonzero(on_host & (sizes > 0))
        self._segments = _sample_segments(addresses[self._on_host].tobytes(), sizes[self._on_host].tobytes())

        self._views: dict[object, dict[int, Tensor]] = defaultdict(dict)
        for index in np.flatnonzero(~on_host & (sizes > 0)).tolist():
            tensor = tensors[index].detach()
            tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
            count = min(tensor.numel(), _DEVICE_SAMPLES)
            step = max(1, (tensor.numel() - 1) // max(1, count - 1))
            self._views[tensor.device, tensor.dtype][index] = tensor.as_strided((count,), (step,))
        self._host_values = self._read_host()
        self._device_values = self._read_devices()

    def first_changed(self, call_on_devices: CallOnDevices) -> int | None:
        """Returns the index of a tensor whose samples have changed."""
        for row in np.flatnonzero((self._read_host() != self._host_values).any(axis=1))[:1]:
            return int(self._on_host[row])
        changed: list[int] = []
        if self._views:
            call_on_devices(lambda: changed.extend(self._changed_on_devices()))
        return changed[0] if changed else None

    def _changed_on_devices(self) -> Iterator[int]:
        samples = zip(self._views.values(), self._device_values, self._read_devices(), strict=True)
        for views, then, now in samples:
            if not torch.equal(then, now):
                pieces = (then != now).cpu().split([view.nbytes for view in views.values()])
                yield from (index for index, piece in zip(views, pieces, strict=True) if piece.any())

    def _read_host(self) -> np.ndarray[tuple[int, int], np.dtype[np.uint8]]:
        values = np.zeros((len(self._on_host), _SAMPLES * _WIDTH), np.uint8)
        if values.size:
            self._segments.gather(values, 0, checksum=False, threads=0).wait(0)
        return values

    def _read_devices(self) -> list[Tensor]:
        """Queues reads of the samples on the current streams.

        It reads bytes, since a NaN differs from itself.
        """
        return [torch.cat(list(views.values())).view(torch.uint8) for views in self._views.values()]


@lru_cache(maxsize=1)
def _sample_segments(addresses: bytes, sizes: bytes) -> Segments:
    """Returns the ranges to sample in tensors with these addresses and sizes.

    The result is cached, since they rarely change between saves.
    """
    starts, lengths = (np.frombuffer(numbers, np.int64)[:, None] for numbers in (addresses, sizes))
    widths = np.minimum(lengths, _WIDTH)
    rows = np.zeros((len(starts), _SAMPLES, 4), np.int64)
    rows[..., 0] = starts + (lengths - widths) * np.arange(_SAMPLES) // (_SAMPLES - 1)
    rows[..., 1] = np.arange(rows[..., 1].size).reshape(-1, _SAMPLES) * _WIDTH
    rows[..., 2] = widths
    return Segments(rows, [], None)
