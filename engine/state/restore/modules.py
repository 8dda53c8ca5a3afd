"""Matches a saved state dict with a live module, whatever wraps either."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tierctl.engine.state.flatten import deepspeed, sparse_quantized
from tierctl.engine.state.flatten.converters import is_registered
from tierctl.engine.state.flatten.names import Members
from tierctl.engine.state.flatten.tree import TENSORS, Node, is_dense, join, tag_of
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore import bitsandbytes
from tierctl.engine.state.restore.context import (
    ABSENT,
    LENIENT,
    STRICT,
    Build,
    Load,
    blaming,
    built,
    constant,
    how_to_skip,
    require_none_absent,
    some,
)
from tierctl.engine.state.restore.loading_code import LoadingCode, loads_by_copying
from tierctl.engine.state.restore.values import match_tensor, require_packed_to_fit
from tierctl.engine.state.shards.spec import is_dtensor
from tierctl.engine.state.snapshot.file_layout import Stored
from tierctl.errors import Mismatch

if TYPE_CHECKING:
    from tierctl.engine.state.restore.matching import Matcher


def match_module(matcher: "Matcher", node: Node, module: Module, path: str) -> tuple[Build, Load]:
    """What does not fit is refused at once, unless the module has loading code of its own to decide that."""
    members = Members().add(module, path)
    if refusal := deepspeed.refusal_of_modules(members):
        raise Mismatch(refusal)
    with blaming(f"{path} cannot show its state"):
        live = module.state_dict()
    code, as_saved = LoadingCode(module), matcher.entries(node)
    saved = _under_live_keys(as_saved, live)
    if matcher.optional:
        saved = {k: entry for k, entry in saved.items() if k in live or join(path, k) not in matcher.optional}
    matcher.targets.learn(module)
    paths = matcher.selection.paths_in_module({**saved, **live}, path)
    selected = {key: inner for key, inner in paths.items() if matcher.selection.touches(inner)}

    def is_refused(key: Any) -> bool:
        return matcher.is_tentative or type(key) is not str or not code.may_excuse(key)

    _require_none_unexpected([p for key, p in selected.items() if key not in live and is_refused(key)], path)
    require_none_absent([inner for key, inner in selected.items() if key not in saved and is_refused(key)])

    loader = _Loader(module, members.modules, live, path, selected)
    quantization = bitsandbytes.quantization_keys(live)
    builds = {key: constant(value) for key, value in live.items()}
    for key, inner in selected.items():
        if key not in saved:
            loader.absent.add(key)
            del builds[key]
        elif key not in live:
            selected_as = code.live_key(key)
            loader.added[selected_as] = inner
            builds[selected_as] = matcher.match(saved[key], ABSENT, inner, LENIENT)
        elif _fits_plainly(matcher, saved[key], live[key]) and not (
            quantization or str(key).endswith("_extra_state")
        ):
            matcher.targets.fill(matcher.table[saved[key][1]], live[key], inner)
        elif key in quantization or str(key).endswith("_extra_state"):
            builds[key] = matcher.match(saved[key], live[key], inner, LENIENT)
        elif _is_left_to_module(matcher, saved[key], live[key], code, key):
            loader.refitted[key] = matcher.table[saved[key][1]].dtype
            matcher.resized.add(id(code.parameter(key)))
            builds[key] = matcher.match(saved[key], live[key], inner, LENIENT)
        else:
            builds[key] = _match_entry(matcher, saved[key], live[key], inner)
    # The saved versions are filed under the saved keys.
    metadata = matcher.metadata(node) if saved.keys() == as_saved.keys() else None

    def build() -> Any:
        state: Any = OrderedDict(built(builds))
        state._metadata = metadata or getattr(live, "_metadata", None)
        return state

    return build, loader.load


@dataclass
class _Loader:
    """Hands a module its state, and checks what its own loading code made of that."""

    module: Module
    parts: list[Module]
    live: Mapping[str, Any]
    """Its state dict before the restore, which may leave out frozen weights on purpose."""
    path: str
    selected: Mapping[str, str]
    """The path of each key that is restored."""
    absent: set[str] = field(default_factory=set)
    """The keys that the checkpoint lacks."""
    added: dict[str, str] = field(default_factory=dict)
    """The keys that only the checkpoint has, with their paths."""
    refitted: dict[str, torch.dtype] = field(default_factory=dict)
    """The keys whose shape or dtype differs in the checkpoint, with the saved dtype."""

    def load(self, state: Mapping[str, Any]) -> None:
        module, has_other_keys = self.module, bool(self.absent or self.added)
        is_in_place = not has_other_keys and all(state[key] is value for key, value in self.live.items())
        if is_in_place and loads_by_copying(self.parts):
            return  # `load_state_dict` takes time by the square of the number of layers.
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if name in state:
                sparse_quantized.make_room(tensor, state[name])
        bitsandbytes.load_quantization(module, state)
        takes_strict = "strict" in inspect.signature(module.load_state_dict).parameters
        result = (
            module.load_state_dict(state, strict=False) if takes_strict else module.load_state_dict(state)
        )
        if takes_strict and has_other_keys and not hasattr(result, "unexpected_keys"):
            module.load_state_dict(state)  # It does not say what it left out, except by raising.
        require_none_absent(
            [self.selected[k] for k in getattr(result, "missing_keys", ()) if k in self.absent]
        )
        unloaded = getattr(result, "unexpected_keys", ())
        _require_none_unexpected(
            [self.added.get(key, join(self.path, key)) for key in unloaded if key not in self.live], self.path
        )
        if unloaded or self.refitted:
            self._check(state, module.state_dict(), [key for key in unloaded if key in self.selected])

    def _check(self, given: Mapping[str, Any], after: Mapping[str, Any], unloaded: list[str]) -> None:
        """A key that a module saves and does not load is restored only if it now has the saved value."""
        if lost := [self.selected[k] for k in unloaded if not _are_equal(after.get(k), given.get(k))]:
            raise Mismatch(f"{self.path} saves {some(lost)}, but does not load that; {how_to_skip(lost)}")
        for key, dtype in self.refitted.items():
            if (here := getattr(after.get(key), "dtype", dtype)) != dtype:
                raise Mismatch(f"{self.selected[key]} is {dtype} in the checkpoint and {here} here")


def _require_none_unexpected(paths: list[str], module_path: str) -> None:
    if paths:
        raise Mismatch(f"the checkpoint has {some(paths)}, which {module_path} lacks; {how_to_skip(paths)}")


def _are_equal(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return one is other or (type(one) is type(other) and repr(one) == repr(other))
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return bool(one.isclose(other.to(one.device), rtol=0, atol=0, equal_nan=True).all())


def _fits_plainly(matcher: "Matcher", node: Node, live: Any) -> bool:
    """Whether it is the usual entry: an ordinary tensor of the saved shape and dtype."""
    if type(live) is not Tensor or tag_of(node) != "tensor" or live.is_nested:
        return False
    stored: Stored = matcher.table[node[1]]
    return stored.dtype == live.dtype and stored.shape == live.shape


def _is_left_to_module(matcher: "Matcher", node: Node, live: Any, code: LoadingCode, key: Any) -> bool:
    """Whether it is a tensor of another shape or dtype, which the module's own code may take."""
    if tag_of(node) not in TENSORS or not isinstance(live, Tensor) or is_lazy(live) or not is_dense(live):
        return False
    stored = matcher.table[node[1]]
    if (
        (stored.shape == live.shape and stored.dtype == live.dtype)
        or is_dtensor(live)
        or type(key) is not str
    ):
        return False
    return code.may_retype(key) if stored.shape == live.shape else code.may_take(key)


