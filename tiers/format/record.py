"""Parses the `state` of a part's record: the tree of a saved state, and the table of its tensors.

Anything malformed raises `Corrupt` here, so code that reads a `StateRecord` can rely on its types. A node
of the tree is None, a bool, a number or a string, or else a list whose first item says what it is:

    ["tensor", index]                 ["parameter", index, requires_grad]
    ["trainable", index]              a tensor that collects gradients without being a Parameter
    ["array", index, dtype, shape]    a numpy array, whose bytes are that tensor
    ["list", nodes]                   ["tuple", nodes]
    ["dict", keys, nodes]             ["ordered", keys, nodes, versions of a module's parts or None]
    ["object", node]                  the result of `state_dict`; "rng" or "zero" follows for an RNG or ZeRO-1
    ["optimizer", node, shapes, name] the same, with the shape of each parameter and the name of its class;
                                      the parameters' paths follow, if any of them is in the state
    ["generator", node, kind]         the state of a random number generator
    ["custom", name, node, *traits]   the output of the converter with that name

`tiers/format/shards.py` has the forms of these that Shards and adapters use.
"""

import math
import re
from collections.abc import Collection, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from tierctl.errors import Corrupt
from tierctl.tiers.format.limits import MAX_DEPTH, MAX_DIMENSIONS, MAX_ELEMENTS
from tierctl.tiers.format.shards import SHARD_SCOPE, replace_shard_nodes

Node = Any
Shape = tuple[int, ...]

_NONE = type(None)
_SCALARS = frozenset({_NONE, bool, int, float, str})
_PLACEMENT = re.compile(r"R|S(-?[0-9]{1,2})(/[0-9]{1,9})?")
_TENSOR_NODES = (("trainable", 2), ("parameter", 3), ("array", 4))
_STATEFUL_NODES = (("object", 2), ("object", 3), ("generator", 3), ("optimizer", 4), ("optimizer", 5))
"""The valid (tag, length) pairs of these kinds of node."""
_DEEPEST = MAX_DEPTH + 2
"""MAX_DEPTH limits only containers. A tensor, or a module's versions, may be nested in the deepest one."""


class TensorEntry(NamedTuple):
    """One tensor of a part. For a sharded tensor, it describes this rank's region."""

    name: str
    dtype: str
    shape: Shape
    offset: int | None
    """Its offset in the part's file, or None if another rank stores it."""
    on_host: bool


class Region(NamedTuple):
    """A sharding layout, which several tensors can have, and this rank's region (`start`, `size`) in it."""

    shape: Shape
    """The shape of the whole tensor."""
    scope: str
    """The name of the group of ranks that hold the tensor together: "FIRST+COUNT-DIGEST"."""
    placements: tuple[str, ...]
    start: Shape
    size: Shape


class Shard(NamedTuple):
    """A sharded or replicated tensor's region, and the part that stores it."""

    region: Region
    owner: int


class Joined(NamedTuple):
    """A tierctl.Shard: the shape of the whole tensor, and the indices of this rank's regions."""

    shape: Shape
    indices: list[int]


class BaseHints(NamedTuple):
    """The paths of the tensors that a job has seen to stay the same, and to change although frozen."""

    added: list[str]
    removed: list[str]

    @classmethod
    def parse(cls, hints: object) -> "BaseHints":
        """Malformed hints count as none, since no value depends on them."""
        lists = (hints.get(key) if isinstance(hints, dict) else None for key in cls._fields)
        return cls._make(paths if _is_list(paths, str) else [] for paths in lists)


class StateRecord(NamedTuple):
    """A part's saved state. The integer keys and set members in its fields are indices into `tensors`."""

    tree: Node
    tensors: list[TensorEntry | int]
    """The entry of a tied tensor is the index of the earlier tensor to which it is tied."""
    shards: dict[int, Shard]
    strides: dict[int, Shape] | None
    """The strides of the dense tensors that were not row-major. None if the writer recorded no strides."""
    digests: dict[int, int]
    buffers: frozenset[int]
    unequal: frozenset[int]
    """The sharded tensors whose replicas differed, so that each rank stores its own region."""
    wrapped: dict[str, bool]
    joined: dict[int, Joined]
    """The tierctl.Shards, by the index of their first regions. In `tree`, each is that tensor's node."""
    base: BaseHints

    @classmethod
    def parse(cls, state: object, what: str = "the record") -> "StateRecord":
        """Validate `state`, which is decoded JSON, ignoring unknown keys. `what` names it in errors."""
        try:
            if not isinstance(state, dict):
                raise _Invalid("it has no state")
            tensors = _tensors(state.get("tensors"))
            tree, wrapped = state.get("tree"), state.get("wrapped", {})
            _require(type(tree) is list and tree[:1] in (["dict"], ["ordered"]), "the state is not a dict")
            _check_nodes([tree], len(tensors), 0)
            digests = _by_index(state.get("digests", {}), len(tensors))
            _require(_is_list([*digests.values()], int), "a digest is not a number")
            _require(type(wrapped) is dict and _is_list([*wrapped.values()], bool), '"wrapped" is malformed')
            buffers, unequal = (_indices(state.get(key, []), len(tensors)) for key in ("buffers", "unequal"))
            shards = _shards(state.get("shardings", []), state.get("spread", []), tensors)
            strides = _strides(state["strides"], tensors) if "strides" in state else None
            joined: dict[int, Joined] = {}
            if any(shard.region.scope.startswith(SHARD_SCOPE) for shard in shards.values()):
                tree = replace_shard_nodes(tree, lambda node: _join(node, tensors, shards, joined))
        except _Invalid as error:
            raise Corrupt(f"{what} is not valid: {error}") from None
        base = BaseHints.parse(state.get("base"))
        return cls(tree, tensors, shards, strides, digests, buffers, unequal, wrapped, joined, base)


