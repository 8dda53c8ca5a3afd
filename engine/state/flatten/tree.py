"""Helpers for the nodes of a saved tree, and for the values of a live state.

`tiers/format/record.py` lists the nodes.
"""

from collections.abc import Container, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, strided
from torch.nn.parameter import Parameter

from tierctl.engine.state.flatten.adapters import adapt
from tierctl.engine.state.flatten.converters import converter_for, is_registered
from tierctl.engine.state.flatten.state_adapters import StateAdapter, adapter_for
from tierctl.errors import UsageError
from tierctl.tiers.format.record import Node as Node
from tierctl.tiers.format.shards import ADAPTER, BY_KEY

TENSORS = ("tensor", "parameter", "trainable")
SEQUENCES = ("list", "tuple")
MAPPINGS = ("dict", "ordered")
OBJECTS = ("object", "optimizer", "generator")

SCALARS: frozenset[type] = frozenset({str, bool, type(None), int, float})
_BUILT_IN = SCALARS | {list, tuple, dict}
_WITH_FIELDS = ("dataclass", "defaultdict", "namedtuple", "namespace", "simple namespace")


def join(path: str, key: object) -> str:
    """Returns the path of `key` inside the value at `path`."""
    return f"{path}.{key}" if path else str(key)


def tag_of(node: Node) -> str | None:
    """Returns the tag of a node that was read from a record, or None for a scalar."""
    return node[0] if isinstance(node, list) else None


def state_of(node: Node) -> Node:
    """Returns the node of an object's state dict. Any other node is returned unchanged."""
    return node[1] if tag_of(node) in OBJECTS else node


def is_by_key(node: Node) -> bool:
    return tag_of(node) == "custom" and node[1] == BY_KEY and tag_of(node[2]) == "dict"


def has_fields(node: Node) -> bool:
    """Whether the node is of a dataclass or a similar object, whose fields are independent values."""
    return tag_of(node) == "custom" and node[1] in _WITH_FIELDS and tag_of(node[2]) == "dict"


def is_adapter(node: Node) -> bool:
    return tag_of(node) == "object" and len(node) == 3 and node[2].startswith(ADAPTER)


def weights_of(node: Node) -> str:
    """Returns the path of the model's weights in an adapter's node, and otherwise an empty string."""
    return node[2].removeprefix(ADAPTER) if is_adapter(node) else ""


def weights_in(node: Node) -> Node:
    """Returns the node of an adapter's weights, which a module can load. Other nodes stay as they are."""
    rest = weights_of(node)
    while rest:
        inner = state_of(node)[2] if is_by_key(state_of(node)) else state_of(node)
        if tag_of(inner) not in (*MAPPINGS, *SEQUENCES):
            break
        word, _, rest = rest.partition(".")
        items = zip(inner[1], inner[2], strict=True) if tag_of(inner) in MAPPINGS else enumerate(inner[1])
        node = next((item for key, item in items if str(key) == word), None)
        rest = rest or weights_of(node)
    return node[2] if is_by_key(node) else node


def tensor_nodes(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    """Yields the nodes of the tensors at or below `node`, with their paths."""
    tag = tag_of(node)
    if tag in TENSORS:
        yield path, node
    elif tag in OBJECTS or tag == "custom":
        yield from tensor_nodes(node[1] if tag in OBJECTS else node[2], path)
    elif tag in SEQUENCES or tag in MAPPINGS:
        for key, item in enumerate(node[1]) if tag in SEQUENCES else zip(node[1], node[2], strict=True):
            yield from tensor_nodes(item, join(path, key))


def is_plain(node: Node) -> bool:
    """Whether the node holds neither tensors nor objects."""
    tag = tag_of(node)
    if tag == "custom":
        return is_plain(node[2])
    if tag in SEQUENCES or tag in MAPPINGS:
        return all(map(is_plain, node[1] if tag in SEQUENCES else node[2]))
    return tag is None


def as_stateful(value: Any) -> Any:
    """Returns `value` as something with `state_dict` and `load_state_dict`, or None."""
    if type(value) in _BUILT_IN or isinstance(value, type) or is_registered(type(value)):
        return None
    return adapt(value)


def leaves(value: Any, without: Container[type] = ()) -> Iterator[Any]:
    """Yields the values inside the containers of a live value. It does not look inside objects.

    Items whose exact type is in `without` are left out, which is much faster than filtering the result.
    """
    converter = converter_for(value)
    if converter and converter.is_container:
        value = converter.encode(value)
    if isinstance(value, Mapping | list | tuple) and as_stateful(value) is None:
        for item in value.values() if isinstance(value, Mapping) else value:
            if type(item) not in without:
                yield from leaves(item, without)
    else:
        yield value


def adapters_in(state: Mapping[Any, Any]) -> list[StateAdapter]:
    """Returns the adapters of the objects in a live state's containers."""
    values = leaves(state, without={*SCALARS, Tensor})
    found = (value if isinstance(value, StateAdapter) else adapter_for(value) for value in values)
    return [adapter for adapter in found if adapter is not None]


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is strided and not tensor.is_quantized and not tensor.is_nested


def is_trainable(tensor: Tensor) -> bool:
    """Whether an optimizer may hold a reference to this tensor, so that it must not be replaced."""
    return isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf)


def has_memory(tensor: Tensor) -> bool:
    """Whether the tensor's elements are backed by memory.

    On the meta device, or after its storage is freed, a tensor's address is just its storage offset.
    """
    return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize or not tensor.numel()


def view_key(tensor: Tensor) -> tuple[object, ...]:
    """Returns a key that is equal for tied tensors."""
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), flags


def have_same_bytes(one: Tensor, other: Tensor) -> bool:
    if one is other:
        return True
    one, other = (t.detach().resolve_conj().resolve_neg().reshape(-1).contiguous() for t in (one, other))
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8).to(one.device))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def has_optimizer(state: Mapping[Any, Any]) -> bool:
    return any(isinstance(value, torch.optim.Optimizer) for value in state.values())


def require_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise UsageError(f'state is a dict, like {{"model": model}}, not a {type(state).__name__}')


def array_bytes(array: np.ndarray[Any, Any]) -> Tensor:
    """Returns the memory of a contiguous, writable array as a tensor of bytes."""
    if not array.nbytes:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.from_numpy(array.reshape(-1).view(np.uint8))
