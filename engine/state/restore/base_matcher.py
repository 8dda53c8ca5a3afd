"""The state of one matching pass, and the helpers with which the matchers of each kind of value recurse."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import (
    Node,
    as_stateful,
    is_plain,
    is_trainable,
    join,
    leaves,
    tag_of,
    tensor_nodes,
)
from tierctl.engine.state.restore.context import ABSENT, LENIENT, Build, Context, constant
from tierctl.engine.state.restore.mismatches import require_none_absent, skippable
from tierctl.engine.state.restore.parameter_order import LiveNames
from tierctl.engine.state.restore.targets import Targets
from tierctl.engine.state.shards.shard import Shard
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.errors import Corrupt, Mismatch


@dataclass
class BaseMatcher(ABC):
    """Matches saved nodes with live values. `Matcher` adds the choice of a matcher for each kind of node.

    Matching only runs checks, and registers each tensor's destination with `targets`. It does not change the
    live state: the reads and the `Build` functions do that later.
    """

    table: list[StoredTensor]
    targets: Targets
    selection: Selection
    optional: Collection[str] = ()
    """The paths that only some ranks saved. They are restored only if the live state has them."""
    is_tentative: bool = False
    """Whether the tree may be another pipeline stage's, so that every name must match exactly."""
    is_partial: bool = False
    """Whether the tree is that of one part among several, so that it may lack entries of a `ByKey`."""
    may_split: bool = False
    """Whether a module or an optimizer may lack saved tensors, provided that another rank has them."""
    is_new_tree: bool = False
    """Whether there is no live state, so that a value whose class is not imported may become plain data."""

    def __post_init__(self) -> None:
        self.has_accelerator_tensors = not all(stored.on_host for stored in self.table)
        self.has_shards = any(stored.sharding and stored.is_shard for stored in self.table)
        self.arrays: dict[object, Build] = {}
        """The arrays matched so far, so that one that was saved twice is restored as one object."""
        self.names = LiveNames({}, self.selection)
        self.resized: set[int] = set()
        """The ids of the parameters that their modules may reshape while loading."""
        self.checks: list[Callable[[], None]] = []
        """Checks to run once the whole state has been matched."""
        self.final_builds: list[Build] = []
        """Builds to call after all the others."""
        self.left_out: dict[str, StoredTensor] = {}
        """The selected tensors that this rank's state lacks, by path. Some other rank must have each."""
        self._reused: set[int] = set()

    @abstractmethod
    def match(self, node: Node, live: Any, path: str, context: Context) -> Build:
        """Checks that `node` fits `live`, which may be ABSENT, and returns the build that restores it."""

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
        """Matches the items of a container. An item that is not selected keeps its live value.

        `match` replaces the usual matching. It gets an item's key, node, live value and path.
        """
        builds, unsaved = {}, []
        keys = {**saved, **live}
        prefix = f"{path}." if path else ""
        paths = self.selection.paths_in_module(keys, path) if of_module else {k: f"{prefix}{k}" for k in keys}
        is_everything, are_weights = self.selection.is_everything, of_module or context.in_adapter
        for key, inner in paths.items():
            if key not in live and context.strict and join(path, key) in self.optional:
                self.leave_out(saved[key], inner, lambda stored: are_weights or stored.is_shard)
            elif not (is_everything or self.selection.touches(inner)):
                if key in live:
                    builds[key] = constant(live[key])
            elif key in saved and match:
                builds[key] = match(key, saved[key], live.get(key, ABSENT), inner)
            elif key in saved:
                builds[key] = self.match(saved[key], live.get(key, ABSENT), inner, context)
            elif context.strict and any(map(_has_state, leaves(live[key]))):
                unsaved.append(inner)
        require_none_absent(unsaved)
        return builds

    def leave_out(self, node: Node, path: str, is_needed: Callable[[StoredTensor], object] = bool) -> None:
        """Notes that this rank does not restore `node`. Another must restore its tensors that are needed."""
        self.selection.ignore_below(path)
        for inner, tensor in tensor_nodes(node, path):
            if is_needed(stored := self.table[tensor[1]]) and self.selection.touches(inner):
                self.left_out[inner] = stored

    def plain(self, node: Node, path: str = "") -> Any:
        """Returns the whole value of a node that holds no tensor, ignoring the selection."""
        if tag_of(node) is None:
            return node
        if not is_plain(node):
            raise Corrupt(f"the record has a tensor or an object in place of {path or 'plain data'}")
        matcher = self if self.selection.is_everything else replace(self, table=[], selection=Selection())
        return matcher.match(node, ABSENT, path, LENIENT)()

    def entries(self, node: Node) -> dict[Any, Node]:
        """Returns the children of a mapping's node, by key."""
        keys = node[1]
        if list in map(type, keys):
            keys = list(map(self.plain, keys))
        try:
            return dict(zip(keys, node[2], strict=True))
        except TypeError:
            if SimpleNamespace in map(type, keys):
                raise Mismatch("a dict has a dataclass as a key; import that class first") from None
            raise Corrupt("the record has a dict with an unhashable key") from None

    def metadata(self, node: Node) -> OrderedDict[str, Any] | None:
        """Returns the `_metadata` of a module's state dict, if the node has any that is plain data."""
        if node[0] != "ordered" or node[3] is None:
            return None
        versions = self.entries(node[3])
        if not all(type(version) is int or is_plain(version) for version in versions.values()):
            return None
        entries = ({"version": v} if type(v) is int else self.plain(v) for v in versions.values())
        return OrderedDict(zip(versions, entries, strict=True))

    def may_reuse(self, live: Any, context: Context) -> bool:
        """Whether to refill a live container in place, since the caller may hold a reference to it.

        It is true only once for each container, because one placeholder may be used for two values.
        """
        if not context.owned or id(live) in self._reused:
            return False
        self._reused.add(id(live))
        return True


def require_replaceable(live: Any, path: str, context: Context) -> None:
    """Raises if training uses `live`, and so it must not be replaced by a value of another kind."""
    if context.strict and is_in_use(live):
        raise skippable(f"{path} is a {type(live).__name__} here, but something else in the checkpoint", path)


def is_in_use(value: Any) -> bool:
    """Whether `value` contains a trainable tensor or an object with a state dict.

    If a restore replaced or dropped such a value, training would keep using the old, unrestored one.
    """
    return any(is_trainable(v) if isinstance(v, Tensor) else _has_state(v) for v in leaves(value))


def _has_state(value: Any) -> bool:
    return isinstance(value, Tensor | Shard) or as_stateful(value) is not None
