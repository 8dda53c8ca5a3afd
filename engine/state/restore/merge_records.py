"""Merges the trees of many parts into one, and notes where they differed.

In a summary, a tensor's node has a dict in place of its index, so that summaries merge in any grouping.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tierctl.engine.state.flatten.converters import dtype_name, torch_dtype
from tierctl.engine.state.flatten.pipeline_optimizers import are_of_stages, joined
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    OBJECTS,
    SEQUENCES,
    TENSORS,
    Node,
    is_plain,
    join,
    tag_of,
)
from tierctl.engine.state.restore.shard_index import Holders, Part
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.snapshot.file_layout import Stored

_WITH_INDEX = (*TENSORS, "array")


@dataclass
class Summary:
    tree: Node
    """Where the parts differed, it has the first one's value."""
    boxes: dict[str, list[list[Any]]]
    differing: dict[str, bool] = field(default_factory=dict)
    """For each such path, whether it is a tierctl.RNG."""
    optional: dict[str, None] = field(default_factory=dict)
    """The paths that only some parts have, as with the stages of a pipeline."""
    unequal: dict[str, None] = field(default_factory=dict)
    """The names of the sharded tensors whose replicas differed."""

    @classmethod
    def of(cls, part: Part) -> "Summary":
        digests, buffers = part.record.digests, part.record.buffers

        def describe(index: int) -> dict[str, Any]:
            stored = part.table[index]
            found: dict[str, Any] = {
                "stored": [stored.name, dtype_name(stored.dtype), list(stored.shape), *stored[3:8]]
            }
            found["stored"].append(None if stored.strides is None else list(stored.strides))
            digest = digests.get(stored.number)
            if stored.sharding is None:
                return found | {"digest": None if stored.number in buffers else digest}
            piece = repr((part.boxes[stored.sharding].start, digest)).encode()
            term = int(hashlib.sha256(piece).hexdigest()[:12], 16) if digest is not None else 0
            return found | {"sums": {json.loads(stored.sharding)[1]: term}, "unequal": not stored.common}

        boxes = {key: [[part.number, *map(list, box)]] for key, box in part.boxes.items() if box.volume}
        return cls(_with_tensors(part.record.tree, describe), boxes, unequal=dict.fromkeys(part.unequal))

    def absorb(self, later: "Summary") -> "Summary":
        self.tree = self._merge(self.tree, later.tree, "")
        for key, boxes in later.boxes.items():
            self.boxes.setdefault(key, []).extend(boxes)
        self.differing |= later.differing
        self.optional |= later.optional
        self.unequal |= later.unequal
        return self

    def condensed(self) -> "Summary":
        """With each region once, though many replicas had it."""
        for key, boxes in self.boxes.items():
            self.boxes[key] = list({repr(box[1:]): box for box in reversed(boxes)}.values())
        return self

    @property
    def holders(self) -> Holders:
        return {
            key: [(part, Box(*map(tuple, box))) for part, *box in boxes] for key, boxes in self.boxes.items()
        }

    def unequal_copies(self) -> list[str]:
        """The sharded tensors that several scopes had, each with other values."""
        found = []

        def check(tensor: dict[str, Any]) -> None:
            if len({*tensor.get("sums", {}).values()}) > 1:
                found.append(tensor["stored"][0])

        _with_tensors(self.tree, check)
        return found

    def as_table(self, *, common: bool) -> tuple[Node, list[Stored]]:
        """For a matcher. `common` is whether every rank goes by this very tree."""
        table: list[Stored] = []
        indices: dict[object, int] = {}

        def number(tensor: dict[str, Any]) -> int:
            name, dtype, shape, offset, size, on_host, part, sharding, strides = tensor["stored"]
            if (index := indices.setdefault((name, sharding or part), len(table))) == len(table):
                is_common = common if sharding is None else not tensor["unequal"]
                table.append(
                    Stored(
                        name,
                        torch_dtype(dtype),
                        tuple(shape),
                        offset,
                        size,
                        on_host,
                        part,
                        sharding,
                        is_common,
                        index,
                        None if strides is None else tuple(strides),
                    )
                )
            return index

        return _with_tensors(self.tree, number), table

    def _merge(self, first: Node, second: Node, path: str) -> Node:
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
        if are_of_stages(first, second):
            return self._join_stages(first, second, path)
        if tag in OBJECTS and first[2:] == second[2:]:
            return self._merge_objects(first, second, path)
        if tag == "custom" and [first[1], *first[3:]] == [second[1], *second[3:]]:
            return [*first[:2], self._as_one(first[2], second[2], path, is_rng=False), *first[3:]]
        return self._differs(first, path)

    def _merge_objects(self, first: Node, second: Node, path: str) -> Node:
        is_rng = first[0] == "object" and first[2:] == ["rng"]
        if first[2:] == ["zero"]:  # Each rank has a shard of its own.
            return self._differs(first, path)
        if len(first) > 2:  # A part of a generator or an optimizer is of no use.
            return [first[0], self._as_one(first[1], second[1], path, is_rng=is_rng), *first[2:]]
        return [first[0], self._merge(first[1], second[1], path), *first[2:]]

    def _join_stages(self, first: Node, second: Node, path: str) -> Node:
        inner = Summary(None, {})
        whole = joined(first, second, lambda one, other: inner._merge(one, other, path))
        return self._differs(first, path) if whole is None or inner.differing or inner.optional else whole

    def _as_one(self, first: Node, second: Node, path: str, *, is_rng: bool) -> Node:
        """Any difference within is that of the whole."""
        inner = Summary(None, {})
        merged = inner._merge(first, second, path)
        if inner.differing or inner.optional:
            self.differing[path] = is_rng
            return first
        return merged

    def _merge_mappings(self, first: Node, second: Node, path: str) -> Node:
        ours, theirs = (
            {repr(k): (k, v) for k, v in zip(*node[1:3], strict=True)} for node in (first, second)
        )
        merged = {}
        for name, (key, value) in (
            ours | {name: item for name, item in theirs.items() if name not in ours}
        ).items():
            if name in ours and name in theirs:
                value = self._merge(value, theirs[name][1], join(path, key))
            elif path and is_plain(value):
                return self._differs(first, path)
            else:
                self.optional[join(path, key)] = None
            merged[name] = key, value
        keys, values = [key for key, _ in merged.values()], [value for _, value in merged.values()]
        return [first[0], keys, values, *map(_merge_versions, first[3:], second[3:])]

    def _differs(self, first: Node, path: str) -> Node:
        self.differing.setdefault(path, False)
        return first


