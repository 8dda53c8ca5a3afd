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
        self._count = len(tensors)
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these tensors are like the first ones. It may be False if one object is listed twice."""
        # torch would abort the process on a nested tensor, which has no strides.
        return (
            len(tensors) == self._count and not any(map(_is_nested, tensors)) and self._guards.check(*tensors)
        )