def is_shape(extents: Sequence[object]) -> bool:
    """Whether a checkpoint can have a tensor of that shape."""
    if len(extents) > MAX_DIMENSIONS:
        return False
    elements = 1
    for extent in extents:
        if type(extent) is not int or extent < 0 or (elements := elements * (extent or 1)) > MAX_ELEMENTS:
            return False
    return True


def are_dense_strides(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a tensor with these strides is non-empty, and fills its memory without gaps or overlaps."""
    expected = 1
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if not (extent and 0 <= stride <= MAX_ELEMENTS) or (extent > 1 and stride != expected):
            return False
        expected *= extent
    return True


class _Invalid(Exception):
    """A record is malformed. `StateRecord.parse` turns this into `Corrupt`."""


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise _Invalid(message)


def _is_list(value: Any, *kinds: type) -> bool:
    """Whether `value` is a list whose items each have one of these types. Subclasses do not count."""
    return type(value) is list and {*map(type, value)} <= {*kinds}


def _are_shapes(shapes: Collection[Any]) -> bool:
    """Whether all are valid shapes. Each distinct shape is checked once, since a model has few of them."""
    are_lists = {*map(type, shapes)} <= {list} and {*map(type, chain.from_iterable(shapes))} <= {int}
    return are_lists and all(map(is_shape, {*map(tuple, shapes)}))


def _tensors(table: Any) -> list[TensorEntry | int]:
    _require(_is_list(table, list, int), "it has no table of tensors")
    entries = [entry for entry in table if type(entry) is list]
    _require({*map(len, entries)} <= {5}, "a tensor's entry is malformed")
    names, dtypes, shapes, offsets, on_host = (list(map(itemgetter(n), entries)) for n in range(5))
    _require(_is_list(names + dtypes, str) and _is_list(on_host, bool), "a tensor's entry is malformed")
    _require(_are_shapes(shapes), "the shape of a tensor is impossible")
    if not _is_list(offsets, int, _NONE) or min(filter(None, offsets), default=0) < 0:
        raise _Invalid("a tensor has an impossible offset")
    parsed = map(TensorEntry._make, zip(names, dtypes, map(tuple, shapes), offsets, on_host, strict=True))
    if len(entries) == len(table):
        return list(parsed)
    ties = ((index, entry) for index, entry in enumerate(table) if type(entry) is int)
    _require(all(0 <= tie < index for index, tie in ties), "a tensor is tied to no earlier one")
    return [entry if type(entry) is int else next(parsed) for entry in table]


def _indices(indices: Any, count: int) -> frozenset[int]:
    if not (_is_list(indices, int) and all(0 <= index < count for index in indices)):
        raise _Invalid("an index refers to no tensor")
    return frozenset(indices)


def _by_index(values: Any, count: int) -> dict[int, Any]:
    """Parse a dict whose keys are tensor indices, which JSON stores as text."""
    are_numbers = type(values) is dict and all(key.isdecimal() and len(key) < 20 for key in values)
    _require(are_numbers and max(map(int, values), default=-1) < count, "an index refers to no tensor")
    return {int(key): value for key, value in values.items()}


def _strides(stored: Any, tensors: list[TensorEntry | int]) -> dict[int, Shape]:
    found = _by_index(stored, len(tensors))
    for index, strides in found.items():
        entry = tensors[index]
        if isinstance(entry, int) or not _is_list(strides, int) or len(strides) != len(entry.shape):
            raise _Invalid(f"tensor {index} has malformed strides")
        _require(are_dense_strides(entry.shape, strides), "a tensor's strides leave gaps or overlap")
    return {index: tuple(strides) for index, strides in found.items()}


def _region(entry: list[Any]) -> Region:
    _require(len(entry) == 5, "a sharding is malformed")
    shape, scope, placements, start, size = entry
    _require(type(scope) is str and _is_list(placements, str), "a sharding is malformed")
    if not (_are_shapes([shape, start, size]) and len(shape) == len(start) == len(size)):
        raise _Invalid("a region is malformed")
    is_inside = all(first + extent <= whole for first, extent, whole in zip(start, size, shape, strict=True))
    _require(0 in size or is_inside, "a region is outside its tensor")
    for placement in map(_PLACEMENT.fullmatch, placements):
        if not placement or (placement[1] and not -len(shape) <= int(placement[1]) < len(shape)):
            raise _Invalid("a sharding has an impossible placement")
    return Region(tuple(shape), scope, tuple(placements), tuple(start), tuple(size))


def _shards(shardings: Any, spread: Any, tensors: list[TensorEntry | int]) -> dict[int, Shard]:
    _require(_is_list(shardings, list), "a sharding is malformed")
    _require(_is_list(spread, list, _NONE) and len(spread) <= len(tensors), '"spread" is malformed')
    regions = list(map(_region, shardings))
    shards = {}
    for index, pair in enumerate(spread):
        if pair is not None:
            if len(pair) != 2 or type(pair[0]) is not int or type(pair[1]) is not int:
                raise _Invalid('"spread" is malformed')
            if not 0 <= pair[0] < len(regions) or pair[1] < 0 or type(tensors[index]) is int:
                raise _Invalid(f"tensor {index} has an impossible sharding or part")
            shards[index] = Shard(regions[pair[0]], pair[1])
    return shards


def _join(node: Node, tensors: list[Any], shards: dict[int, Shard], joined: dict[int, Joined]) -> Node:
    """Adds the Shard of this node to `joined`, and returns the node of its first region."""
    regions = node[2][1] if type(node[2]) is list and node[2][0] == "list" else []
    indices = [region[1] for region in regions if type(region) is list and region[0] == "tensor"]
    is_valid = len(node) == 4 and _are_shapes(node[3:]) and 0 < len(indices) == len(regions)
    _require(is_valid and all(index in shards for index in indices), "a Shard is malformed")
    shape = tuple(node[3])
    _require(len({tensors[index].dtype for index in indices}) == 1, "a Shard has several dtypes")
    for region in (shards[index].region for index in indices):
        is_inside = region.shape in (shape, (math.prod(shape),))
        _require(is_inside and region.scope.startswith(SHARD_SCOPE), "a region does not fit its Shard")
    joined[indices[0]] = Joined(shape, indices)
    return regions[0]


def _check_nodes(nodes: Any, count: int, depth: int) -> None:
    """Validate a list of nodes, which may refer to `count` tensors."""
    if type(nodes) is not list:
        raise _Invalid("a container's items are not a list")
    if len(nodes) > 16 and {*map(type, nodes)} <= _SCALARS:
        return
    for node in nodes:
        if type(node) is list:
            if len(node) != 2 or node[0] != "tensor" or type(node[1]) is not int or not 0 <= node[1] < count:
                _check_node(node, count, depth)
        elif type(node) not in _SCALARS:
            raise _Invalid(f"a node is a {type(node).__name__}")


def _check_node(node: list[Any], count: int, depth: int) -> None:
    if depth > _DEEPEST:
        raise _Invalid("the state is nested too deeply")
    tag, length = node[0] if node else None, len(node)
    depth += 1
    if (tag == "dict" and length == 3) or (tag == "ordered" and length == 4):
        if type(node[1]) is not list or not _SCALARS.issuperset(map(type, node[1])):
            _check_nodes(node[1], 0, depth)
        _check_nodes(node[2], count, depth)
        is_valid = len(node[1]) == len(node[2])
        if length == 4 and node[3] is not None:
            _check_nodes(node[3:], count, depth)
            is_valid = is_valid and type(node[3]) is list and node[3][0] == "dict"
    elif tag in ("list", "tuple") and length == 2:
        _check_nodes(node[1], count, depth)
        is_valid = True
    elif (tag, length) in _TENSOR_NODES:
        is_valid = type(node[1]) is int and 0 <= node[1] < count
        if tag == "array":
            _check_nodes(node[2:3], 0, depth)
            is_valid = is_valid and _are_shapes(node[3:])
        else:
            is_valid = is_valid and _is_list(node[2:], bool)
    elif (tag, length) in _STATEFUL_NODES:
        _check_nodes(node[1:2], count, depth)
        is_valid = _describes_optimizer(*node[2:]) if tag == "optimizer" else _is_list(node[2:], str)
    elif tag == "custom" and length >= 3:
        _check_nodes(node[2:3], count, depth)
        traits = (trait if type(trait) is list else [trait] for trait in node[3:])
        is_valid = type(node[1]) is str and all(_is_list(trait, *_SCALARS) for trait in traits)
    else:
        is_valid = False
    if not is_valid:
        raise _Invalid(f"a {tag:.20} node is malformed" if type(tag) is str else "a node has no tag")


def _describes_optimizer(shapes: Any, kind: Any, *names: Any) -> bool:
    if not (type(kind) is str and _is_list(shapes, list, _NONE) and _are_shapes([*filter(None, shapes)])):
        return False
    return all(_is_list(paths, str, _NONE) and len(paths) == len(shapes) for paths in names)