def _match_entry(matcher: "Matcher", node: Node, live: Any, path: str) -> Build:
    if not isinstance(live, Tensor) or is_registered(type(live)):
        return matcher.match(node, live, path, LENIENT)
    if tag_of(node) in TENSORS:
        if not is_lazy(live):
            return match_tensor(matcher, node, live, path, STRICT)
        if (saved := matcher.table[node[1]].dtype) != live.dtype:
            raise Mismatch(f"{path} is {saved} in the checkpoint and {live.dtype} here")
        return matcher.match(
            node, ABSENT, path, LENIENT
        )  # A lazy module takes its shapes from what it loads.
    if tag_of(node) != "custom" or node[1] != sparse_quantized.PACKED.name:
        raise Mismatch(f"{path} is a tensor here, but not in the checkpoint")
    require_packed_to_fit(matcher, node, live, path)
    return matcher.match(node, live, path, LENIENT)


def _under_live_keys(saved: dict[Any, Node], live: Mapping[Any, Any]) -> dict[Any, Node]:
    """Unchanged where leaving out the wrappers would make two keys one."""
    if saved.keys() == live.keys():
        return saved
    here = {without_wrappers(key): key for key in live}
    renamed = {here.get(without_wrappers(key), key): node for key, node in saved.items()}
    return renamed if len(here) == len(live) and len(renamed) == len(saved) else saved
