"""Proves in one call that a list of tensors is like an earlier one, so that work on that can be reused."""

from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

_is_nested = attrgetter("is_nested")


class TensorGuard:
    """Remembers everything about some dense tensors, except their memory and values.

    That is each one's class, layout, device, dtype, shape, strides, `requires_grad`, and conj and neg bits.
    It is the check with which torch.compile decides to reuse a graph. It keeps no tensor alive.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        firsts: dict[int, int] = {}
        pairs = ((index, firsts.setdefault(id(tensor), index)) for index, tensor in enumerate(tensors))
        self._repeats = [(index, first) for index, first in pairs if index != first]
        """The index of each object that is listed again, as a tied parameter is, and its first index."""
        self._count = len(tensors)
        self._guards = TensorGuards(*self._once(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        # torch would abort the process on a nested tensor, which has no strides.
        if len(tensors) != self._count or any(map(_is_nested, tensors)):
            return False
        are_tied = all(tensors[index] is tensors[first] for index, first in self._repeats)
        return are_tied and bool(self._guards.check(*self._once(tensors)))

    def _once(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Leaves out the repeated objects, which fail torch's check."""
        once = list(tensors)
        for index, _ in reversed(self._repeats):
            del once[index]
        return once
