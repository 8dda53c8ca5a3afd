"""Flattens a saved tree into leaves with dotted paths, and picks those of one key."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tierctl.engine.state.export.source import Source
from tierctl.engine.state.tree import MAPPINGS, SEQUENCES, TENSORS, Node, is_plain, join, tag_of
from tierctl.errors import UsageError

_ALWAYS_WRAPPERS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_DICT_LIKE = ("counter", "defaultdict")
_MOST_LISTED = 40

Path = tuple[str | int, ...]
"""The keys and positions that lead to a value. A module's key has dots of its own."""


class Leaf(NamedTuple):
    node: Node
    saved: Path
    bare: Path
    """Without what wrappers added."""
    differed: str | None
    """The path, at or above it, at which the ranks differed."""

    def lies_in(self, key: str) -> bool:
        return not key or any(f"{dotted(path)}.".startswith(f"{key}.") for path in (self.bare, self.saved))

    def name_within(self, key: str, *, bare: bool) -> str:
        """`key` may be spelt with or without the wrappers. A key's own leaf keeps its last word."""
        saved, kept = dotted(self.saved).split("."), dotted(self.bare).split(".")
        is_as_saved, taken = f"{dotted(self.saved)}.".startswith(f"{key}."), key.count(".") + 1
        # The bare words are the saved ones with some left out, so the two can be walked side by side.
        in_saved = in_kept = 0
        while (in_saved if is_as_saved else in_kept) < taken:
            in_kept += saved[in_saved] == kept[in_kept]
            in_saved += 1
        return ".".join(kept[in_kept:] if bare else saved[in_saved:]) or saved[-1]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def leaves_of(source: Source, *, as_dcp: bool) -> list[Leaf]:
    """`as_dcp` stops where torch's DCP does: at tuples, and at lists without tensors or mappings."""
    wrapped = {_plainly(path): is_so for path, is_so in source.wrapped.items()}

    def walk(node: Node, saved: Path, bare: Path, where: str, differed: str | None) -> Iterator[Leaf]:
        differed = differed or (where if where in source.differing else None)
        node = _content(node)
        if tag_of(node) in MAPPINGS:
            keys = [source.value(key, where) if tag_of(key) else key for key in node[1]]
            bare_keys = _without_wrappers(keys, dotted(saved), wrapped)
            for raw, key, bare_key, child in zip(node[1], keys, bare_keys, node[2], strict=True):
                yield from walk(child, (*saved, str(key)), (*bare, bare_key), join(where, raw), differed)
        elif _is_walked_by_dcp(node) if as_dcp else tag_of(node) in SEQUENCES and not is_plain(node):
            for index, child in enumerate(node[1]):
                yield from walk(child, (*saved, index), (*bare, index), join(where, index), differed)
        else:
            inner = (path for path in source.differing if path.startswith(f"{where}."))
            differed = differed or (None if tag_of(node) in TENSORS else next(inner, None))
            yield Leaf(node, saved, bare, differed)

    return list(walk(source.tree, (), (), "", None))


def within(leaves: Sequence[Leaf], key: str, step: int) -> list[Leaf]:
    """Raises if there are none, with what the nearest known key has."""
    if found := [leaf for leaf in leaves if leaf.lies_in(key)]:
        return found
    outer = key
    while outer and not found:
        outer = outer.rpartition(".")[0]
        found = [leaf for leaf in leaves if leaf.lies_in(outer)]
    names = (leaf.name_within(outer, bare=True) if outer else dotted(leaf.bare) for leaf in found)
    known = list(dict.fromkeys(join(outer, name.partition(".")[0]) for name in names))
    if outer and any(outer in (dotted(leaf.bare), dotted(leaf.saved)) for leaf in found):
        known = [outer]
    more = f" and {len(known) - _MOST_LISTED} more" if known[_MOST_LISTED:] else ""
    what = f'no "{key}"' if key else "nothing to export"
    raise UsageError(f"step {step} has {what}; it has {', '.join(known[:_MOST_LISTED]) or 'no values'}{more}")


def _content(node: Node) -> Node:
    """An object counts as its state dict, and a subclass of dict as a dict."""
    while True:
        if tag_of(node) in ("object", "optimizer"):
            node = node[1]
        elif tag_of(node) == "custom" and node[1] in _DICT_LIKE:
            node = node[2]
        else:
            return node


def _is_walked_by_dcp(node: Node) -> bool:
    items = map(_content, node[1]) if tag_of(node) == "list" else ()
    return any(tag_of(item) in (*TENSORS, *MAPPINGS) or _is_walked_by_dcp(item) for item in items)


def _plainly(path: str) -> str:
    """Activation checkpointing shows in the paths of modules, but not always in their keys."""
    return ".".join(word for word in path.split(".") if word not in _ALWAYS_WRAPPERS)


def _without_wrappers(keys: list[Any], path: str, wrapped: Mapping[str, bool]) -> list[str]:
    """Where the save saw no module but a plain dict, a `module.` that begins all keys is taken for DDP's."""
    parents = [_plainly(str(key).rpartition(".")[0]) for key in keys]
    begins_all = all(parent.partition(".")[0] == "module" for parent in parents)
    outer, bare = _plainly(path), []
    for key, parent in zip(keys, parents, strict=True):
        words = parent.split(".") if parent else []
        kept = [
            word
            for index, word in enumerate(words)
            if word != "module"
            or not wrapped.get(join(outer, ".".join(words[: index + 1])), begins_all and index == 0)
        ]
        bare.append(".".join([*kept, str(key).rpartition(".")[2]]))
    return bare
