"""Walks a saved tree beside a live state. Nothing changes until all of it is known to fit."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    OBJECTS,
    SCALARS,
    SEQUENCES,
    TENSORS,
    Node,
    as_stateful,
    is_plain,
    is_trainable,
    join,
    leaves,
    tag_of,
)
from tierctl.engine.state.restore.context import (
    ABSENT,
    LENIENT,
    OWNED,
    Build,
    Context,
    built,
    constant,
    how_to_skip,
    require_none_absent,
)
from tierctl.engine.state.restore.objects import match_new_generator, match_object
from tierctl.engine.state.restore.reordering import LiveNames
from tierctl.engine.state.restore.targets import Targets
from tierctl.engine.state.restore.values import match_array, match_converted, match_tensor
from tierctl.engine.state.snapshot.file_layout import Stored
from tierctl.errors import Corrupt, Mismatch


class Matcher:
    """Matching checks, and tells `targets` where tensors are to go. Only the builds change anything."""

    def __init__(
        self,
        table: list[Stored],
        targets: Targets,
        selection: Selection,
        optional: Collection[str] = (),
        *,
        is_tentative: bool = False,
    ) -> None:
        """What lies at an `optional` path was another rank's, unless the live state has it too."""
        self.optional = optional
        self.is_tentative = is_tentative
        """The tree may be another pipeline stage's, so that every name must match exactly."""
        self.table = table
        self.targets = targets
        self.selection = selection
        self.has_accelerator_tensors = not all(stored.on_host for stored in table)
        self.arrays: dict[object, Build] = {}
        """Those matched so far, so that one that was saved twice comes back as one."""
        self.names = LiveNames({}, selection)
        self.resized: set[int] = set()
        """The ids of the parameters that their modules will give another shape."""
        self.checks: list[Callable[[], None]] = []
        """Made once the whole state is matched."""
        self._reused: set[int] = set()
        self._last: list[Build] = []

    def into(self, tree: Node, state: MutableMapping[Any, Any]) -> Build:
        """What the checkpoint has beyond the keys of `state` is left out, unless `only` names it."""
        self.names = LiveNames(state, self.selection)
        saved = self.entries(tree)
        keys = [key for key in {**saved, **state} if self.selection.touches(str(key))]
        require_none_absent([str(key) for key in keys if key not in saved])
        builds = {}
        for key in keys:
            if key in state or self.selection.has_only:
                builds[key] = self.match(saved[key], state.get(key, ABSENT), str(key), OWNED)
            else:
                self.selection.pass_over(str(key))
        for check in self.checks:
            check()
        self.selection.require_all_used()
        self.targets.holders += self.names.modules

        def build() -> None:
            for key, value in built(builds).items():
                if state.get(key, ABSENT) is not value:
                    state[key] = value
            for load in self._last:
                load()

        return build

    def alone(self, tree: Node) -> Build:
        build = self.match(tree, ABSENT, "", LENIENT)
        self.selection.require_all_used()
        return build

    def match(self, node: Node, live: Any, path: str, context: Context) -> Build:
        if type(node) in SCALARS and (live is ABSENT or type(live) in SCALARS):
            return constant(node)
        tag = node[0] if type(node) is list else None
        if tag in TENSORS and (live is ABSENT or isinstance(live, Tensor)):
            return match_tensor(self, node, live, path, context)
        if live is ABSENT and tag in MAPPINGS:
            return self._mapping(node, {}, path, context)
        if live is not ABSENT and as_stateful(live) is not None:
            if context.strict or tag in OBJECTS:
                return match_object(self, node, live, path, context)
            live = ABSENT
        if tag in ("object", "optimizer"):
            return self.match(node[1], live, path, context)
        if tag == "custom":
            return match_converted(self, node, live, path, context)
        if tag in SEQUENCES and isinstance(live, list | tuple):
            return self._sequence(node, live, path, context)
        if tag in MAPPINGS and isinstance(live, Mapping):
            return self._mapping(node, live, path, context)
        self.require_replaceable(live, path, context)
        return self._anew(node, live, path, context)

    def children(
        self,
        saved: dict[Any, Node],
        live: Mapping[Any, Any],
        path: str,
        context: Context,
        match: Callable[[Any, Node, Any, str], Build] | None = None,
        *,
        of_module: bool = False,
    ) -> dict[Any, Build]:
        """What is not selected keeps its live value.

        `match` stands in for the usual matching, and gets a child's key, node, live value and path.
        """
        builds = {}
        surplus = []
        keys = {**saved, **live}
        prefix = f"{path}." if path else ""
        paths = self.selection.paths_in_module(keys, path) if of_module else {k: f"{prefix}{k}" for k in keys}
        is_everything = self.selection.is_everything
        for key, inner in paths.items():
            if key not in live and context.strict and join(path, key) in self.optional:
                self.selection.pass_over(inner)
            elif not (is_everything or self.selection.touches(inner)):
                if key in live:
                    builds[key] = constant(live[key])
            elif key in saved and match:
                builds[key] = match(key, saved[key], live.get(key, ABSENT), inner)
            elif key in saved:
                builds[key] = self.match(saved[key], live.get(key, ABSENT), inner, context)
            elif context.strict and any(
                isinstance(v, Tensor) or as_stateful(v) is not None for v in leaves(live[key])
            ):
                surplus.append(inner)
        require_none_absent(surplus)
        return builds

    def plain(self, node: Node, path: str = "") -> Any:
        """The whole value, at once, of a node that holds no tensor."""
        if tag_of(node) is None:
            return node
        if not is_plain(node):
            raise Corrupt(f"the record has a tensor or an object in place of {path or 'plain data'}")
        matcher = self if self.selection.is_everything else Matcher([], self.targets, Selection())
        return matcher.match(node, ABSENT, path, LENIENT)()

    def entries(self, node: Node) -> dict[Any, Node]:
        """The children of a mapping's node, by key."""
        keys = node[1]
        if list in map(type, keys):
            keys = list(map(self.plain, keys))
            if not all(map(_is_hashable, keys)):
                raise Corrupt("the record has a dict with a key that no dict can have")
        return dict(zip(keys, node[2], strict=True))

    def metadata(self, node: Node) -> OrderedDict[str, Any] | None:
        """The `_metadata` of a module's state dict."""
        if node[0] != "ordered" or node[3] is None:
            return None
        versions = self.entries(node[3])
        if not all(type(version) is int or is_plain(version) for version in versions.values()):
            return None
        return OrderedDict(
            (part, {"version": v} if type(v) is int else self.plain(v)) for part, v in versions.items()
        )

    def may_reuse(self, live: Any, context: Context) -> bool:
        """The caller may hold on to a container of its own, but could have used one as two placeholders."""
        if not context.owned or id(live) in self._reused:
            return False
        self._reused.add(id(live))
        return True

    def load_last(self, load: Build) -> None:
        self._last.append(load)

    def require_replaceable(self, live: Any, path: str, context: Context) -> None:
        if context.strict and _is_in_use(live):
            raise Mismatch(
                f"{path} is a {type(live).__name__} here, but something else in the checkpoint; "
                + how_to_skip([path])
            )

    def _anew(self, node: Node, live: Any, path: str, context: Context) -> Build:
        tag = tag_of(node)
        if tag is None:
            return constant(node)
        if tag in TENSORS:
            return match_tensor(self, node, ABSENT, path, context)
        if tag == "array":
            return match_array(self, node, live, context)
        if tag == "generator":
            return match_new_generator(self, node, path)
        if tag in SEQUENCES:
            return self._sequence(node, (), path, context)
        return self._mapping(node, {}, path, context)

    def _sequence(self, node: Node, live: list[Any] | tuple[Any, ...], path: str, context: Context) -> Build:
        tag, nodes = node
        if self.selection.is_everything and {*map(type, nodes), *map(type, live)} <= SCALARS:
            items = constant(nodes)  # A long list of numbers needs no walk.
        else:
            # A list may have grown since the save, as a history does, and then just shrinks again.
            staying = {
                index: item
                for index, item in enumerate(live)
                if index < len(nodes) or not self.selection.touches(join(path, index)) or _is_in_use(item)
            }
            items = _in_order(self.children(dict(enumerate(nodes)), staying, path, context))
        if tag == "tuple":
            return lambda: tuple(items())
        result = live if type(live) is list and self.may_reuse(live, context) else []

        def build() -> list[Any]:
            result[:] = items()
            return result

        return build

    def _mapping(self, node: Node, live: Mapping[Any, Any], path: str, context: Context) -> Build:
        metadata = self.metadata(node)
        builds = self.children(self.entries(node), live, path, context, of_module=metadata is not None)
        kind = OrderedDict if node[0] == "ordered" else dict
        result: Any = live if type(live) is kind and self.may_reuse(live, context) else kind()

        def build() -> Any:
            content = built(builds)
            result.clear()
            result.update(content)
            if metadata is not None:
                result._metadata = metadata
            return result

        return build


def _in_order(builds: dict[int, Build]) -> Build:
    """None stands in for items that were not selected, so that the others keep their positions."""
    return lambda: [builds[i]() if i in builds else None for i in range(max(builds, default=-1) + 1)]


def _is_hashable(key: Any) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _is_in_use(value: Any) -> bool:
    """Whether training would go on with some of it, unrestored, if the state merely dropped it."""
    return any(
        is_trainable(v) if isinstance(v, Tensor) else as_stateful(v) is not None for v in leaves(value)
    )
