"""Merges the trees of many parts into one, and notes where the ranks differed.

In a merged tree, a tensor's node has a dict in place of its index, so trees can be merged in any grouping.
The dict has the tensor's entry in its table, and either a digest or, for a sharded tensor, one sum of digests
for each scope. A scope is a group of ranks that together hold the whole tensor.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from tierctl.engine.state.flatten.converters import dtype_name, torch_dtype
from tierctl.engine.state.flatten.pipeline_optimizers import are_pipeline_stages, is_named, join_optimizers
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    OBJECTS,
    SEQUENCES,
    TENSORS,
    Node,
    has_fields,
    is_adapter,
    is_by_key,
    is_plain,
    join,
    tag_of,
)
from tierctl.engine.state.restore import region_tables
from tierctl.engine.state.restore.shard_index import Holders, PartRecord
from tierctl.engine.state.restore.zero import as_ordinary, is_zero
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.tiers.format.shards import SHARD_SCOPE

_WITH_INDEX = (*TENSORS, "array")


@dataclass
class MergedRecord:
    """The records of one or more parts, merged."""

    tree: Node
    """The merged tree. Where the parts differed, it has the first part's value."""
    boxes: dict[str, region_tables.RegionTable]
    """The regions of each sharding."""
    differing: dict[str, bool] = field(default_factory=dict)
    """The paths at which the parts differed, each with whether it is a tierctl.RNG."""
    optional: dict[str, None] = field(default_factory=dict)
    """The paths that only some parts have, as with the stages of a pipeline."""
    unequal: dict[str, None] = field(default_factory=dict)
    """The names of the sharded tensors whose replicas differed."""

    @classmethod
    def of(cls, part: PartRecord) -> "MergedRecord":
        digests, buffers = part.record.digests, part.record.buffers

        def describe(index: int) -> dict[str, Any]:
            stored = part.table[index]
            strides = None if stored.strides is None else list(stored.strides)
            fields = [stored.name, dtype_name(stored.dtype), list(stored.shape), *stored[3:8], strides]
            digest = digests.get(stored.number)
            if stored.sharding is None:
                return {"stored": fields, "digest": None if stored.number in buffers else digest}
            term = 0
            if digest is not None:
                piece = repr(([box.start for box in part.boxes[stored.sharding]], digest)).encode()
                term = int(hashlib.sha256(piece).hexdigest()[:12], 16)
            flags = {"unequal": not stored.common, "may_differ": stored.number in buffers}
            return {"stored": fields, "sums": {stored.scope: term}, **flags}

        boxes = {key: region_tables.table_of(part.number, held) for key, held in part.boxes.items()}
        unequal = dict.fromkeys(part.table[index].name for index in part.record.unequal - buffers)
        return cls(_with_tensors(part.record.tree, describe), boxes, unequal=unequal)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "MergedRecord":
        boxes = {key: region_tables.unpacked(key, text) for key, text in fields["boxes"].items()}
        return cls(fields["tree"], boxes, fields["differing"], fields["optional"], fields["unequal"])

    def as_json(self) -> dict[str, Any]:
        boxes = {key: region_tables.packed(key, table) for key, table in self.boxes.items()}
        return vars(self) | {"boxes": boxes}

    def absorb(self, later: "MergedRecord") -> "MergedRecord":
        """Merges the records of later parts into this one, and returns it."""
        self.tree = self._merge(self.tree, later.tree, "")
        for key, boxes in later.boxes.items():
            self.boxes.setdefault(key, array("q")).extend(boxes)
        self.differing |= later.differing
        self.optional |= later.optional
        self.unequal |= later.unequal
        return self

    @property
    def holders(self) -> Holders:
        return {key: region_tables.rows_of(key, table) for key, table in self.boxes.items()}

    def unequal_copies(self) -> list[str]:
        """Returns the names of the sharded tensors whose values differed between scopes."""
        found = []

        def check(tensor: dict[str, Any]) -> None:
            if len({*tensor.get("sums", {}).values()}) > 1:
                found.append(tensor["stored"][0])

        _with_tensors(self.tree, check)
        return found

    def as_table(self, *, common: bool) -> tuple[Node, list[StoredTensor]]:
        """Returns an ordinary tree and its table. `common` is whether every rank restores from this tree."""
        table: list[StoredTensor] = []
        indices: dict[object, int] = {}

        def number(tensor: dict[str, Any]) -> int:
            name, dtype, shape, offset, size, on_host, part, sharding, strides = tensor["stored"]
            if (index := indices.setdefault((name, sharding or part), len(table))) == len(table):
                is_common = common if sharding is None else not tensor["unequal"]
                strides = None if strides is None else tuple(strides)
                form = name, torch_dtype(dtype), tuple(shape)
                table.append(
                    StoredTensor(*form, offset, size, on_host, part, sharding, is_common, index, strides)
                )
            return index

        return _with_tensors(self.tree, number), table

    def _merge(self, first: Node, second: Node, path: str) -> Node:
        """Returns the merged node. Where the two differ, it notes the path and returns `first`."""
        tag = tag_of(first)
        if path in self.differing:
            return first
        if tag != tag_of(second):
            return self._differs(first, path)
        if tag is None:
            return first if type(first) is type(second) and first == second else self._differs(first, path)
        if tag in _WITH_INDEX:
            is_same = first[2:] == second[2:] and _merge_tensors(first[1], second[1])
            return first if is_same else self._differs(first, path)
        if tag in MAPPINGS:
            return self._merge_mappings(first, second, path)
        if tag in SEQUENCES and len(first[1]) == len(second[1]):
            if is_plain(first):
                return first if repr(first) == repr(second) else self._differs(first, path)
            items = enumerate(zip(first[1], second[1], strict=True))
            return [tag, [self._merge(one, other, join(path, index)) for index, (one, other) in items]]
        if are_pipeline_stages(first, second):
            return self._join_stages(first, second, path)
        if tag in OBJECTS and first[2:] == second[2:]:
            return self._merge_objects(first, second, path)
        if is_by_key(first) and is_by_key(second):
            return [*first[:2], self._merge_mappings(first[2], second[2], path, by_key=True)]
        if tag == "custom" and [first[1], *first[3:]] == [second[1], *second[3:]]:
            if has_fields(first):
                return [*first[:2], self._merge(first[2], second[2], path), *first[3:]]
            return [*first[:2], self._merge_indivisible(first[2], second[2], path, is_rng=False), *first[3:]]
        return self._differs(first, path)

    def _merge_objects(self, first: Node, second: Node, path: str) -> Node:
        is_rng = first[0] == "object" and first[2:] == ["rng"]
        if is_zero(
            first
        ):  # Each rank has a shard of its own, and only their parameters' names can join them.
            merged = self._merge_indivisible(first[1], second[1], path, is_rng=False)
            are_named = is_named(as_ordinary(first)) and is_named(as_ordinary(second))
            return [first[0], merged, *first[2:]] if are_named else self._differs(first, path)
        if len(first) > 2 and not is_adapter(first):  # A generator or an optimizer cannot be divided.
            return [first[0], self._merge_indivisible(first[1], second[1], path, is_rng=is_rng), *first[2:]]
        return [first[0], self._merge(first[1], second[1], path), *first[2:]]

    def _join_stages(self, first: Node, second: Node, path: str) -> Node:
        inner = MergedRecord(None, {})
        whole = join_optimizers(first, second, lambda one, other: inner._merge(one, other, path))
        return self._differs(first, path) if whole is None or inner.differing or inner.optional else whole

    def _merge_indivisible(self, first: Node, second: Node, path: str, *, is_rng: bool) -> Node:
        """Merges two nodes, and reports any difference inside them as a difference at `path`."""
        inner = MergedRecord(None, {})
        node = inner._merge(first, second, path)
        if inner.differing or inner.optional:
            self.differing[path] = is_rng
            return first
        return node

    def _merge_mappings(self, first: Node, second: Node, path: str, *, by_key: bool = False) -> Node:
        """Merges two mappings key by key.

        A key that only one mapping has becomes optional. If its value is plain data below the top level, the
        mappings count as differing instead, unless they were `ByKey`.
        """
        ours, theirs = _by_repr(first[1], first[2]), _by_repr(second[1], second[2])
        keys, values = [], []
        for name in ours | theirs:
            key, value = ours.get(name) or theirs[name]
            if name in ours and name in theirs:
                value = self._merge(value, theirs[name][1], join(path, key))
            elif path and not by_key and is_plain(value):
                return self._differs(first, path)
            else:
                self.optional[join(path, key)] = None
            keys.append(key)
            values.append(value)
        return [first[0], keys, values, *map(_merge_versions, first[3:], second[3:])]

    def _differs(self, first: Node, path: str) -> Node:
        self.differing.setdefault(path, False)
        return first


