"""The optimizers of a pipeline's stages: joined into one by their parameters' names.

A parameter's name is its path in the state. A joined optimizer has these where others have numbers.
"""

from collections.abc import Callable
from typing import Any

from tierctl.engine.state.flatten.tree import MAPPINGS, SEQUENCES, Node, tag_of

_MEMBERS = ("params", "param_names")


def are_of_stages(first: Node, second: Node) -> bool:
    """Whether these are optimizers of one kind that can be joined, and must be."""
    if not (is_named(first) and is_named(second) and first[3] == second[3]):
        return False
    return first[4] != second[4] or is_joined(first) or is_joined(second)


def joined(first: Node, second: Node, merge: Callable[[Node, Node], Node]) -> Node | None:
    """`merge` gets whatever both have. None if their groups do not correspond."""
    ours, theirs = NamedOptimizer(first), NamedOptimizer(second)
    if len(ours.groups) != len(theirs.groups):
        return None
    ours.rest = _entries(merge(_mapping(ours.rest), _mapping(theirs.rest)))
    ours.groups = [
        _entries(merge(*map(_mapping, pair))) for pair in zip(ours.groups, theirs.groups, strict=True)
    ]
    for name, (group, shape) in theirs.places.items():
        if name not in ours.places:
            ours.places[name], ours.states[name] = (group, shape), theirs.states[name]
        elif ours.places[name] != (group, shape):
            return None
        else:
            ours.states[name] = merge(ours.states[name], theirs.states[name])
    return ours.node([[n for n, (at, _) in ours.places.items() if at == g] for g in range(len(ours.groups))])


def reordered(node: Node, order: list[int]) -> Node | None:
    """The node with parameter `order[n]` in place `n`. None if that moves one to another group."""
    _, state, shapes, kind, names = node
    parts, start = _entries(state), 0
    moved: dict[Any, Any] = {}
    groups = []
    for group in map(_entries, parts["param_groups"][1]):
        keys = group["params"][1]
        within = [index - start for index in order[start : start + len(keys)]]
        if sorted(within) != list(range(len(keys))):
            return None
        are_numbered = str not in map(type, keys)
        if are_numbered:  # The numbers stay in their places, and the state moves.
            moved |= {keys[index]: key for key, index in zip(keys, within, strict=True)}
        for member in ["param_names"] if are_numbered else _MEMBERS:
            listed: Node = group.get(member)
            if tag_of(listed) in SEQUENCES and len(listed[1]) == len(keys):
                group[member] = [listed[0], [listed[1][index] for index in within]]
        groups.append(_mapping(group))
        start += len(keys)
    parts["state"] = _mapping({moved.get(key, key): value for key, value in _entries(parts["state"]).items()})
    parts["param_groups"] = ["list", groups]
    return ["optimizer", _mapping(parts), [shapes[i] for i in order], kind, [names[i] for i in order]]


class NamedOptimizer:
    """An optimizer's node, taken apart."""

    def __init__(self, node: Node) -> None:
        _, state, shapes, self.kind, names = node
        self.rest = _entries(state)
        by_key, groups = _entries(self.rest.pop("state")), [*map(_entries, self.rest.pop("param_groups")[1])]
        members = [(index, key) for index, group in enumerate(groups) for key in group["params"][1]]
        self.groups = [{k: v for k, v in group.items() if k not in _MEMBERS} for group in groups]
        self.places = {n: (index, shape) for n, (index, _), shape in zip(names, members, shapes, strict=True)}
        """Each parameter's group and shape."""
        self.states = {name: by_key.get(key) for name, (_, key) in zip(names, members, strict=True)}

    def node(self, groups: list[list[str]], *, numbered: bool = False) -> Node:
        names = [name for group in groups for name in group]
        keys = {name: number if numbered else name for number, name in enumerate(names)}
        states = {keys[name]: self.states[name] for name in names if self.states[name] is not None}
        members = (["list", [keys[name] for name in group]] for group in groups)
        listed = [_mapping(group | {"params": m}) for group, m in zip(self.groups, members, strict=True)]
        state = _mapping({"state": _mapping(states), "param_groups": ["list", listed], **self.rest})
        return ["optimizer", state, [self.places[name][1] for name in names], self.kind, names]


def is_named(node: Node) -> bool:
    """Whether it is an optimizer of torch's form whose parameters each have a name of their own."""
    return has_torchs_form(node) and len({*node[4]} - {None}) == len(node[4])


def has_torchs_form(node: Node) -> bool:
    """Whether it is an optimizer with names, shaped as torch's own are, with no state but its parameters'."""
    if tag_of(node) != "optimizer" or len(node) < 5 or not _has_plain_keys(node[1]):
        return False
    parts: Any = _entries(node[1])
    state, groups = parts.get("state"), parts.get("param_groups")
    if not (_has_plain_keys(state) and tag_of(groups) == "list" and all(map(_has_plain_keys, groups[1]))):
        return False
    members: list[Node] = [_entries(group).get("params") for group in groups[1]]
    if any(tag_of(member) != "list" for member in members):
        return False
    keys = [key for member in members for key in member[1]]
    return _are_plain(keys) and len({*keys}) == len(keys) == len(node[4]) and {*state[1]} <= {*keys}


def is_joined(node: Node) -> bool:
    groups = _entries(node[1])["param_groups"][1]
    return bool([key for group in groups for key in _entries(group)["params"][1]] == node[4] != [])


def _has_plain_keys(node: Node) -> bool:
    return tag_of(node) in MAPPINGS and _are_plain(node[1])


def _are_plain(keys: list[Node]) -> bool:
    return {*map(type, keys)} <= {int, str}


def _entries(node: Node) -> dict[Any, Node]:
    return dict(zip(node[1], node[2], strict=True))


def _mapping(entries: dict[Any, Node]) -> Node:
    return ["dict", list(entries), list(entries.values())]