def merged(summaries: Iterable[Summary]) -> Summary:
    first = next(rest := iter(summaries))
    for later in rest:
        first.absorb(later)
    return first.condensed()


def overlaid(own: Node, summary: Node) -> Node:
    """A part's own tree, with the sharded tensors as the summary has them.

    Only a rank whose shard is not empty can see that two of them are tied, and the first one's never is.
    """
    if tag_of(own) in _WITH_INDEX and tag_of(summary) == tag_of(own):
        sharding = own[1]["stored"][7]
        is_shared = sharding and sharding == summary[1]["stored"][7]
        return summary if is_shared and not (own[1]["unequal"] or summary[1]["unequal"]) else own
    if tag_of(own) in MAPPINGS and tag_of(summary) in MAPPINGS:
        others = dict(zip(map(repr, summary[1]), summary[2], strict=True))
        return [
            *own[:2],
            [overlaid(v, others.get(repr(k))) for k, v in zip(*own[1:3], strict=True)],
            *own[3:],
        ]
    if tag_of(own) in OBJECTS and tag_of(summary) in OBJECTS:
        return [own[0], overlaid(own[1], summary[1]), *own[2:]]
    return own


def _merge_tensors(first: dict[str, Any], second: dict[str, Any]) -> bool:
    if first["stored"][1:3] != second["stored"][1:3] or first.keys() != second.keys():
        return False
    if first.get("unequal") or second.get("unequal"):
        return False
    for scope, term in second.get("sums", {}).items():
        first["sums"][scope] = first["sums"].get(scope, 0) + term
    return bool(first.get("digest") == second.get("digest"))


def _merge_versions(first: Node, second: Node) -> Node:
    if first == second or tag_of(first) != "dict" or tag_of(second) != "dict":
        return first
    pairs = {repr(key): (key, v) for node in (second, first) for key, v in zip(*node[1:], strict=True)}
    return ["dict", [key for key, _ in pairs.values()], [version for _, version in pairs.values()]]


def _with_tensors(node: Node, replace: Callable[[Any], Any]) -> Node:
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
