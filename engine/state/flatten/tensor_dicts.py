"""Recognizes the large dicts of plain tensors in a state, whose nodes are the same in every save."""

import weakref
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter

from tierctl.engine.state.flatten.tensor_guard import TensorGuard
from tierctl.engine.state.flatten.tree import is_dense, view_key

_MIN_ITEMS = 16
"""A smaller dict is walked faster than it is compared."""
_SAVING_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")


class TensorDict(NamedTuple):
    """A dict of tensors, like a module's state dict, or a dict of such dicts, like an optimizer's state."""

    structure: object
    """All of its keys. Their types are only `str` and `int`, so equal keys are stored alike."""
    tensors: list[Tensor]

    def is_stored_as(self, stored: list[Tensor]) -> bool:
        """Whether flattening has made one plain tensor of each of these, with the same memory."""
        if len(stored) != len(self.tensors) or not all(map(is_dense, self.tensors)):
            return False
        pairs = zip(stored, self.tensors, strict=True)
        return all(not a.requires_grad and (a is b or view_key(a) == view_key(b)) for a, b in pairs)

    @classmethod
    def of(cls, mapping: Mapping[Any, Any]) -> "TensorDict | None":
        if len(mapping) < _MIN_ITEMS:
            return None
        keys, values, sizes = list(mapping), list(mapping.values()), None
        if (kinds := {*map(type, values)}) == {dict}:
            keys += chain.from_iterable(values)
            sizes, values = list(map(len, values)), list(chain.from_iterable(map(dict.values, values)))
            kinds = {*map(type, values)}
        return cls((keys, sizes), values) if kinds == {Tensor} and {*map(type, keys)} <= {str, int} else None

    @classmethod
    def of_module(cls, module: Module) -> "TensorDict | None":
        """Returns what `state_dict` would, without making its keys or detaching its tensors.

        Returns None if any submodule has a hook or a method of its own that could change the result.
        """
        structure: list[object] = []
        tensors: list[Tensor] = []
        kinds: set[type] = set()
        try:
            is_plain = _add_entries(module, structure, tensors, kinds)
        except RecursionError:  # The module contains itself, which the call of `state_dict` reports.
            return None
        is_plain = is_plain and all(map(_saves_as_torch_does, kinds))
        return cls(structure, tensors) if is_plain and {*map(type, tensors)} <= {Parameter, Tensor} else None


def _add_entries(module: Module, structure: list[object], tensors: list[Tensor], kinds: set[type]) -> bool:
    """Walks a module in the order of its state dict. Returns False at a hook or a replaced method."""
    own = module.__dict__
    if (
        module._state_dict_hooks
        or module._state_dict_pre_hooks
        or "state_dict" in own
        or "_save_to_state_dict" in own
    ):
        return False
    kinds.add(kind := type(module))
    structure.append(weakref.ref(kind))  # The class of a parametrized module references that module.
    structure.append(module._version)
    for name, tensor in module._parameters.items():
        if tensor is not None:
            structure.append(name)
            tensors.append(tensor)
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            structure.append(name)
            tensors.append(buffer)
    for name, child in module._modules.items():
        if child is not None:
            structure.append(name)
            if not _add_entries(child, structure, tensors, kinds):
                return False
    structure.append(None)
    return True


def _saves_as_torch_does(kind: type) -> bool:
    """Whether the methods are torch's own. `functools.wraps` copies `__module__`, but not the globals."""
    methods = (getattr(kind, name) for name in _SAVING_METHODS)
    return all(getattr(method, "__globals__", {}).get("__name__") == Module.__module__ for method in methods)


class FlatDict(NamedTuple):
    """What flattening made of a `TensorDict`. It references no tensor."""

    structure: object
    guard: TensorGuard
    nodes: Any
    """For a dict, the nodes of its keys and values. For a module, its node and its `wrapped_parts`."""
    paths: list[str]


FlatDicts = dict[tuple[str, int, int], FlatDict]
"""By the dict's path, its depth, and the index of its first tensor."""
