"""The dtypes, shapes, strides and devices of a state's tensors, which are read again only if they change."""

import torch
from torch import Tensor

from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.tensor_guard import TensorGuard

_COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})


class TensorForms:
    """Each list has one item for each tensor. Nothing here references a tensor."""

    def __init__(self, flat: FlatState) -> None:
        tensors = flat.tensors
        self.dicts = flat.dicts
        self._guard = TensorGuard(_outside_dicts(flat))
        self.devices = gpu.accelerators.devices_of(tensors)
        self.dtypes, self.shapes = [t.dtype for t in tensors], [t.shape for t in tensors]
        self.strides = list(map(Tensor.stride, tensors))
        has_conj = not _COMPLEX.isdisjoint(self.dtypes) and any(map(Tensor.is_conj, tensors))
        self.has_bits = has_conj or any(map(Tensor.is_neg, tensors))
        """Whether any tensor has the conj or the neg bit."""

    def fit(self, flat: FlatState) -> bool:
        """Whether they describe this state too. Flattening has checked the tensors of the dicts it reused."""
        return flat.dicts == self.dicts and self._guard.fits(_outside_dicts(flat))


def _outside_dicts(flat: FlatState) -> list[Tensor]:
    outside, end = [], 0
    for first, count in sorted((place[-1], len(each.paths)) for place, each in flat.dicts.items()):
        outside += flat.tensors[end:first]
        end = max(end, first + count)
    return outside + flat.tensors[end:]
