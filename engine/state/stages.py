"""The optimizers of a pipeline's stages: joined into one by their parameters' names, and split anew.

A parameter's name is its path in the state. A joined optimizer has these where others have numbers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from tierctl.engine.state.context import how_to_skip, some
from tierctl.engine.state.selection import without_wrappers
from tierctl.engine.state.tree import MAPPINGS, Flattened, Node, join, parameters_of, tag_of
from tierctl.errors import Mismatch

Names = Mapping[int, str]
"""By the id of each parameter."""

_MEMBERS = ("params", "param_names")


def parameter_names(modules: Iterable[tuple[str, Module]]) -> Names:
    names: dict[int, str] = {}
    for path, module in modules:
        for name, parameter in module.named_parameters():
            names.setdefault(id(parameter), join(path, without_wrappers(name)))
    return names


def modules_in(value: Any, path: str = "") -> Iterator[tuple[str, Module]]:
    if isinstance(value, Module):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from modules_in(item, join(path, key))


def name_optimizers(flat: Flattened) -> None:
    """Add the names to the node of each optimizer whose parameters are all in the state's modules."""
    known = parameter_names(flat.modules.items()) if flat.unsplit_optimizers else {}
    for optimizer, node in flat.unsplit_optimizers.items():
        if (names := _names_of(optimizer, known)) is not None:
            node.append(names)


def are_of_stages(first: Node, second: Node) -> bool:
    """Whether these are optimizers of one kind that can be joined, and must be."""
    if not (_is_named(first) and _is_named(second) and first[3] == second[3]):
        return False
    return first[4] != second[4] or _is_joined(first) or _is_joined(second)


def joined(first: Node, second: Node, merge: Callable[[Node, Node], Node]) -> Node | None:
    """`merge` gets whatever both have. None if their groups do not correspond."""
    ours, theirs = _Named(first), _Named(second)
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


def fitted(node: Node, optimizer: Optimizer, known: Callable[[], Names], path: str) -> Node:
    """The node as this very optimizer would have saved it."""
    if not _is_named(node):
        return node
    names, skip = _names_of(optimizer, known()), how_to_skip([path])
    if not _is_joined(node):
        if names is not None and names != node[4] and len(names) == len(node[4]):
            raise Mismatch(f"{path} has other parameters than in the checkpoint, or in another order; {skip}")
        return node
    if names is None:
        raise Mismatch(
            f"{path} was split over the stages of a pipeline, and is matched by the names of its parameters, "
            f"so their modules must be in the state; {skip}"
        )
    saved, rest = _Named(node), iter(names)
    groups = [[next(rest) for _ in group["params"]] for group in optimizer.param_groups]
    if absent := [name for name in names if name not in saved.places]:
        raise Mismatch(f"the checkpoint's {path} is not for {some(absent)}; {skip}")
    if len(groups) != len(saved.groups) or any(
        saved.places[name][0] != index for index, group in enumerate(groups) for name in group
    ):
        raise Mismatch(f"{path} has its parameters in other groups than in the checkpoint; {skip}")
    return saved.node(groups, numbered=True)


class _Named:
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


def _names_of(optimizer: Optimizer, known: Names) -> list[str] | None:
    parameters = parameters_of(optimizer)
    names = [known[id(parameter)] for parameter in parameters if id(parameter) in known]
    return names if len({*names}) == len(parameters) else None


def _is_named(node: Node) -> bool:
    """And shaped as torch's own are, with no state but that of its parameters."""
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


def _is_joined(node: Node) -> bool:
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
