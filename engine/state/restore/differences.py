"""Describes the ways in which one rank's state differs from a checkpoint."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    SCALARS,
    TENSORS,
    Node,
    as_stateful,
    is_adapter,
    state_of,
    tag_of,
)
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.context import template_of
from tierctl.engine.state.shards.shard import Shard
from tierctl.engine.state.snapshot.file_layout import StoredTensor

MISSING = "missing"
"""The state has it, and the checkpoint does not."""
EXEMPT = "exempt"
"""The state has it, and the checkpoint's format cannot be expected to. It is missing, but never an error."""
UNEXPECTED = "unexpected"
"""The checkpoint has it, and this rank's state does not. That is no difference if another rank takes it."""
REPLACED = "replaced"
"""The checkpoint has it, and `rename` has given its path to another value."""
SPARE = "spare"
"""A saved entry that a dict lacks, beside a missing one. It is no difference, but may be an old name."""
SHAPE = "shape"
"""A tensor has another shape, which `resize` would allow."""
RESIZED = "resized"
"""A tensor has another shape, which `resize` has allowed."""
OTHER = "other"
"""A difference that only `skip` resolves."""


class Difference(NamedTuple):
    """One difference. Its fields are JSON, so that ranks can exchange it."""

    kind: str
    path: str
    problem: str = ""
    """A sentence about it, if its kind and path do not say enough."""
    holder: str = ""
    """The path of the module, the optimizer or the container that has it or lacks it."""
    form: str = ""
    """Equal for a saved value and a live one that could be the same under two names."""
    model: str = ""
    """For missing weights, the path of their model."""
    parameter: str = ""
    """For an optimizer's state, the path of its parameter."""
    sizes: str = ""
    """For an optimizer's state, says how the sizes of the optimizer's groups differ, if they do."""
    tensor: str = ""
    """For an unexpected tensor, its saved name, if a rank may take it under any of its paths."""
    adapter: str = ""
    """The path of the adapter around it, if that cannot follow changes to the model."""

    @property
    def is_final(self) -> bool:
        """Whether it fails the plan, whatever the arguments are and whatever the other ranks take."""
        return self.kind == OTHER or (self.kind in (MISSING, SHAPE) and bool(self.adapter))


def closed_adapter_note(path: str) -> str:
    return (
        f"strict=False, rename and resize do not apply inside {path}, whose framework lays out its state; "
        "restore the weights into the plain model before the framework wraps it"
    )


def saved_form(node: Node, table: Sequence[StoredTensor]) -> str:
    """Returns a saved value's `Difference.form`."""
    if tag_of(node) in TENSORS:
        return _tensor_form(table[node[1]].dtype, table[node[1]].shape)
    if is_adapter(node):
        return "adapter"
    if tag_of(inner := state_of(node)) not in MAPPINGS:
        return type(node).__name__ if tag_of(node) is None else "value"
    if tag_of(node) == "optimizer" or "param_groups" in inner[1]:
        return "optimizer"
    forms = (saved_form(item, table) if tag_of(item) in TENSORS else "" for item in inner[2])
    return _mapping_form(zip(inner[1], forms, strict=True))


def live_form(value: Any) -> str:
    """Returns a live value's `Difference.form`."""
    if isinstance(value, Shard):
        return _tensor_form(value.dtype, value.global_shape)
    if isinstance(value, Tensor):
        return "value" if is_lazy(value) or value.is_nested else _tensor_form(value.dtype, value.shape)
    stateful = as_stateful(value)
    if isinstance(stateful, StateAdapter | Optimizer):
        return "optimizer" if isinstance(stateful, Optimizer) else "adapter"
    if not isinstance(entries := value if stateful is None else template_of(stateful.state_dict), Mapping):
        return type(value).__name__ if type(value) in SCALARS else "value"
    forms = (live_form(item) if isinstance(item, Tensor | Shard) else "" for item in entries.values())
    return _mapping_form(zip(entries, forms, strict=True))


def _tensor_form(dtype: object, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"


def _mapping_form(entries: Iterable[tuple[Any, str]]) -> str:
    listed = sorted((without_wrappers(key), form) for key, form in entries)
    return hashlib.sha256(ascii(listed).encode()).hexdigest()[:16]
