"""Walks a saved tree together with a live state, and passes each node to the matcher for its kind."""

from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from tierctl.engine.state.flatten.state_adapters import (
    ByKey,
    Preprocessor,
    StateAdapter,
    adapter_for,
    with_adapters,
)
from tierctl.engine.state.flatten.subclasses import SUBCLASS
from tierctl.engine.state.flatten.tree import (
    MAPPINGS,
    OBJECTS,
    SCALARS,
    SEQUENCES,
    TENSORS,
    Node,
    as_stateful,
    is_by_key,
    is_trainable,
    join,
    leaves,
    tag_of,
)
from tierctl.engine.state.restore.base_matcher import BaseMatcher, is_in_use, require_replaceable
from tierctl.engine.state.restore.context import ABSENT, LENIENT, OWNED, Build, Context, build_all, constant
from tierctl.engine.state.restore.differences import SPARE, saved_form
from tierctl.engine.state.restore.live_names import LiveNames
from tierctl.engine.state.restore.mismatches import require_none_absent
from tierctl.engine.state.restore.objects import match_new_generator, match_object
from tierctl.engine.state.restore.subclasses import match_subclass
from tierctl.engine.state.restore.values import match_array, match_converted, match_shard, match_tensor
from tierctl.engine.state.shards.shard import Shard


class Matcher(BaseMatcher):
    """Matches a whole saved tree. It handles lists and dicts itself."""

    def into(self, tree: Node, state: MutableMapping[Any, Any]) -> Build:
        """Matches `tree` with a live state.

        Saved keys that `state` lacks are ignored, unless `only` names them.
        """
        live = with_adapters(state)
        self.tree, self.names = tree, LiveNames(live, self.selection)
        saved = self.entries(tree)
        keys = [key for key in {**saved, **state} if self.selection.touches(str(key))]
        unsaved = [k for k in keys if k not in saved and not isinstance(adapter_for(state[k]), Preprocessor)]
        for key in unsaved:
            self.note_missing(str(key), live[key], "", str(key) if _has_weights(key, live[key]) else "")
        builds = {}
        for key in filter(saved.__contains__, keys):
            if key in state or self.selection.has_only:
                match = partial(self.match, saved[key], live.get(key, ABSENT), str(key), OWNED)
                builds[key] = self.attempt(str(key), match)
            else:
                self.selection.ignore_below(str(key))
            if unsaved and key not in state:
                self.note(SPARE, str(key), form=saved_form(saved[key], self.table))
        self.run_checks()
        self.targets.holders += self.names.modules

        def build() -> None:
            for key, value in build_all(builds).items():
                if live.get(key, ABSENT) is not value:
                    state[key] = value
            for load in self.final_builds:
                load()

        return build

    def as_new_tree(self, tree: Node) -> Build:
        """Matches `tree` with no live state, so that every value is created."""
        self.is_new_tree = True
        return self.match(tree, ABSENT, "", LENIENT)

    def match(self, node: Node, live: Any, path: str, context: Context) -> Build:
        if type(node) in SCALARS and (live is ABSENT or type(live) in SCALARS):
            return constant(node)
        tag = node[0] if type(node) is list else None
        if tag in TENSORS and (live is ABSENT or isinstance(live, Tensor)):
            return match_tensor(self, node, live, path, context)
        if live is ABSENT and tag in MAPPINGS:
            return self._mapping(node, None, path, context)
        if isinstance(live, Shard):
            return match_shard(self, node, live, path)
        if live is not ABSENT and as_stateful(live) is not None:
            if context.strict or tag in OBJECTS:
                return match_object(self, node, live, path, context)
            live = ABSENT
        if tag in ("object", "optimizer"):
            return self.match(node[1], live, path, context)
        if is_by_key(node) and isinstance(live, Mapping):
            return self._mapping(node[2], live, path, context)
        if tag == "custom":
            return (match_subclass if node[1] == SUBCLASS else match_converted)(
                self, node, live, path, context
            )
        if tag in SEQUENCES and isinstance(live, list | tuple):
            return self._sequence(node, live, path, context)
        if tag in MAPPINGS and isinstance(live, Mapping):
            return self._mapping(node, live, path, context)
        require_replaceable(live, path, context)
        return self._new_value(node, live, path, context)

    def _new_value(self, node: Node, live: Any, path: str, context: Context) -> Build:
        """Matches a node whose value replaces the live one. Only a numpy array may be filled in place."""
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
        return self._mapping(node, None, path, context)

    def _sequence(self, node: Node, live: list[Any] | tuple[Any, ...], path: str, context: Context) -> Build:
        tag, nodes = node
        if self.selection.is_everything and {*map(type, nodes), *map(type, live)} <= SCALARS:
            items = constant(nodes)  # A long list of numbers needs no walk.
        else:
            # A list may have grown since the save, as a history does. The restore truncates it.
            kept = {
                index: item
                for index, item in enumerate(live)
                if index < len(nodes) or not self.selection.touches(join(path, index)) or is_in_use(item)
            }
            saved = {index: item for index, item in enumerate(nodes) if item is not ABSENT}
            items = _in_order(self.children(saved, kept, path, context))
        if tag == "tuple":
            return lambda: tuple(items())
        result = live if type(live) is list and self.may_reuse(live, context) else []

        def build() -> list[Any]:
            result[:] = items()
            return result

        return build

    def _mapping(self, node: Node, live: Mapping[Any, Any] | None, path: str, context: Context) -> Build:
        metadata, saved = self.metadata(node), self.entries(node)
        if (live is not None or context.in_adapter) and (self.has_shards or isinstance(live, ByKey)):
            saved = self._own_entries(saved, {} if live is None else live, path)
        builds = self.children(saved, live or {}, path, context, of_module=metadata is not None)
        kind = OrderedDict if node[0] == "ordered" else dict
        result: Any = live if type(live) is kind and self.may_reuse(live, context) else kind()

        def build() -> Any:
            content = build_all(builds)
            result.clear()
            result.update(content)
            if metadata is not None and (metadata or not hasattr(result, "_metadata")):
                result._metadata = metadata
            return result

        return build

    def _own_entries(self, saved: dict[Any, Node], live: Mapping[Any, Any], path: str) -> dict[Any, Node]:
        """Drops the saved Shards that `live` lacks; for a `ByKey`, all entries that it lacks."""
        by_key = isinstance(live, ByKey)
        if by_key and self.is_partial:
            paths = (join(path, key) for key in live if key not in saved)
            require_none_absent(list(filter(self.selection.would_touch, paths)))
        own = {}
        for key, node in saved.items():
            if key not in live and (by_key or (tag_of(node) == "tensor" and self.table[node[1]].is_shard)):
                self.leave_out(node, join(path, key), lambda stored: stored.sharding)
            else:
                own[key] = node
        if self.optional and any(join(path, key) in self.optional for key in own):
            return {key: own[key] for key in {**live, **own} if key in own}  # No rank saved the merged order.
        return own


def _has_weights(key: object, value: Any) -> bool:
    """Whether a top-level value is or holds weights. A lone tensor, such as a counter, need not be any."""
    if isinstance(value, Tensor):
        return "." in str(key) or is_trainable(value)
    members = (adapter_for(leaf) or leaf for leaf in leaves(value))
    return any(
        isinstance(m, Module | Tensor | Shard) or (isinstance(m, StateAdapter) and m.weights) for m in members
    )


def _in_order(builds: dict[int, Build]) -> Build:
    """Builds a list. An item that was not selected becomes None, so that the others keep their positions."""
    return lambda: [builds[i]() if i in builds else None for i in range(max(builds, default=-1) + 1)]