def merge_records(records: Iterable[MergedRecord]) -> MergedRecord:
    """Merges records in order. The result lists each region once, however many replicas had it."""
    result = reduce(MergedRecord.absorb, records)
    for key, boxes in result.boxes.items():
        result.boxes[key] = region_tables.without_replicas(key, boxes)
    return result


def with_merged_shards(own: Node, whole: Node, added: list[str], path: str = "") -> Node:
    """Returns a part's own tree, with its sharded tensors replaced by those of the merged tree.

    Only a rank whose shards are not empty can see that two tensors are tied. The first rank's shards are
    never empty, so the merged tree has the ties.

    The result also has the other parts' Shards and `ByKey` entries, whose paths are appended to `added`.
    """
    if tag_of(own) in _WITH_INDEX and tag_of(whole) == tag_of(own):
        sharding = own[1]["stored"][7]
        is_shared = sharding and sharding == whole[1]["stored"][7]
        return whole if is_shared and not (own[1]["unequal"] or whole[1]["unequal"]) else own
    if tag_of(own) in OBJECTS and tag_of(whole) in OBJECTS:
        return [own[0], with_merged_shards(own[1], whole[1], added, path), *own[2:]]
    if tag_of(own) in SEQUENCES and tag_of(whole) == own[0] and len(own[1]) == len(whole[1]):
        pairs = enumerate(zip(own[1], whole[1], strict=True))
        return [own[0], [with_merged_shards(*pair, added, join(path, index)) for index, pair in pairs]]
    if is_by_key(own) and is_by_key(whole):
        return [*own[:2], _with_merged_entries(own[2], whole[2], added, path, by_key=True)]
    if has_fields(own) and has_fields(whole):
        return [*own[:2], with_merged_shards(own[2], whole[2], added, path), *own[3:]]
    if tag_of(own) in MAPPINGS and tag_of(whole) in MAPPINGS:
        return _with_merged_entries(own, whole, added, path, by_key=False)
    return own


