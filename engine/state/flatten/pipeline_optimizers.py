"""Joins the saved optimizers of a pipeline's stages into one, and reorders an optimizer's parameters.

These functions work on the nodes of a record's tree. A parameter's name is its path in the state. A joined
optimizer keys its state by those names, where other optimizers use numbers.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tierctl.engine.state.flatten.tree import MAPPINGS, SEQUENCES, Node, state_of, tag_of

_PER_PARAMETER = ("params", "param_names")
"""The keys of a parameter group that have one item for each parameter."""


def are_pipeline_stages(first: Node, second: Node) -> bool:
    """Whether two nodes are optimizers of one class over different parameters, and so must be joined."""
    if not (is_named(first) and is_named(second) and first[3] == second[3]):
        return False
    return first[4] != second[4] or is_joined(first) or is_joined(second)


def join_optimizers(first: Node, second: Node, merge: Callable[[Node, Node], Node]) -> Node | None:
    """Returns one optimizer with the parameters of both, or None if their groups do not correspond.

    `merge` combines the values that both have.
    """
    ours, theirs = NamedOptimizer(first), NamedOptimizer(second)
    if len(ours.groups) != len(theirs.groups):
        return None
    ours.rest = entries_of(merge(mapping_of(ours.rest), mapping_of(theirs.rest)))
    pairs = zip(ours.groups, theirs.groups, strict=True)
    ours.groups = [entries_of(merge(mapping_of(one), mapping_of(other))) for one, other in pairs]
    for name, member in theirs.members.items():
        if name not in ours.members:
            ours.members[name], ours.states[name] = member, theirs.states[name]
        elif ours.members[name] != member:
            return None
        else:
            ours.states[name] = merge(ours.states[name], theirs.states[name])
    indices = range(len(ours.groups))
    return ours.node([[name for name, (group, _) in ours.members.items() if group == i] for i in indices])


def reorder_parameters(node: Node, order: list[int]) -> Node | None:
    """Returns the node with parameter `order[n]` at position `n`, or None if one would change its group."""
    _, state, shapes, kind, names = node
    parts, start = entries_of(state), 0
    moved: dict[Any, Any] = {}
    groups = []
    for group in map(entries_of, parts["param_groups"][1]):
        keys = group["params"][1]
        within = [index - start for index in order[start : start + len(keys)]]
        if sorted(within) != list(range(len(keys))):
            return None
        are_numbered = str not in map(type, keys)
        if are_numbered:  # The numbers keep their order, so each state gets a new number.
            moved |= {keys[index]: key for key, index in zip(keys, within, strict=True)}
        for member in ["param_names"] if are_numbered else _PER_PARAMETER:
            listed: Node = group.get(member)
            if tag_of(listed) in SEQUENCES and len(listed[1]) == len(keys):
                group[member] = [listed[0], [listed[1][index] for index in within]]
        groups.append(mapping_of(group))
        start += len(keys)
    parts["state"] = mapping_of(
        {moved.get(key, key): value for key, value in entries_of(parts["state"]).items()}
    )
    parts["param_groups"] = ["list", groups]
    return ["optimizer", mapping_of(parts), [shapes[i] for i in order], kind, [names[i] for i in order]]


def with_parameter_names(node: Node, names: list[str | None]) -> Node:
    """Returns an optimizer of the standard form with these names. The groups lose their `param_names`."""
    parts = entries_of(node[1])
    keys = dict(zip(node[4], names, strict=True)) if is_joined(node) else {}
    groups = [entries_of(group) for group in parts["param_groups"][1]]
    for group in groups:
        group.pop("param_names", None)
        group["params"] = ["list", [keys.get(key, key) for key in group["params"][1]]]
    parts["state"] = mapping_of(
        {keys.get(key, key): each for key, each in entries_of(parts["state"]).items()}
    )
    parts["param_groups"] = ["list", list(map(mapping_of, groups))]
    return ["optimizer", mapping_of(parts), node[2], node[3], names]


def unnamed_node(node: Node) -> Node:
    """Returns an optimizer's node, or that of its state dict, as one in which each name is None."""
    groups = entries_of(state)["param_groups"] if _has_key(state := state_of(node), "param_groups") else None
    listed = groups[1] if groups and tag_of(groups) == "list" else ()
    members = [entries_of(group)["params"] for group in listed if _has_key(group, "params")]
    blanks = [None] * sum(len(member[1]) for member in members if tag_of(member) == "list")
    return ["optimizer", state, blanks, node[3] if tag_of(node) == "optimizer" else "", blanks]


