"""Looks up dotted paths in a live state and in a saved tree, whose keys may themselves contain dots."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar

from torch.optim import Optimizer

from tierctl.engine.state.flatten.converters import converter_for
from tierctl.engine.state.flatten.selection import with_ancestors
from tierctl.engine.state.flatten.state_adapters import StateAdapter, with_adapters
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    SEQUENCES,
    Node,
    as_stateful,
    has_fields,
    is_by_key,
    join,
    tag_of,
)
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.context import ABSENT, template_of

B = TypeVar("B", bound="Branch[Any]")


class Branch(ABC, Generic[B]):
    """A value under `key` in its container. Its children are listed when they are first needed."""

    def __init__(self, key: Any) -> None:
        self.key = key

    @abstractmethod
    def _list_children(self) -> list[B] | None:
        """Returns None for a value that is not a container."""

    @cached_property
    def children(self) -> dict[str, B] | None:
        """The children by the text of their keys, without wrappers' names unless that would merge two."""
        if (listed := self._list_children()) is None:
            return None
        spellings = (str,) if self.key is ABSENT else (without_wrappers, str)
        indexes = ({spell(child.key): child for child in listed} for spell in spellings)
        return next((index for index in indexes if len(index) == len(listed)), None)

    def step(self, path: str) -> tuple[str, str] | None:
        """Splits `path` into the name of the child that it is or is inside, and the rest."""
        name = next((name for name in reversed(with_ancestors(path)) if name in (self.children or ())), None)
        return None if name is None else (name, path[len(name) + 1 :])

    def deepest(self, path: str) -> tuple[Any, str]:
        """Follows `path` as far as possible. Returns the branch reached, and the rest of the path."""
        if path and self.children and (step := self.step(path)):
            return self.children[step[0]].deepest(step[1])
        return self, path

    def has(self, path: str) -> bool:
        """Whether anything is at or below `path`."""
        branch, rest = self.deepest(path)
        return not rest or rest in branch._prefixes

    @cached_property
    def _prefixes(self) -> set[str]:
        return {prefix for name in self.children or () for prefix in with_ancestors(name)}


class LiveBranch(Branch["LiveBranch"]):
    """A value of a live state. An object's children are the entries of its state dict."""

    def __init__(self, key: Any, value: Any) -> None:
        super().__init__(key)
        self.value = value

    @classmethod
    def of(cls, state: Mapping[Any, Any]) -> "LiveBranch":
        return cls(ABSENT, with_adapters(state))

    def may_have(self, path: str) -> bool:
        """Like `has`, but also true inside a placeholder, and inside an object that shows no children."""
        branch, _ = self.deepest(path)
        is_open = branch.value is None or branch.children == {}
        return self.has(path) or (branch is not self and is_open)

    def adapter_around(self, path: str) -> str | None:
        """Returns the path of the adapter that contains `path`, if it cannot follow changes to the model."""
        branch, rest = self.deepest(path)
        return path.removesuffix(f".{rest}") if rest and _is_closed(as_stateful(branch.value)) else None

    def _list_children(self) -> list["LiveBranch"] | None:
        value, stateful = self.value, as_stateful(self.value)
        if stateful is not None:
            is_closed = isinstance(stateful, Optimizer) or _is_closed(stateful)
            value = ABSENT if is_closed else template_of(stateful.state_dict)
            value = {} if value is ABSENT else value
        elif (converter := converter_for(value)) and converter.is_container:
            value = converter.encode(value)
        if not isinstance(value, Mapping | list | tuple):
            return None
        return [
            LiveBranch(*item) for item in (value.items() if isinstance(value, Mapping) else enumerate(value))
        ]


class SavedBranch(Branch["SavedBranch"]):
    """A node of a saved tree, whose children can be removed and added."""

    def __init__(self, key: Any, node: Node) -> None:
        super().__init__(key)
        self.node = node
        self.is_changed = False

    @property
    def is_list(self) -> bool:
        return tag_of(_container_in(self.node)) in SEQUENCES

    def leaves(self, path: str) -> Iterable[str]:
        """Returns the paths of the values inside this one, which is at `path`."""
        inner = (self.children or {}).items()
        return [leaf for name, child in inner for leaf in child.leaves(join(path, name))] or [path]

    def rebuilt(self) -> Node:
        """Returns the node with its present children. In a list, ABSENT marks an index that has none."""
        if not self.is_changed:
            return self.node
        kept = [c for c in (self.children or {}).values() if c.children or not c.is_changed]
        old = _container_in(self.node)
        if self.is_list and all(type(child.key) is int for child in kept):
            items = {child.key: child.rebuilt() for child in kept}
            new = [old[0], [items.get(index, ABSENT) for index in range(max(items, default=-1) + 1)]]
        else:
            new = ["dict", [child.key for child in kept], [child.rebuilt() for child in kept]]
            if old[0] == "ordered":  # A module's versions are listed under the old names, and so are dropped.
                new = ["ordered", *new[1:], old[3] and ["dict", [], []]]
        return _with_container(self.node, new)

    def _list_children(self) -> list["SavedBranch"] | None:
        node = _container_in(self.node)
        if tag_of(node) in SEQUENCES:
            return [SavedBranch(*item) for item in enumerate(node[1])]
        return list(map(SavedBranch, node[1], node[2])) if tag_of(node) in MAPPINGS else None


def _is_closed(stateful: Any) -> bool:
    return isinstance(stateful, StateAdapter) and not stateful.follows_changes


def _index_of_content(node: Node) -> int | None:
    """For a node that wraps a container, such as an object's, returns the index of that container."""
    return 1 if tag_of(node) == "object" else 2 if is_by_key(node) or has_fields(node) else None


def _container_in(node: Node) -> Node:
    return node if (index := _index_of_content(node)) is None else _container_in(node[index])


def _with_container(node: Node, container: Node) -> Node:
    if (index := _index_of_content(node)) is None:
        return container
    return [*node[:index], _with_container(node[index], container), *node[index + 1 :]]
