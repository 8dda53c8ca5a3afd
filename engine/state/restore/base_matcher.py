"""The state of one matching pass, and the helpers with which the matchers of each kind of value recurse."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tierctl.engine.state.flatten.selection import Selection, is_within
from tierctl.engine.state.flatten.state_adapters import StateAdapter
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
from tierctl.engine.state.restore.changes import Changes, bare_path
from tierctl.engine.state.restore.context import ABSENT, LENIENT, Build, Context, constant
from tierctl.engine.state.restore.differences import (
    MISSING,
    OTHER,
    RESIZED,
    SHAPE,
    SPARE,
    UNEXPECTED,
    Difference,
    live_form,
    saved_form,
)
from tierctl.engine.state.restore.live_names import LiveNames
from tierctl.engine.state.restore.mismatches import skippable
from tierctl.engine.state.restore.parameter_order import Alignment
from tierctl.engine.state.restore.targets import Targets
from tierctl.engine.state.shards.shard import Shard
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.errors import Corrupt, Mismatch


@dataclass
class BaseMatcher(ABC):
    """Matches saved nodes with live values. `Matcher` adds the choice of a matcher for each kind of node.

    Matching only runs checks, and registers each tensor's destination with `targets`. It does not change the
    live state: the reads and the `Build` functions do that later. What does not fit is added to
    `differences`, and matching continues. Only for a new tree is it raised.
    """

    table: list[StoredTensor]
    targets: Targets
    selection: Selection
    optional: Collection[str] = ()
    """The paths that only some ranks saved. They are restored only if the live state has them."""
    changes: Changes = field(default_factory=Changes)
    has_swap: bool = False
    """Whether `rename` has exchanged the names of some values in the tree."""
    is_tentative: bool = False
    """Whether the tree may be another pipeline stage's, so that every name must match exactly."""
    is_partial: bool = False
    """Whether the tree is that of one part among several, so that it may lack entries of a `ByKey`."""
    is_new_tree: bool = False
    """Whether there is no live state, so that a value whose class is not imported may become plain data."""

    def __post_init__(self) -> None:
        self.has_accelerator_tensors = not all(stored.on_host for stored in self.table)
        self.has_shards = any(stored.sharding and stored.is_shard for stored in self.table)
        self.arrays: dict[object, Build] = {}
        """The arrays matched so far, so that one that was saved twice is restored as one object."""
        self.names = LiveNames({}, self.selection)
        self.reshaped: set[int] = set()
        """The ids of the parameters that their modules may reshape while loading."""
        self.final_builds: list[Build] = []
        """Builds to call after all the others."""
        self.tree: Node = None
        self.differences: list[Difference] = []
        self.cause: BaseException | None = None
        """The first exception from the user's code that has become one of the differences."""
        self.taken: list[str] = []
        """As in `Report`."""
        self.loaded: dict[str, bool] = {}
        """For each model, by its path, whether this rank loads any of its weights."""
        self.regrouped: dict[int, Alignment] = {}
        """The optimizers that have gained or lost groups, by id."""
        self._adapter = ""
        self._checks: list[tuple[str, Callable[[], None]]] = []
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
            elif key in saved and context.strict:
                builds[key] = self.attempt(
                    inner, partial(self.match, saved[key], live.get(key, ABSENT), inner, context)
                )
            elif key in saved:
                builds[key] = self.match(saved[key], live.get(key, ABSENT), inner, context)
            elif context.strict and any(map(_has_state, leaves(live[key]))):
                builds[key] = constant(live[key])
                unsaved.append(key)
        if unsaved:
            spare = [key for key in saved if key in builds and key not in live]
            for key in spare:
                self.note(SPARE, paths[key], holder=path, form=saved_form(saved[key], self.table))
            is_model = "." not in path and (spare or not saved.keys() & live.keys())
            for key in unsaved:
                model = path if is_model and isinstance(live[key], Tensor | Shard) else ""
                self.note_missing(paths[key], live[key], path, model)
        return builds

    def attempt(self, path: str, match: Callable[[], Build]) -> Build:
        """Calls `match` for the value at `path`, and turns its `Mismatch` into a difference."""
        try:
            return match()
        except Mismatch as error:
            self.note_error(error, path)
            return constant(None)

    def after_all(self, check: Callable[[], None]) -> None:
        """Has `run_checks` call `check`, once the whole state has been matched."""
        self._checks.append((self._adapter, check))

    def run_checks(self) -> None:
        checks, self._checks = self._checks, []  # They refer to the matcher, and would keep it alive.
        for adapter, check in checks:
            self._adapter = adapter
            check()
        self._adapter = ""

    def note(self, kind: str, path: str, problem: str = "", **fields: str) -> None:
        self.differences.append(Difference(kind, path, problem, adapter=self._adapter, **fields))

    def note_error(self, error: Mismatch, path: str) -> None:
        """Notes a difference that only `skip` resolves. `path` is used unless the error has paths."""
        self.cause = self.cause or error.__cause__
        for inner, problem in (error.mismatched or {path: str(error)}).items():
            self.note(OTHER, inner, problem)

    def note_missing(self, path: str, live: Any, holder: str, model: str) -> None:
        self.selection.mark_seen_below(path)
        self.note(MISSING, path, holder=holder, form=live_form(live), model=model)

    def note_taken(self, path: str, live: Tensor | Shard) -> None:
        """Notes that a live tensor is restored. A dict of tensors may be a model's weights."""
        self.taken.append(path)
        if "." in path or isinstance(live, Shard) or is_trainable(live):
            self.loaded.setdefault(path.partition(".")[0], True)  # A module has judged for itself.

    def leave_out(self, node: Node, path: str, is_needed: Callable[[StoredTensor], object]) -> None:
        """Notes that this rank does not restore `node`. Another must restore its tensors that are needed."""
        self.selection.ignore_below(path)
        for inner, tensor in tensor_nodes(node, path):
            if is_needed(stored := self.table[tensor[1]]) and self.selection.touches(inner):
                form = saved_form(tensor, self.table)
                self.note(UNEXPECTED, inner, holder=path.partition(".")[0], form=form, tensor=stored.name)

    def allows_shape(self, stored: StoredTensor, shape: Sequence[int], path: str) -> bool:
        """Notes that the live tensor has another shape than `stored`. Returns whether that is allowed."""
        problem = f"{path} has shape {list(stored.shape)} in the checkpoint and {list(shape)} here"
        is_allowed = self.may_resize(stored, shape)
        self.note(
            RESIZED if is_allowed else SHAPE if len(shape) == len(stored.shape) else OTHER, path, problem
        )
        return is_allowed

    def may_resize(self, stored: StoredTensor, shape: Sequence[int]) -> bool:
        """Whether the live tensor has another shape, and `resize` names any path of the saved one."""
        if not self.can_resize or len(shape) != len(stored.shape):
            return False
        return stored.shape != tuple(shape) and stored.number in self._resizable

    def is_to_resize(self, path: str) -> bool:
        """Whether `resize` may mean this path. Inside an adapter, paths are not those of the user's model."""
        inside = (is_within(named, self._adapter) for named in self.changes.resize)
        return self.changes.resizes(path) or any(inside)

    @property
    def can_resize(self) -> bool:
        return bool(self.changes.resize) and not self._adapter

    @cached_property
    def saved_tensors(self) -> dict[str, StoredTensor]:
        """The tensors of the tree, by their paths without wrappers' names."""
        return {bare_path(path): self.table[node[1]] for path, node in tensor_nodes(self.tree, "")}

    @cached_property
    def _resizable(self) -> set[int]:
        return {stored.number for path, stored in self.saved_tensors.items() if self.changes.resizes(path)}

    @contextmanager
    def inside(self, path: str, adapter: StateAdapter) -> Iterator[None]:
        """Marks the differences that are found in the block, if the adapter cannot follow such changes."""
        outer = self._adapter
        self._adapter = outer or ("" if adapter.follows_changes else path)
        try:
            yield
        finally:
            self._adapter = outer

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
            keys = [self._key(key) for key in keys]
        try:
            return dict(zip(keys, node[2], strict=True))
        except TypeError:
            if SimpleNamespace in map(type, keys):
                raise Mismatch("a dict has a dataclass as a key; import that class first") from None
            raise Corrupt("the record has a dict with an unhashable key") from None

    def _key(self, node: Node) -> Any:
        may_be_unregistered = self.is_new_tree and tag_of(node) in ("custom", "tuple")
        return as_hashable(self.plain(node)) if may_be_unregistered else self.plain(node)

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


def as_hashable(value: Any) -> Any:
    """Returns the plain data of an unregistered key or set member, with tuples for lists and dicts."""
    if type(value) not in (list, tuple, dict, set):
        return value
    return (frozenset if type(value) is set else tuple)(
        map(as_hashable, value.items() if type(value) is dict else value)
    )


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
