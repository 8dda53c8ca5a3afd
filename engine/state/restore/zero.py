"""Converts between the nodes of a ZeroRedundancyOptimizer and of an ordinary optimizer.

The first has the entries "shard", which is the inner optimizer, and "param_groups", which has the settings.
"""

from typing import Any

from tierctl.engine.state.flatten.pipeline_optimizers import (
    entries_of,
    has_plain_keys,
    has_standard_form,
    mapping_of,
)
from tierctl.engine.state.flatten.tree import Node, tag_of


def is_zero(node: Node) -> bool:
    return tag_of(node) == "object" and node[2:] == ["zero"]


def group_count(node: Node) -> int | None:
    """Returns the number of groups in a ZeRO optimizer's node, and None for any other node."""
    groups = entries_of(node[1]).get("param_groups") if is_zero(node) and has_plain_keys(node[1]) else None
    return len(groups[1]) if groups and tag_of(groups) == "list" else None


def as_zero(node: Node) -> Node:
    """Converts an ordinary optimizer's node. Any other node is returned unchanged."""
    if not has_standard_form(node):
        return node
    groups = map(entries_of, entries_of(node[1])["param_groups"][1])
    settings = [
        mapping_of({k: v for k, v in g.items() if k not in ("params", "param_names")}) for g in groups
    ]
    return ["object", mapping_of({"shard": node, "param_groups": ["list", settings]}), "zero"]


def as_ordinary(node: Node) -> Node:
    """Converts a ZeRO optimizer's node. The outer settings win, since a scheduler writes to those."""
    if not (is_zero(node) and tag_of(node[1]) == "dict" and node[1][1] == ["shard", "param_groups"]):
        return node
    inner, outer = node[1][2]
    if not (has_standard_form(inner) and tag_of(outer) == "list"):
        return node
    state: Any = entries_of(inner[1])
    groups = state["param_groups"][1]
    if len(groups) != len(outer[1]) or not all(map(has_plain_keys, outer[1])):
        return node
    joined = (
        entries_of(group) | entries_of(settings) for group, settings in zip(groups, outer[1], strict=True)
    )
    state["param_groups"] = ["list", list(map(mapping_of, joined))]
    return [inner[0], mapping_of(state), *inner[2:]]
