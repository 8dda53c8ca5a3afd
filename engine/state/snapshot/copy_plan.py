"""Decides how each tensor is copied and checked: by the copy engine or by torch."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierctl.engine.state.devices import gpu
from tierctl.engine.state.snapshot.nonfinite import ALWAYS_FINITE, FORMATS

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]

UNSTAGED = -1
"""The offset of a tensor that is not in the file, and is read only for its digest."""
HOST, NOT_COPIED = 0, -1
"""Special values for the device in a row of `Segments`."""


class CopyPlan:
    """Describes how a list of tensors is copied to or from a file.

    The copy engine copies contiguous tensors on the host and on CUDA devices. torch copies the rest.

    A plan keeps neither the tensors nor their addresses, so it can be reused for other tensors with the same
    dtypes, shapes, strides, devices and neg and conj bits.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        devices: Sequence[torch.device | None],
        offsets: Numbers,
        *,
        counted: Mask | None = None,
        digested: Mask | None = None,
        timeout: float | None = None,
    ) -> None:
        """The arguments have one item per tensor: first those of the file, in order, then the UNSTAGED ones.

        `counted` selects the tensors whose NaNs and infinities are counted, and `digested` those that get a
        digest. `timeout` is in seconds without progress.
        """
        self.devices, self.offsets, self.timeout = devices, offsets, timeout
        self.sizes = np.array([tensor.nbytes for tensor in tensors], np.int64)
        self.accelerators = [device for device in dict.fromkeys(devices) if device is not None]
        self.engines = {d: e for d in self.accelerators if (e := gpu.accelerators.engine(d, timeout))}
        self.device_numbers = np.full(len(tensors), HOST)
        """Each tensor's device, as `Segments` numbers it."""
        if self.accelerators:
            numbers = {None: HOST} | {device: number for number, device in enumerate(self.engines, 1)}
            self.device_numbers[:] = [numbers.get(device, NOT_COPIED) for device in devices]
        self.on_host: Mask = self.device_numbers == HOST
        self.by_engine: Mask = _are_flat(tensors) & (self.device_numbers != NOT_COPIED)
        is_staged = offsets != UNSTAGED
        self.staged = slice(np.count_nonzero(is_staged))
        """Selects the tensors of the file."""
        self.by_torch = np.flatnonzero(~self.by_engine & is_staged & (self.sizes > 0))
        self.digested = np.zeros(len(tensors), bool) if digested is None else digested & (self.sizes > 0)
        self.has_digests = bool(self.digested.any())
        self.unstaged_on_host: Mask = self.digested & self.on_host & ~is_staged
        self.checks = self._checks(tensors, [] if counted is None else np.flatnonzero(counted).tolist())

    def _checks(self, tensors: Sequence[Tensor], counted: list[int]) -> NDArray[np.uint16] | None:
        """Returns the `checks` argument of `Segments`."""
        if not (counted or self.has_digests):
            return None
        checks = np.zeros((len(tensors), 4), np.uint16)
        if counted:
            dtypes = [tensors[index].dtype for index in counted]
            dtypes = dtypes[:1] if len(set(dtypes)) == 1 else dtypes  # One row is quicker to convert.
            checks[counted, :3] = [FORMATS.get(dtype, ALWAYS_FINITE) for dtype in dtypes]
        checks[:, 3] = self.digested & self.on_host
        return checks[self.staged]


def _are_flat(tensors: Sequence[Tensor]) -> Mask:
    """Returns, for each tensor, whether its memory holds exactly its values in row-major order."""
    tests = Tensor.is_contiguous, Tensor.is_neg, Tensor.is_conj
    contiguous, negated, conjugated = (np.fromiter(map(test, tensors), bool, len(tensors)) for test in tests)
    flat: Mask = contiguous & ~(negated | conjugated)
    return flat
