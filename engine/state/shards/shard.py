"""`tierctl.Shard`, which describes the regions of a global tensor that one rank holds."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from tierctl.engine.state.shards.boxes import Box, boxes_of
from tierctl.errors import UsageError


class Shard:
    """A rank's region of a global tensor, for frameworks that do not use DTensor.

    The Shards at one path of the ranks' states must together cover the tensor. Ranks with the same region
    are replicas. A restore fills `local` in place, however the tensor was divided when it was saved.

    Args:
        local: This rank's values. If it has fewer axes than `global_shape`, its leading axes have extent 1.
        global_shape: The shape of the whole tensor.
        offset: The index of `local`'s first element in the whole tensor. The default is all zeros.
        trainable: Whether a NaN or an infinity in it means divergence. The default is `local.requires_grad`.
        may_differ: Whether its replicas may differ, like a module's buffers. At another layout, every rank
            then gets the values of the first replica. Unless it is trainable, each replica is stored.
        padded: Whether the saved tensor may have other extents, like an embedding whose padding depends on
            the number of ranks. A restore reads the overlap, and fills the rest with zeros.
    """

    __slots__ = ("global_shape", "locals", "may_differ", "padded", "regions", "trainable")

    def __init__(
        self,
        local: Tensor,
        global_shape: Sequence[int],
        offset: Sequence[int] | None = None,
        *,
        trainable: bool | None = None,
        may_differ: bool = False,
        padded: bool = False,
    ) -> None:
        shape = _checked(local, global_shape)
        start = (0,) * len(shape) if offset is None else _numbers(offset, "offset")
        size = (1,) * (len(shape) - local.ndim) + tuple(local.shape)
        if not local.numel():
            start = size = (0,)
        elif not len(shape) == len(start) == len(size) or any(
            map(operator.gt, map(operator.add, start, size), shape)
        ):
            raise UsageError(
                f"a Shard of shape {list(local.shape)} at {list(start)} is not inside a tensor of shape "
                f"{list(shape)}"
            )
        self._set((local,), (Box(start, size),), shape, trainable, may_differ, padded)

    @classmethod
    def flat(
        cls,
        local: Tensor,
        global_shape: Sequence[int],
        start: int,
        *,
        trainable: bool | None = None,
        may_differ: bool = False,
        padded: bool = False,
    ) -> "Shard":
        """Describes a one-dimensional `local` that holds the flattened tensor's elements from `start` on."""
        shape = _checked(local, global_shape)
        count = local.numel()
        first = _numbers([start], "start") if count else (0,)
        if local.ndim != 1 or first[0] + count > math.prod(shape):
            raise UsageError(
                f"a flat Shard of shape {list(local.shape)} at {start} is not a range of the "
                f"{math.prod(shape)} elements of a tensor of shape {list(shape)}"
            )
        return cls.__new__(cls)._set((local,), (Box(first, (count,)),), shape, trainable, may_differ, padded)

    @classmethod
    def empty(
        cls,
        global_shape: Sequence[int],
        dtype: torch.dtype,
        *,
        trainable: bool = False,
        may_differ: bool = False,
        padded: bool = False,
    ) -> "Shard":
        """Describes a tensor of which this rank holds nothing."""
        local = torch.empty(0, dtype=dtype, device="cpu")
        return cls.flat(local, global_shape, 0, trainable=trainable, may_differ=may_differ, padded=padded)

    @classmethod
    def join(cls, shards: Iterable["Shard"]) -> "Shard":
        """Combines several regions of one tensor that this rank holds. It has each option that any has."""
        parts = list(shards)
        if not parts or not all(isinstance(part, Shard) for part in parts):
            raise UsageError("Shard.join takes one or more Shards")
        if len(forms := {(part.global_shape, part.dtype) for part in parts}) > 1:
            raise UsageError(f"joined Shards need one global shape and dtype, not {sorted(forms, key=str)}")
        return cls.__new__(cls)._set(
            tuple(local for part in parts for local in part.locals),
            tuple(region for part in parts for region in part.regions),
            parts[0].global_shape,
            any(part.trainable for part in parts),
            any(part.may_differ for part in parts),
            any(part.padded for part in parts),
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.locals[0].dtype

    def views(self) -> Iterator[tuple[Box, Tensor]]:
        """Yields each box that this rank holds, with a detached view of its values in the box's shape."""
        for region, local in zip(self.regions, self.locals, strict=True):
            values, done = local.detach().as_subclass(Tensor), 0
            boxes = boxes_of(region, self.global_shape)
            for box in boxes:
                yield box, (values if len(boxes) == 1 else values[done : done + box.volume]).view(box.size)
                done += box.volume

    def __repr__(self) -> str:
        regions = ", ".join(f"{list(size)} at {list(start)}" for start, size in self.regions)
        return f"Shard({regions} of {list(self.global_shape)}, {self.dtype})"

    def _set(
        self,
        locals: tuple[Tensor, ...],
        regions: tuple[Box, ...],
        shape: tuple[int, ...],
        trainable: bool | None,
        may_differ: bool,
        padded: bool,
    ) -> "Shard":
        self.locals = locals
        self.regions = regions
        """The region of each of `locals`. One with a single axis is a range of the flattened tensor."""
        self.global_shape = shape
        self.trainable = locals[0].requires_grad if trainable is None else bool(trainable)
        self.may_differ = bool(may_differ)
        self.padded = bool(padded)
        return self


def _checked(local: Tensor, global_shape: Sequence[int]) -> tuple[int, ...]:
    """Raises unless `local` is an ordinary tensor. Returns the shape as a tuple."""
    kind = type(local)
    is_ordinary = kind is Tensor or kind is Parameter
    is_ordinary = is_ordinary or (
        issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )
    if not is_ordinary or local.layout is not torch.strided or local.is_quantized or local.is_nested:
        raise UsageError(f"a Shard holds an ordinary dense tensor, and this {kind.__name__} is not one")
    return _numbers(global_shape, "global_shape")


def _numbers(values: Sequence[int], what: str) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        numbers = (-1,)
    if numbers and min(numbers) < 0:
        raise UsageError(f"a Shard's {what} takes whole numbers of at least 0, not {values!r:.60}")
    return numbers