class NamedOptimizer:
    """An optimizer's node, split into its groups' settings and each parameter's state by name."""

    def __init__(self, node: Node) -> None:
        _, state, shapes, self.kind, names = node
        self.rest = entries_of(state)
        """The entries of the state dict other than "state" and "param_groups"."""
        by_key = entries_of(self.rest.pop("state"))
        groups = list(map(entries_of, self.rest.pop("param_groups")[1]))
        keys = [(index, key) for index, group in enumerate(groups) for key in group["params"][1]]
        self.groups = [{k: v for k, v in group.items() if k not in _PER_PARAMETER} for group in groups]
        self.members = {n: (index, shape) for n, (index, _), shape in zip(names, keys, shapes, strict=True)}
        """Each parameter's group index and shape."""
        self.states = {name: by_key.get(key) for name, (_, key) in zip(names, keys, strict=True)}

    def node(self, groups: Sequence[Sequence[Any]], *, numbered: bool = False) -> Node:
        """Builds a node with these parameters in each group. Its state is keyed by name unless `numbered`.

        If it is numbered, None stands for a parameter that has no state yet.
        """
        names = [name for group in groups for name in group]
        keys = range(len(names)) if numbered else names
        pairs = zip(keys, map(self.states.get, names), strict=True)
        states, remaining = {key: state for key, state in pairs if state is not None}, iter(keys)
        members = (["list", [next(remaining) for _ in group]] for group in groups)
        listed = [mapping_of(group | {"params": m}) for group, m in zip(self.groups, members, strict=True)]
        state = mapping_of({"state": mapping_of(states), "param_groups": ["list", listed], **self.rest})
        shapes = [None if name is None else self.members[name][1] for name in names]
        return ["optimizer", state, shapes, self.kind, names]


def is_named(node: Node) -> bool:
    """Whether the node is an optimizer of the standard form in which each parameter has a unique name."""
    return has_standard_form(node) and len({*node[4]} - {None}) == len(node[4])


def has_standard_form(node: Node) -> bool:
    """Whether the node is an optimizer with parameter names and a state dict in torch's standard form.

    Every key of its "state" must be one of its parameters.
    """
    if tag_of(node) != "optimizer" or len(node) < 5 or not has_plain_keys(node[1]):
        return False
    parts: Any = entries_of(node[1])
    state, groups = parts.get("state"), parts.get("param_groups")
    if not (has_plain_keys(state) and tag_of(groups) == "list" and all(map(has_plain_keys, groups[1]))):
        return False
    members: list[Node] = [entries_of(group).get("params") for group in groups[1]]
    if any(tag_of(member) != "list" for member in members):
        return False
    keys = [key for member in members for key in member[1]]
    return _are_plain(keys) and len({*keys}) == len(keys) == len(node[4]) and {*state[1]} <= {*keys}


def is_joined(node: Node) -> bool:
    """Whether an optimizer of the standard form is keyed by name, as `join_optimizers` leaves it."""
    groups = entries_of(node[1])["param_groups"][1]
    keys = [key for group in groups for key in entries_of(group)["params"][1]]
    return bool(keys and keys == node[4])


def has_plain_keys(node: Node) -> bool:
    return tag_of(node) in MAPPINGS and _are_plain(node[1])


def _has_key(node: Node, key: str) -> bool:
    return has_plain_keys(node) and key in node[1]


def _are_plain(keys: list[Node]) -> bool:
    return {*map(type, keys)} <= {int, str}


def entries_of(node: Node) -> dict[Any, Node]:
    return dict(zip(node[1], node[2], strict=True))


def mapping_of(entries: dict[Any, Node]) -> Node:
    return ["dict", list(entries), list(entries.values())]
