"""Splits a state into a tree of JSON and a list of tensors. `tiers/format/record.py` lists the nodes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, strided
from torch.nn.parameter import Parameter, is_lazy

from tierctl.engine.state.flatten import deepspeed
from tierctl.engine.state.flatten.adapters import Adapter
from tierctl.engine.state.flatten.converters import (
    Converter,
    converter_for,
    describe_dtype,
    dtype_name,
    is_registered,
)
from tierctl.engine.state.flatten.leaf_nodes import (
    AS_IS,
    are_json_ints,
    is_json,
    plain_tensor_node,
    tensor_node,
)
from tierctl.engine.state.flatten.names import ModuleMembers, names_of
from tierctl.engine.state.flatten.rng import RNG
from tierctl.engine.state.flatten.shard_regions import distinct_regions
from tierctl.engine.state.flatten.sparse_quantized import PACKED
from tierctl.engine.state.flatten.state_adapters import PerRank, StateAdapter, with_adapters
from tierctl.engine.state.flatten.subclasses import METADATA, SUBCLASS, SubclassTraits
from tierctl.engine.state.flatten.tensor_dicts import FlatDict, FlatDicts, TensorDict
from tierctl.engine.state.flatten.tensor_guard import TensorGuard
from tierctl.engine.state.flatten.tree import (
    array_bytes,
    as_stateful,
    is_dense,
    join,
    parameters_of,
    require_mapping,
)
from tierctl.engine.state.flatten.wrappers import wrapped_parts
from tierctl.engine.state.shards.assignment import ShardForm, ShardLayout
from tierctl.engine.state.shards.local import is_wrapper, local_tensor, parts_of
from tierctl.engine.state.shards.shard import Shard
from tierctl.errors import Error, Unsupported
from tierctl.tiers.format.limits import MAX_DEPTH
from tierctl.tiers.format.record import Node
from tierctl.tiers.format.shards import ADAPTER, SHARD
from tierctl.tiers.util.gc_pause import collector_paused

T = TypeVar("T")


class FlatState:
    """A state, split into `tree`, `tensors` and their `paths`, with the objects that were found in it.

    The tree shares no mutable value with the state. The tensors are the state's own, not copies.
    """

    @collector_paused()
    def __init__(self, state: Mapping[Any, Any], known: FlatDicts | None = None) -> None:
        """`known` is the `dicts` of an earlier result, which makes this one faster."""
        require_mapping(state)
        self.state = state
        self.tensors: list[Tensor] = []
        self.paths: list[str] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.unsplit_optimizers: dict[torch.optim.Optimizer, Node] = {}
        """The node of each optimizer, except those that are one rank's shard of a ZeRO optimizer."""
        self.modules: dict[str, torch.nn.Module] = {}
        self.objects: list[Any] = []
        """The objects with a `state_dict` that are neither modules nor optimizers."""
        self.wrapped: dict[str, bool] = {}
        """For each submodule named `module`, whether DDP added that name."""
        self.wrappers: dict[int, Tensor] = {}
        """The DTensors and other subclasses around some of `tensors`, by index."""
        self.subclasses: dict[str, Tensor] = {}
        """The subclasses that are stored as several inner tensors, by path."""
        self.shards: ShardLayout = {}
        self.first_regions: dict[str, int] = {}
        """For each of `shards`, the index of its first region in `tensors`. The other regions follow it."""
        self.regions: dict[int, bool] = {}
        """Whether each tensor that is a region of a Shard is trainable, by its index."""
        self.adapters: list[StateAdapter] = []
        self.adapter_paths: list[str] = []
        self.attachments: dict[str, Any] = {}
        """The record's `attachments`, which `attach_files` fills."""
        self.members = ModuleMembers()
        """The submodules and parameters of `modules`."""
        self.dicts: FlatDicts = {}
        self._known = known or {}
        self._optimizer_nodes: list[tuple[Node, list[Tensor]]] = []
        self._shard_nodes: dict[Shard, Node] = {}
        values = with_adapters(state)
        if type(state) is OrderedDict:
            values = OrderedDict(values)
            vars(values).update(vars(state))  # A module's state dict has `_metadata`.
        self.tree = self._node(values, "", 0)
        deepspeed.reject_modules(self.members, Unsupported)
        named = enumerate(zip(self.paths, self._whole_tensors(), strict=True))
        deepspeed.reject_empty_weights((pair for i, pair in named if i not in self.regions), Unsupported)
        in_modules = self.members.names_by_id() if self._optimizer_nodes else {}
        for node, parameters in self._optimizer_nodes:
            names = names_of(parameters, in_modules, self._whole_tensors(), self.paths)
            if any(names) or not names:  # A rank of a ZeRO optimizer may have no parameters.
                node.append(names)

    def _whole_tensors(self) -> Iterator[Tensor]:
        """Yields `tensors`, with each wrapper in place of its local tensor."""
        return (self.wrappers.get(index, tensor) for index, tensor in enumerate(self.tensors))

    def _node(self, value: Any, path: str, depth: int) -> Node:
        """Returns the node of `value`, and collects its tensors."""
        if is_json(value):
            return value
        kind = type(value)
        if depth > MAX_DEPTH:
            raise Unsupported(f"{path[:120]}... is nested over {MAX_DEPTH} deep; does it contain itself?")
        if kind is dict:
            return "dict", *self._entries(value, path, depth)
        if kind is OrderedDict:
            return "ordered", *self._entries(value, path, depth), self._versions(value, path, depth)
        if kind is list or kind is tuple:
            nodes = list(value) if are_json_ints(value) else self._children(enumerate(value), path, depth)
            return kind.__name__, nodes
        if isinstance(value, Tensor) and not is_registered(kind):
            return self._tensor(value, path, depth)
        if isinstance(value, Shard):
            return self._shard(value, path)
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value, path, depth)
        if (stateful := as_stateful(value)) is not None:
            return self._object(stateful, path, depth)
        if converter := converter_for(value):
            return self._converted(converter, value, path, depth)
        raise Unsupported(
            f"{path} is a {kind.__module__}.{kind.__qualname__}, which cannot be saved; give it "
            "state_dict and load_state_dict, make it plain data, or call tierctl.register"
        )

    def _entries(self, mapping: Mapping[Any, Any], path: str, depth: int) -> tuple[list[Node], list[Node]]:
        """Returns the nodes of a dict's keys and values. Those of an unchanged `TensorDict` are reused."""

        def walk() -> tuple[list[Node], list[Node]]:
            return self._keys(mapping, path, depth), self._children(mapping.items(), path, depth)

        return self._reusing(TensorDict.of(mapping), path, depth, walk)

    def _reusing(self, found: TensorDict | None, path: str, depth: int, walk: Callable[[], T]) -> T:
        """Returns what `walk` returned in the last save if `found` is unchanged, and otherwise calls it."""
        if found is None:
            return walk()
        known = self._known.get(place := (path, depth, first := len(self.tensors)))
        if known and known.structure == found.structure and known.guard.fits(found.tensors):
            self.dicts[place] = known
            self.tensors += found.tensors
            self.paths += known.paths
            return cast(T, known.nodes)
        outer = dict(self.dicts)
        nodes = walk()
        if found.is_stored_as(self.tensors[first:]):
            guard = TensorGuard(found.tensors)
            self.dicts = outer | {place: FlatDict(found.structure, guard, nodes, self.paths[first:])}
        return nodes

    def _keys(self, mapping: Mapping[Any, Any], path: str, depth: int) -> list[Node]:
        keys = list(mapping)
        if AS_IS.issuperset(map(type, keys)) or are_json_ints(keys):
            return keys
        return [key if is_json(key) else self._key(key, path, depth) for key in keys]

    def _key(self, key: Any, path: str, depth: int) -> Node:
        where, count = f"a key of {path or 'the state'}", len(self.tensors)
        node = self._node(key, where, depth + 1)
        if len(self.tensors) != count or as_stateful(key) is not None:
            raise Unsupported(f"{where} is a {type(key).__name__}; only plain data can be a key")
        return node

    def _children(self, items: Iterable[tuple[Any, Any]], path: str, depth: int) -> list[Node]:
        """Returns the nodes of a container's items.

        With many small tensors, this loop dominates the stall of a save, so the usual cases are inlined.
        """
        prefix = f"{path}." if path else ""
        tensors, paths = self.tensors, self.paths
        nodes: list[Node] = []
        for key, value in items:
            kind = type(value)
            # This is `is_dense` and `tensor_node`, inlined.
            if kind is Tensor and not (
                value.layout is not strided or value.is_quantized or value.is_nested or value.requires_grad
            ):
                nodes.append(plain_tensor_node(len(tensors)))
                tensors.append(value)
                paths.append(f"{prefix}{key}")
            elif kind is Shard and depth < MAX_DEPTH:
                nodes.append(self._shard(value, f"{prefix}{key}"))
            elif kind is dict and depth < MAX_DEPTH:
                nodes.append(("dict", *self._entries(value, f"{prefix}{key}", depth + 1)))
            elif is_json(value):
                nodes.append(value)
            else:
                nodes.append(self._node(value, f"{prefix}{key}", depth + 1))
        return nodes

    def _versions(self, mapping: OrderedDict[Any, Any], path: str, depth: int) -> Node:
        """Returns the node of a state dict's `_metadata`, which a module needs to load the state.

        Nearly every entry is a single version number, and is stored as that number.
        """
        metadata = getattr(mapping, "_metadata", None)
        if metadata is None:
            return None
        numbers = [entry.get("version") if len(entry) == 1 else None for entry in metadata.values()]
        if set(map(type, numbers)) <= {int}:
            return "dict", list(metadata), numbers
        return self._node(dict(metadata), join(path, "_metadata"), depth + 1)

    def add(self, tensor: Tensor, path: str) -> int:
        """Adds a tensor to be stored, and returns its index."""
        self.tensors.append(tensor)
        self.paths.append(path)
        return len(self.tensors) - 1

    def _tensor(self, tensor: Tensor, path: str, depth: int) -> Node:
        kind = type(tensor)
        if is_lazy(tensor):
            raise Unsupported(f"{path} is not initialised yet; run the model once before saving it")
        if kind is Parameter:
            deepspeed.reject_parameter(tensor, path, Unsupported)
        local = local_tensor(tensor)
        if is_wrapper(local):
            return self._subclass(tensor, local, path, depth)
        if not is_dense(local):
            if local is not tensor:
                raise Unsupported(f"{path} is a {kind.__name__} that is not dense, which cannot be saved")
            return self._converted(PACKED, tensor, path, depth)
        is_plain = type(local) is Tensor or type(local) is Parameter
        index = self.add(local if is_plain else local.detach().as_subclass(Tensor), path)
        if local is not tensor:
            self.wrappers[index] = tensor
        return tensor_node(tensor, index)

    def _subclass(self, tensor: Tensor, local: Tensor, path: str, depth: int) -> Node:
        if (parts := parts_of(local)) is None:
            remedy = "call tierctl.register" if local is tensor else "give it __tensor_flatten__"
            raise Unsupported(
                f"{path} is a {type(local).__name__}, a tensor subclass that cannot be saved; {remedy}"
            )
        try:
            traits = SubclassTraits.of(tensor, local, parts)
        except Unsupported as error:
            raise Unsupported(f"{path} cannot be saved: {error}") from None
        self.subclasses[path] = tensor
        names, nodes = list(parts.tensors), self._children(parts.tensors.items(), path, depth + 1)
        with suppress(Unsupported):  # Without the metadata, it is restored only into a live tensor.
            nodes.append(self._node(parts.metadata, join(path, METADATA), depth + 2))
            names.append(METADATA)
        return "custom", SUBCLASS, ("dict", names, nodes), *traits

    def _shard(self, shard: Shard, path: str) -> Node:
        """Adds each distinct region as a tensor. A Shard without values keeps one, for its name and dtype."""
        if node := self._shard_nodes.get(shard):
            return node
        if path in self.shards:
            raise Unsupported(f"two Shards have the path {path}; give one of them another key")
        held = distinct_regions(shard, path)
        self.shards[path] = ShardForm(
            dtype_name(shard.dtype), shard.global_shape, shard.may_differ, (*held,), shard.trainable
        )
        self.first_regions[path] = len(self.tensors)
        nodes = []
        for local in held.values():
            index = self.add(local if type(local) is Tensor else local.detach().as_subclass(Tensor), path)
            self.regions[index] = shard.trainable
            nodes.append(plain_tensor_node(index))
        node = self._shard_nodes[shard] = "custom", SHARD, ("list", nodes), shard.global_shape
        return node

    def _array(self, array: np.ndarray[Any, Any], path: str, depth: int) -> Node:
        try:
            dtype = describe_dtype(array.dtype)
        except TypeError as error:
            raise Unsupported(f"{path} cannot be saved: {error}") from None
        index = self.add(array_bytes(np.require(array, requirements=["C", "W", "E"])), path)
        return "array", index, self._node(dtype, path, depth + 1), array.shape

    def _object(self, stateful: Any, path: str, depth: int) -> Node:
        deepspeed.reject_optimizer(stateful, path, Unsupported)
        if isinstance(stateful, torch.nn.Module):
            return self._module(stateful, path, depth)
        node = self._node(_state_dict_of(stateful, path), path, depth + 1)
        if isinstance(stateful, StateAdapter):
            self.adapters.append(stateful)
            self.adapter_paths.append(path)
            return "object", node, ADAPTER + (stateful.weights or "")
        if type(stateful) is Adapter:
            if stateful.is_zero:
                self.unsplit_optimizers.popitem()  # The inner optimizer, which was added just now.
                return "object", node, "zero"
            return ("generator", node, stateful.generator) if stateful.generator else ("object", node)
        if isinstance(stateful, torch.optim.Optimizer):
            return self._optimizer(stateful, node)
        self.objects.append(stateful)
        return ("object", node, "rng") if isinstance(stateful, RNG | PerRank) else ("object", node)

    def _module(self, module: torch.nn.Module, path: str, depth: int) -> Node:
        def walk() -> tuple[Node, dict[str, bool]]:
            state = _state_dict_of(module, path)
            return self._node(state, path, depth + 1), wrapped_parts(module, state)

        node, wrapped = self._reusing(TensorDict.of_module(module), path, depth, walk)
        self.modules[path] = module
        self.members.add(module, path)
        self.wrapped |= {join(path, key): flag for key, flag in wrapped.items()}
        return (
            self._optimizer(module, node) if isinstance(module, torch.optim.Optimizer) else ("object", node)
        )

    def _optimizer(self, optimizer: torch.optim.Optimizer, state: Node) -> Node:
        """Returns an optimizer's node. The constructor appends the parameters' names once all are known."""
        parameters = parameters_of(optimizer)
        shapes = [p.shape if type(p) is Parameter or not is_lazy(p) else None for p in parameters]
        distinct: dict[torch.Size | None, torch.Size | None] = {}
        shapes = list(map(distinct.setdefault, shapes, shapes))  # Fewer objects for the garbage collector.
        node = self.unsplit_optimizers[optimizer] = ["optimizer", state, shapes, type(optimizer).__name__]
        self.optimizers.append(optimizer)
        self._optimizer_nodes.append((node, parameters))
        return node

    def _converted(self, converter: Converter, value: Any, path: str, depth: int) -> Node:
        try:
            encoded, traits = converter.encode(value), converter.traits(value)
        except Exception as error:
            raise Unsupported(f"{path} cannot be saved: {error}") from error
        return "custom", converter.name, self._node(encoded, path, depth + 1), *traits


def _state_dict_of(stateful: Any, path: str) -> Any:
    try:
        return stateful.state_dict()
    except Exception as error:
        if isinstance(error, Error) and isinstance(stateful, StateAdapter):
            raise type(error)(f"{path} cannot be saved: {error}") from error
        raise Unsupported(f"{path} failed in state_dict(): {type(error).__name__}: {error}") from error
