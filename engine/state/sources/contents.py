"""What the reader of each format returns: nested dicts and lists, whose tensors have not been read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tierctl.engine.state.shards.boxes import Box
from tierctl.errors import Mismatch


class Extent(NamedTuple):
    """Where the elements of a chunk are in a file. `offset` is in bytes, and `strides` in elements."""

    file: str
    offset: int
    strides: tuple[int, ...]


class Chunk(NamedTuple):
    """A region of a tensor that is stored in one piece."""

    box: Box
    find: Callable[[], Extent | Tensor]
    """Returns where its elements are, or the elements themselves. It may read a header."""


@dataclass(frozen=True, eq=False)
class SourceTensor:
    """A whole tensor of a source. Tied tensors share one object."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: Sequence[Chunk]
    read_as: torch.dtype | None = None
    """The dtype that a restore gives it, if that is not the stored one."""

    @classmethod
    def in_one_piece(cls, dtype: torch.dtype, shape: Sequence[int], data: Extent | Tensor) -> "SourceTensor":
        return cls(dtype, tuple(shape), [Chunk(Box.whole(shape), lambda: data)])

    @classmethod
    def of(cls, tensor: Tensor) -> "SourceTensor":
        return cls.in_one_piece(tensor.dtype, tensor.shape, tensor.detach())


class Deferred:
    """A pickled value that is loaded only if it is needed, so that an unused one cannot fail a restore."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self.load = cache(load)


class Contents(NamedTuple):
    """A source's values, under the names that it has for them."""

    entries: dict[Any, Any]
    """Plain data, `SourceTensor`s and `Deferred` values, in dicts, lists and tuples."""
    main_file: str
    """The file whose time is that of the checkpoint."""
    step: int | None = None
    """The step, if the format has a place for it outside `entries`."""
    rng: Deferred | None = None
    """The global generators of a run with one process, as the state dict of a `tierctl.RNG`."""
    is_trainers: bool = False
    """Whether a Trainer saved it, whose own optimizer has each group's parameters in the model's order."""


def unreadable_optimizer(where: str) -> Deferred:
    """Stands for an optimizer's state that cannot be read. A run must not go on without it by accident."""

    def refuse() -> None:
        raise Mismatch(
            f"the source has an optimizer's state in {where}, in a form that tierctl cannot read, such as "
            "ZeRO's partitions; to go on with fresh moments, pass the optimizer's path in skip=, such as "
            'skip="optim", or skip="model.optimizer" for a DeepSpeed engine'
        )

    return Deferred(refuse)


def values_in(value: Any) -> Iterator[Any]:
    """Yields what is inside a value's dicts, lists and tuples."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from values_in(item)
    else:
        yield value


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Returns a copy of a value's dicts, lists and tuples, with `convert` applied to what is inside them."""
    if isinstance(value, dict):
        return with_items(value, {key: mapped(item, convert) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(mapped(item, convert) for item in value)
    return convert(value)


def with_items(original: dict[Any, Any], items: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns a dict of the type of `original`. If the keys are the same, it keeps a module's `_metadata`."""
    result = original.copy()
    result.clear()
    for key, item in items.items():  # The `update` of a Counter would add.
        result[key] = item
    if hasattr(original, "_metadata") and original.keys() == items.keys():
        vars(result).update(vars(original))
    return result


def loaded(value: Any) -> Any:
    """Returns `value` with every `Deferred` in it loaded."""
    return mapped(value, lambda item: loaded(item.load()) if isinstance(item, Deferred) else item)