def _with_merged_entries(own: Node, whole: Node, added: list[str], path: str, *, by_key: bool) -> Node:
    entries = _by_repr(own[1], own[2])
    for name, (key, value) in _by_repr(whole[1], whole[2]).items():
        if name in entries:
            entries[name] = key, with_merged_shards(entries[name][1], value, added, join(path, key))
        elif by_key or (tag_of(value) == "tensor" and f'"{SHARD_SCOPE}' in (value[1]["stored"][7] or "")):
            entries[name] = key, value
            added.append(join(path, key))
    return [own[0], [key for key, _ in entries.values()], [value for _, value in entries.values()], *own[3:]]


def _merge_tensors(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Adds the sums of `second` to `first`. Returns whether the two can be the same tensor."""
    if first["stored"][1:3] != second["stored"][1:3] or first.keys() != second.keys():
        return False
    if first.get("unequal") or second.get("unequal"):
        if not first["may_differ"]:
            return False
        first["unequal"] = True
    for scope, term in second.get("sums", {}).items():
        first["sums"][scope] = first["sums"].get(scope, 0) + term
    return bool(first.get("digest") == second.get("digest"))


def _merge_versions(first: Node, second: Node) -> Node:
    """Merges the `_metadata` of two state dicts."""
    if first == second or tag_of(first) != "dict" or tag_of(second) != "dict":
        return first
    pairs = (_by_repr(*second[1:]) | _by_repr(*first[1:])).values()
    return ["dict", [key for key, _ in pairs], [version for _, version in pairs]]


def _by_repr(keys: list[Node], values: list[Node]) -> dict[str, tuple[Node, Node]]:
    """Indexes a mapping's items by the text of each key's node, which may itself be unhashable."""
    return {repr(key): (key, value) for key, value in zip(keys, values, strict=True)}


def _with_tensors(node: Node, replace: Callable[[Any], Any]) -> Node:
    """Returns a copy of the tree with `replace` applied to the second item of each tensor's node."""
    tag = tag_of(node)
    if tag in _WITH_INDEX:
        return [tag, replace(node[1]), *node[2:]]
    if tag in SEQUENCES:
        return [tag, [_with_tensors(item, replace) if type(item) is list else item for item in node[1]]]
    if tag in MAPPINGS:
        return [tag, node[1], [_with_tensors(item, replace) for item in node[2]], *node[3:]]
    if tag in OBJECTS:
        return [tag, _with_tensors(node[1], replace), *node[2:]]
    return [*node[:2], _with_tensors(node[2], replace), *node[3:]] if tag == "custom" else node
