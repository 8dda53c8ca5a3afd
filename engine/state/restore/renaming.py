"""Applies `rename` to a saved tree, before the tree is matched with the state."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tierctl.engine.state.flatten.pipeline_optimizers import has_standard_form, with_parameter_names
from tierctl.engine.state.flatten.selection import with_ancestors
from tierctl.engine.state.flatten.tree import MAPPINGS, SEQUENCES, Node, join, tag_of
from tierctl.engine.state.restore.branches import LiveBranch, SavedBranch
from tierctl.engine.state.restore.changes import Rename, bare_path
from tierctl.engine.state.restore.context import ABSENT
from tierctl.engine.state.restore.differences import closed_adapter_note
from tierctl.errors import Mismatch, UsageError

REPLACED_SUFFIX = " (replaced)"
"""Ends the name of an optimizer's parameter whose path `rename` has given to another."""

_NOTHING = LiveBranch("", None)


class Renaming:
    """The entries of `rename` that apply to a checkpoint. They apply at once, and the longest match wins."""

    def __init__(self, entries: Rename) -> None:
        self.entries = entries

    def present(self, path: str) -> str:
        """Returns the path that a saved one has now."""
        old = self.entry_for(bare := bare_path(path)) if self.entries else None
        return path if old is None else self.entries[old] + bare[len(old) :]

    def entry_for(self, path: str) -> str | None:
        return next((outer for outer in reversed(with_ancestors(path)) if outer in self.entries), None)

    @cached_property
    def inverse(self) -> "Renaming":
        return Renaming({new: old for old, new in self.entries.items()})

    def apply(self, tree: Node, live: LiveBranch) -> tuple[Node, list[str]]:
        """Returns the renamed tree, and the paths of the saved values whose place another has taken.

        The live state shows where each container begins on a new path.
        """
        self.require_outside_adapters(live)
        mover = _Mover(self, SavedBranch(ABSENT, self._with_optimizers(tree)))
        return mover.run(live), mover.replaced

    def require_outside_adapters(self, live: LiveBranch) -> None:
        for path in (*self.entries, *self.entries.values()):
            if adapter := live.adapter_around(path):
                raise Mismatch(f"{path} cannot be renamed: {closed_adapter_note(adapter)}")

    def _with_optimizers(self, node: Node) -> Node:
        """Returns the tree with the present names of its optimizers' parameters."""
        tag = tag_of(node)
        if tag == "optimizer" and len(node) > 4:
            names = [name and self.present(name) for name in node[4]]
            moved = {new for old, new in zip(node[4], names, strict=True) if old != new}
            names = [
                new + REPLACED_SUFFIX if new == old and new in moved else new
                for old, new in zip(node[4], names, strict=True)
            ]
            return (
                with_parameter_names(node, names) if moved and has_standard_form(node) else [*node[:4], names]
            )
        if tag in SEQUENCES or tag in MAPPINGS:
            at = 1 if tag in SEQUENCES else 2
            return [*node[:at], list(map(self._with_optimizers, node[at])), *node[at + 1 :]]
        if tag in ("object", "custom"):
            at = 1 if tag == "object" else 2
            return [*node[:at], self._with_optimizers(node[at]), *node[at + 1 :]]
        return node


class _Mover:
    """Takes all the renamed values out of a tree, and then puts each at its new path."""

    def __init__(self, renaming: Renaming, root: SavedBranch) -> None:
        self.replaced: list[str] = []
        self._renaming, self._root = renaming, root
        self._ancestors = {outer for old in renaming.entries for outer in with_ancestors(old)[:-1]}
        self._filled: set[str] = set()

    def run(self, live: LiveBranch) -> Node:
        for old, new, branch in sorted(self._take(self._root, ""), key=lambda move: move[1].count(".")):
            count = len(self.replaced)
            self._put(self._root, live, "", new, branch)
            if "." not in old + new:  # Like any top-level key that the state lacks, it is no difference.
                del self.replaced[count:]
        return self._root.rebuilt()

    def _take(self, container: SavedBranch, path: str) -> Iterator[tuple[str, str, SavedBranch]]:
        """Removes the renamed values in a container, and yields each with its old and its new path."""
        children = container.children or {}
        for name, child in list(children.items()):
            inner = join(path, name)
            if inner in self._ancestors:
                yield from self._take(child, inner)
                container.is_changed |= child.is_changed
            has_own_entry = len(self._renaming.entry_for(inner) or "") > len(path)
            if has_own_entry:  # Otherwise it moves with its container.
                container.is_changed = True
                yield inner, self._renaming.present(inner), children.pop(name)

    def _put(
        self, container: SavedBranch, live: LiveBranch, path: str, rest: str, moved: SavedBranch
    ) -> None:
        """Puts `moved` at `rest` inside `container`, which is at `path` and corresponds to `live`."""
        container.is_changed, children = True, container.children
        assert children is not None
        step = live.step(rest) or container.step(rest) or (None if path else rest.partition(".")[::2])
        if step is None and moved.children and not rest.endswith("_extra_state"):
            for name, child in moved.children.items():  # A state dict has one key for each tensor.
                self._put(container, live, path, join(rest, name), child)
            return
        name, rest = step or (rest, "")
        inner, below = join(path, name), (live.children or {}).get(name)
        key: Any = below.key if below else int(name) if container.is_list and name.isdecimal() else name
        there = children.get(name)
        merges = there and there.children is not None and (rest or (moved.children and not there.is_list))
        if there and not merges:
            if inner in self._filled:
                raise UsageError(f"rename gives the path {inner} to two saved values")
            self.replaced += there.leaves(inner)
        if not (rest or merges):
            moved.key, children[name] = key, moved
            self._filled.add(inner)
            return
        if not (there and merges):
            is_list = below is not None and isinstance(below.value, list | tuple)
            there = children[name] = SavedBranch(key, ["list", []] if is_list else ["dict", [], []])
        for inside, child in [(rest, moved)] if rest else (moved.children or {}).items():
            self._put(there, below or _NOTHING, inner, inside, child)
