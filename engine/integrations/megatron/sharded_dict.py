"""Saves and restores a sharded state dict, as `megatron.core.dist_checkpointing` would."""

import re
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    is_main_replica,
)
from torch import Tensor

from tierctl.engine.integrations.megatron.leaves import (
    LEAVES,
    ExpandedLeaves,
    has_leaves,
    items_of,
    join_by_key,
    leaves_of,
)
from tierctl.engine.state.flatten.state_adapters import ByKey, StateAdapter
from tierctl.errors import Mismatch, Unsupported

_OPTIMIZER_KEY = re.compile(r"(chained_\d+\.)*optimizer\.")
_USED = "_used_by_tierctl"
_REMEDY = (
    "call sharded_state_dict() just before each save, or use tierctl.integrations.megatron.training_state"
)


class ShardedDict(StateAdapter):
    """The adapter for a sharded state dict.

    It stores tensors and objects under Megatron's keys, which are the same at every layout, unlike their
    paths in the dict. Any other value is "common", and is stored at its path.
    """

    weights = "tensors"

    def __init__(self, sharded_dict: Any) -> None:
        self._given = sharded_dict
        self._built: dict[int, Any] = {}
        self._object_names: dict[int, str] = {}

    @property
    def _source(self) -> Any:
        return self._given

    def state_dict(self) -> dict[str, Any]:
        leaves = ExpandedLeaves(self._source)
        _require_current(self._source)
        objects = {
            each.unique_key if _is_empty(each) else _name_of(each): each.data for each in leaves.objects
        }
        return self._state(leaves, ByKey(objects))

    def template(self, saved: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
        if "tensors" not in saved:
            raise Mismatch("the state has a sharded state dict where the checkpoint has something else")
        leaves, stored = ExpandedLeaves(self._source), saved.get("objects", {})
        self._built, self._object_names, objects = leaves.built, {}, ByKey()
        for each in leaves.objects:
            name = _name_of(each) if _name_of(each) in stored else each.unique_key
            objects[name] = None
            if wanted(f"objects.{name}"):
                if name not in stored:
                    raise Mismatch(f"the checkpoint lacks objects.{name}; name it in skip= to leave it as is")
                self._object_names[id(each)] = name
        return self._state(leaves, objects)

    def load_state_dict(self, state: dict[str, Any]) -> Any:
        """Returns what Megatron's `load` would. A single leaf stays in the state, and has the data."""
        loaded = self._loaded(self._source, state.get("common", {}), state.get("objects", {}))
        self._built = {}
        _mark_used(self._source)
        if isinstance(loaded, dict):
            return LoadedDict(loaded, self._source)
        return LoadedList(loaded, self._source) if isinstance(loaded, list | tuple) else None

    def _state(self, leaves: ExpandedLeaves, objects: ByKey) -> dict[str, Any]:
        tensors = join_by_key((leaf.sharded.key, leaf.shard()) for leaf in leaves.tensors)
        return {"tensors": tensors, "objects": objects, "common": _common_of(self._source)}

    def _loaded(self, value: Any, common: Any, objects: dict[str, Any]) -> Any:
        """Returns `value` with data in place of its leaves, and with the restored common values."""
        if isinstance(value, LocalNonpersistentObject):
            return value.unwrap()
        if isinstance(value, ShardedObject):
            if id(value) in self._object_names:
                value.data = objects[self._object_names[id(value)]]
            return value.data
        if isinstance(value, ShardedTensorFactory):
            self._merge(value, objects)
        if isinstance(value, ShardedTensor | ShardedTensorFactory):
            return value.data
        saved = dict(items_of(common))
        children = {
            key: self._loaded(child, saved.pop(key, {}), objects) if has_leaves(child) else saved.pop(key)
            for key, child in items_of(value)
            if key in saved or has_leaves(child)
        }
        children |= saved
        return _like(value, children)

    def _merge(self, factory: Any, objects: dict[str, Any]) -> None:
        """Fills a factory's tensor, unless the factory has built only views, which filled it in place."""
        built, storage = self._built[id(factory)], factory.data.untyped_storage()
        parts = leaves_of(built)
        if not all(isinstance(p, ShardedTensor) and p.data.untyped_storage() is storage for p in parts):
            with torch.no_grad():
                factory.data.copy_(factory.merge_fn(self._loaded(built, _common_of(built), objects)))


class _Loaded(ShardedDict):
    """A plain container that a restore leaves in the state. Its tensors remember their sharding."""

    @property
    def _source(self) -> Any:
        return _with_leaves(self, self._given)


class LoadedDict(dict[Any, Any], _Loaded):
    """A restored state dict, ready for `load_state_dict`."""

    def __init__(self, loaded: Any, sharded_dict: Any) -> None:
        super().__init__(loaded)
        _Loaded.__init__(self, sharded_dict)


class LoadedList(list[Any], _Loaded):
    """A restored list of state dicts."""

    def __init__(self, loaded: Any, sharded_dict: Any) -> None:
        super().__init__(loaded)
        _Loaded.__init__(self, sharded_dict)


def adapter(value: Any) -> StateAdapter:
    """Returns the adapter for a value of the state that holds any of Megatron's sharded leaves."""
    return ShardedDict(value)


def _like(container: Any, children: dict[Any, Any]) -> Any:
    if isinstance(container, dict):
        return children
    return (tuple if isinstance(container, tuple) else list)(children.values())


def _with_leaves(loaded: Any, original: Any) -> Any:
    """Returns a restored value with the original leaves back in place of their data."""
    if isinstance(original, LEAVES):
        data = original.unwrap() if isinstance(original, LocalNonpersistentObject) else original.data
        return original if loaded is data else loaded
    if not (has_leaves(original) and isinstance(loaded, dict | list | tuple)):
        return loaded
    originals = dict(items_of(original))
    return _like(loaded, {key: _with_leaves(child, originals.get(key)) for key, child in items_of(loaded)})


def _common_of(value: Any) -> dict[Any, Any]:
    """Returns the values other than Megatron's leaves. A list with leaves becomes a dict by index."""
    common = {}
    for key, child in items_of(value):
        if not has_leaves(child):
            common[key] = child
        elif not isinstance(child, LEAVES) and (inner := _common_of(child)):
            common[key] = inner
    return common


def _is_empty(sharded_object: Any) -> bool:
    """Whether the object has no content, like a layer's extra state without FP8."""
    data = sharded_object.data
    return data is None or (isinstance(data, Tensor) and not data.numel())


def _name_of(sharded_object: Any) -> str:
    """Returns the name of this replica of an object.

    Replicas with content can differ in their bytes, so each is saved. One that was not gets the main replica.
    """
    if is_main_replica(sharded_object.replica_id):
        return str(sharded_object.unique_key)
    return f"{sharded_object.unique_key}/replica_{sharded_object.replica_id}"


def _copies_in(sharded_dict: Any) -> list[Any]:
    """Returns the leaves that show that the dict has values from the time when it was made.

    A model's tensors are references, but an optimizer's dict has copies of its step count and learning rate.
    """
    return [
        leaf
        for leaf in leaves_of(sharded_dict)
        if (isinstance(leaf, ShardedObject) and not _is_empty(leaf))
        or _OPTIMIZER_KEY.match(getattr(leaf, "key", ""))
    ]


def _mark_used(sharded_dict: Any) -> None:
    for leaf in _copies_in(sharded_dict):
        setattr(leaf, _USED, True)


def _require_current(sharded_dict: Any) -> None:
    """Raises if the dict has copies that may be out of date, and notes that it has now been used."""
    for leaf in _copies_in(sharded_dict):
        if hasattr(leaf, _USED):
            raise Unsupported(
                f"the sharded state dict with {leaf.key} was already given to save or restore, and its "
                f"copies of values such as the step count may be out of date; {_REMEDY}"
            )
    if _has_empty_optimizer(sharded_dict):
        raise Unsupported(f"the optimizer's sharded state dict was made before its first step; {_REMEDY}")
    _mark_used(sharded_dict)


def _has_empty_optimizer(value: Any) -> bool:
    if isinstance(value, dict) and "param_groups" in value and value.get("state") == {}:
        return True
    return any(_has_empty_optimizer(child) for _, child in items_of(value))
