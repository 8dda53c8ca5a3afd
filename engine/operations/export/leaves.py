"""Flattens a saved tree into leaves with dotted paths, and selects the leaves under one key."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from tierctl.engine.operations.export.source import Source
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    SEQUENCES,
    TENSORS,
    Node,
    is_plain,
    join,
    tag_of,
    weights_of,
)
from tierctl.engine.state.flatten.wrappers import PRIVATE_WRAPPERS, without_private_wrappers
from tierctl.errors import UsageError
from tierctl.tiers.format.shards import BY_KEY

_DICT_LIKE = ("counter", "defaultdict", BY_KEY)
_MAX_LISTED = 40

Path = tuple[str | int, ...]
"""The keys and list positions that lead to a value. A module's key may itself contain dots."""


class Leaf(NamedTuple):
    """One value of the saved tree, with its path."""

    node: Node
    saved: Path
    added: tuple[int, ...]
    """The positions of the words that wrappers such as DDP added to the dotted path."""
    differed: str | None
    """The path, at or above this leaf, at which the ranks had different values."""

    @property
    def bare(self) -> Path:
        """The path without the words that wrappers added."""
        positions = count()

        def strip(key: str | int) -> str | int:
            kept = [word for word in str(key).split(".") if next(positions) not in self.added]
            return ".".join(kept) if isinstance(key, str) else key

        return tuple(map(strip, self.saved)) if self.added else self.saved

    def is_under(self, key: str) -> bool:
        """Whether the leaf is at or under `key`, which may be spelt with or without the wrappers."""
        return not key or any(f"{dotted(path)}.".startswith(f"{key}.") for path in (self.bare, self.saved))

    def name_within(self, key: str, *, bare: bool) -> str:
        """The leaf's name relative to `key`. The leaf that is `key` itself keeps its last word."""
        words, last = dotted(self.saved).split("."), key.count(".")
        kept = [position for position in range(len(words)) if position not in self.added]
        if not f"{dotted(self.saved)}.".startswith(f"{key}."):
            last = kept[last]
        return ".".join(words[at] for at in (kept if bare else range(len(words))) if at > last) or words[-1]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def leaves_of(source: Source, *, as_dcp: bool) -> list[Leaf]:
    """The tree's leaves.

    With `as_dcp`, tuples and lists without tensors or mappings are leaves, as in DCP.
    """
    wrapped = {without_private_wrappers(path): is_wrapper for path, is_wrapper in source.wrapped.items()}

    def walk(
        node: Node, saved: Path, added: tuple[int, ...], at: str, differed: str | None
    ) -> Iterator[Leaf]:
        differed = differed or (at if at in source.differing else None)
        node = _content(node)
        if tag_of(node) in MAPPINGS:
            keys = [source.value(key, at) if tag_of(key) else key for key in node[1]]
            wrappers = _wrappers_in(list(map(str, keys)), saved, wrapped)
            for raw, key, own, child in zip(node[1], keys, wrappers, node[2], strict=True):
                yield from walk(child, (*saved, str(key)), (*added, *own), join(at, raw), differed)
        elif _is_walked_by_dcp(node) if as_dcp else tag_of(node) in SEQUENCES and not is_plain(node):
            for index, child in enumerate(node[1]):
                yield from walk(child, (*saved, index), added, join(at, index), differed)
        else:
            inner = (path for path in source.differing if path.startswith(f"{at}."))
            differed = differed or (None if tag_of(node) in TENSORS else next(inner, None))
            yield Leaf(node, saved, added, differed)

    return list(walk(source.tree, (), (), "", None))


def weights_key(tree: Node, key: str) -> str:
    """Returns the path of the weights of the adapter at `key`, or `key` itself if there is none.

    If the state has no "model", that key means the weights of its only adapter.
    """
    weights: dict[str, str] = {}

    def walk(node: Node, path: str) -> None:
        if inner := weights_of(node):
            weights[path] = join(path, inner)
        node = _content(node)
        if tag_of(node) in MAPPINGS or tag_of(node) in SEQUENCES:
            items = zip(node[1], node[2], strict=True) if tag_of(node) in MAPPINGS else enumerate(node[1])
            for name, child in items:
                walk(child, join(path, name))

    walk(tree, "")
    outermost = [name for name in map(str, tree[1]) if name in weights]
    if key == "model" and len(outermost) == 1 and not any(str(k).partition(".")[0] == key for k in tree[1]):
        key = outermost[0]
    while key in weights:
        key = weights[key]
    return key


def within(leaves: Sequence[Leaf], key: str, step: int) -> list[Leaf]:
    """The leaves under `key`. If there are none, the error lists what the nearest existing key has."""
    if found := [leaf for leaf in leaves if leaf.is_under(key)]:
        return found
    outer = key
    while outer and not found:
        outer = outer.rpartition(".")[0]
        found = [leaf for leaf in leaves if leaf.is_under(outer)]
    names = (leaf.name_within(outer, bare=True) if outer else dotted(leaf.bare) for leaf in found)
    known = list(dict.fromkeys(join(outer, name.partition(".")[0]) for name in names))
    if outer and any(outer in (dotted(leaf.bare), dotted(leaf.saved)) for leaf in found):
        known = [outer]
    more = f" and {len(known) - _MAX_LISTED} more" if known[_MAX_LISTED:] else ""
    what = f'no "{key}"' if key else "nothing to export"
    raise UsageError(f"step {step} has {what}; it has {', '.join(known[:_MAX_LISTED]) or 'no values'}{more}")


def _content(node: Node) -> Node:
    """Unwraps an object to its state dict, a registered value to its data, and a dataclass to a dict."""
    while True:
        if tag_of(node) in ("object", "optimizer"):
            node = node[1]
        elif tag_of(node) == "custom" and (
            node[1] in _DICT_LIKE
            or node[1].startswith("user:")
            or (node[1] == "dataclass" and not is_plain(node))
        ):
            node = node[2]
        else:
            return node


def _is_walked_by_dcp(node: Node) -> bool:
    items = map(_content, node[1]) if tag_of(node) == "list" else ()
    return any(tag_of(item) in (*TENSORS, *MAPPINGS) or _is_walked_by_dcp(item) for item in items)


def _wrappers_in(keys: list[str], path: Path, wrapped: Mapping[str, bool]) -> Iterator[list[int]]:
    """For each key, the positions of the words that wrappers added.

    If a plain dict was saved instead of a module, a `module.` prefix on all keys is assumed to be DDP's.
    """
    begins_all = all(without_private_wrappers(key).startswith("module.") for key in keys)
    outer, start = without_private_wrappers(dotted(path)), dotted(path).count(".") + bool(path)
    for key in keys:
        found, inner = [], ""
        for position, word in enumerate(key.split(".")[:-1], start):
            if word in PRIVATE_WRAPPERS:
                found.append(position)
                continue
            inner = join(inner, word)
            if word == "module" and wrapped.get(join(outer, inner), begins_all and inner == word):
                found.append(position)
        yield found
