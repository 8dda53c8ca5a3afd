"""The dtypes, shapes, strides and devices of a state's tensors, which are read again only if they change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten.tensor_guard import TensorGuard

_COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})


class TensorForms:
    """Each list has one item for each tensor. Nothing here references a tensor."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.guard = TensorGuard(tensors)
        self.devices = gpu.accelerators.devices_of(tensors)
        self.dtypes, self.shapes = [t.dtype for t in tensors], [t.shape for t in tensors]
        self.strides = list(map(Tensor.stride, tensors))
        has_conj = not _COMPLEX.isdisjoint(self.dtypes) and any(map(Tensor.is_conj, tensors))
        self.has_bits = has_conj or any(map(Tensor.is_neg, tensors))
        """Whether any tensor has the conj or the neg bit."""
