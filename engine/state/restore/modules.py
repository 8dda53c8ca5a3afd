"""Matches a saved state dict with a live module, ignoring wrappers such as DDP on either side."""

import inspect
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tierctl.engine.state.flatten import deepspeed, sparse_quantized
from tierctl.engine.state.flatten.converters import is_registered
from tierctl.engine.state.flatten.names import ModuleMembers
from tierctl.engine.state.flatten.subclasses import SUBCLASS
from tierctl.engine.state.flatten.tree import TENSORS, Node, is_dense, join, tag_of
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore import bitsandbytes
from tierctl.engine.state.restore.base_matcher import BaseMatcher
from tierctl.engine.state.restore.context import ABSENT, LENIENT, STRICT, Build, Load, build_all, constant
from tierctl.engine.state.restore.differences import UNEXPECTED, saved_form
from tierctl.engine.state.restore.load_hooks import LoadHooks, loads_by_copying
from tierctl.engine.state.restore.mismatches import as_mismatch, first_few, skippable
from tierctl.engine.state.restore.values import match_tensor, require_packed_to_fit
from tierctl.engine.state.shards.local import inner_tensors, is_wrapper
from tierctl.engine.state.shards.shard import Shard
from tierctl.errors import Mismatch


def match_module(matcher: BaseMatcher, node: Node, module: Module, path: str) -> tuple[Build, Load]:
    """Returns the build of the module's state dict, and the function that loads it.

    An entry that does not fit is a difference at once, unless the module's own loading code may accept it.
    """
    members = ModuleMembers().add(module, path)
    deepspeed.reject_modules(members, Mismatch)
    with as_mismatch(f"{path} failed in state_dict()"):
        live = module.state_dict()
    hooks, as_saved = LoadHooks(module), matcher.entries(node)
    saved = dict(_under_live_keys(as_saved, live))
    matcher.targets.add_module(module)
    paths = matcher.selection.paths_in_module({**saved, **live}, path)
    selected = {key: inner for key, inner in paths.items() if matcher.selection.touches(inner)}
    loader = _Loader(matcher, module, members, saved, live, path, selected)

    def is_refused(key: Any) -> bool:
        if key not in live and join(path, key) in matcher.optional:  # It is another stage's.
            return True
        is_open = type(key) is str and hooks.may_add_or_drop(key)
        if is_open and matcher.is_tentative:
            raise Mismatch(f"only the state or only this rank's part has {selected[key]}")
        return not is_open

    matcher.taken += (inner for key, inner in selected.items() if key in saved and key in live)
    refused = [key for key in selected if not (key in saved and key in live) and is_refused(key)]
    loader.note_differences(refused)

    quantization = bitsandbytes.quantization_keys(live)
    builds = {key: constant(value) for key, value in live.items()}
    for key, inner in selected.items():
        try:
            if key in loader.left_out:
                continue
            if key not in saved:
                loader.absent.add(key)
                del builds[key]
            elif key not in live:
                live_key = hooks.live_key(key)
                loader.added[live_key] = key
                builds[live_key] = matcher.match(saved[key], ABSENT, inner, LENIENT)
            elif key in quantization or str(key).endswith("_extra_state"):
                builds[key] = matcher.match(saved[key], live[key], inner, LENIENT)
            elif not quantization and _is_exact_fit(matcher, saved[key], live[key]):
                matcher.targets.fill(matcher.table[saved[key][1]], live[key], inner)
            elif _is_left_to_module(matcher, saved[key], live[key], hooks, key):
                loader.converted[key] = matcher.table[saved[key][1]].dtype
                matcher.reshaped.add(id(hooks.parameter(key)))
                builds[key] = matcher.match(saved[key], live[key], inner, LENIENT)
            else:
                builds[key] = _match_entry(matcher, saved[key], live[key], inner)
        except Mismatch as error:
            matcher.note_error(error, inner)
    # The saved metadata is keyed by the saved names, so it is of no use if those have changed.
    metadata = matcher.metadata(node) if saved.keys() == as_saved.keys() and not refused else None

    def build() -> Any:
        state: Any = OrderedDict(build_all(builds))
        state._metadata = metadata or getattr(live, "_metadata", None)
        return state

    return build, loader.load


@dataclass
class _Loader:
    """Loads a state dict into a module, and checks what the module's custom loading code did with it."""

    matcher: BaseMatcher
    module: Module
    members: ModuleMembers
    saved: Mapping[str, Node]
    live: Mapping[str, Any]
    """The module's state dict before the restore. It may omit frozen weights on purpose."""
    path: str
    selected: Mapping[str, str]
    """The path of each key that is restored."""
    left_out: set[str] = field(default_factory=set)
    """The selected keys that only one side has, and that are known not to be loaded."""
    absent: set[str] = field(default_factory=set)
    """The keys that the checkpoint lacks, which the module's own code may accept."""
    added: dict[str, str] = field(default_factory=dict)
    """The keys that only the checkpoint has, which that code may accept, each with its saved key."""
    converted: dict[str, torch.dtype] = field(default_factory=dict)
    """The keys whose shape or dtype differs in the checkpoint, with the saved dtype."""

    def note_differences(self, keys: Collection[str]) -> None:
        """Notes keys that only the checkpoint or only the module has, and whether any weights are loaded."""
        matcher, path, selected = self.matcher, self.path, self.selected
        self.left_out.update(keys)
        parameters = set(self.members.names) if self.left_out else set()
        for key in keys:
            if key in self.live:
                model = path if without_wrappers(selected[key]) in parameters else ""
                matcher.note_missing(selected[key], self.live[key], path, model)
            else:
                matcher.selection.ignore_below(selected[key])
                matcher.note(
                    UNEXPECTED, selected[key], holder=path, form=saved_form(self.saved[key], matcher.table)
                )
        kept = (inner for key, inner in selected.items() if key in self.live and key not in self.left_out)
        matcher.loaded[path] = any(not parameters or without_wrappers(inner) in parameters for inner in kept)

    def load(self, state: dict[str, Any]) -> None:
        module = self.module
        has_other_keys = bool(self.absent or self.added)
        is_in_place = not has_other_keys and all(state[key] is value for key, value in self.live.items())
        if is_in_place and loads_by_copying(self.members.modules) and not self._has_copied_subclasses():
            return  # The tensors are filled, and `load_state_dict` is quadratic in the number of layers.
        parameters = module.named_parameters(remove_duplicate=False)
        for name, tensor in [*parameters, *module.named_buffers(remove_duplicate=False)]:
            if isinstance(state.get(name), Shard):
                state[name] = _values_of(state[name], tensor)
            elif name in state:
                sparse_quantized.resize_for_copy(tensor, state[name])
        bitsandbytes.load_quantization(module, state)
        load = module.load_state_dict
        takes_strict = "strict" in inspect.signature(load).parameters
        result = load(state, strict=False) if takes_strict else load(state)
        if takes_strict and has_other_keys and not hasattr(result, "unexpected_keys"):
            load(state)  # This module reports the keys that it left out only by raising.
        missing, unloaded = getattr(result, "missing_keys", ()), getattr(result, "unexpected_keys", ())
        if keys := [
            *(k for k in missing if k in self.absent),
            *(self.added[k] for k in unloaded if k in self.added),
        ]:
            self.note_differences(keys)
        for key in (key for key in unloaded if key not in self.live and key not in self.added):
            self.matcher.note(UNEXPECTED, join(self.path, key), holder=self.path)  # A hook has made this key.
        unloaded = [key for key in unloaded if key in self.selected and key in self.live]
        if unloaded or self.converted:
            self._check(state, module.state_dict(), unloaded)

    def _has_copied_subclasses(self) -> bool:
        """Whether the `detach` of some subclass gave the state dict a copy, and not the module's memory."""

        def addresses(tensors: Iterable[Any]) -> set[int]:
            wrappers = (
                t for t in tensors if type(t) is not Tensor and isinstance(t, Tensor) and is_wrapper(t)
            )
            return {inner.data_ptr() for wrapper in wrappers for inner in inner_tensors(wrapper)}

        filled = addresses(self.live.values())
        return bool(filled and filled - addresses([*self.module.parameters(), *self.module.buffers()]))

    def _check(self, given: Mapping[str, Any], after: Mapping[str, Any], unloaded: list[str]) -> None:
        """Raises if, after loading, a dtype differs from the saved one, or an `unloaded` key's value does."""
        if lost := [self.selected[k] for k in unloaded if not _are_equal(after.get(k), given.get(k))]:
            raise skippable(f"{self.path} saves {first_few(lost)}, but does not load that", *lost)
        for key, dtype in self.converted.items():
            if (here := getattr(after.get(key), "dtype", dtype)) != dtype:
                raise Mismatch(f"{self.selected[key]} is {dtype} in the checkpoint and {here} here")


def _values_of(shard: Shard, tensor: Tensor) -> Tensor | Shard:
    """Returns what a module can load into `tensor`, given the filled Shard that its state dict has for it."""
    if all(local.untyped_storage() is tensor.untyped_storage() for local in shard.locals if local.numel()):
        return tensor
    return shard.locals[0] if len(shard.locals) == 1 else shard


def _are_equal(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return one is other or (type(one) is type(other) and repr(one) == repr(other))
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return bool(one.isclose(other.to(one.device), rtol=0, atol=0, equal_nan=True).all())


def _is_exact_fit(matcher: BaseMatcher, node: Node, live: Any) -> bool:
    """Whether the entry is the usual case: an ordinary tensor of the saved shape and dtype."""
    if type(live) is not Tensor or tag_of(node) != "tensor" or live.is_nested:
        return False
    stored = matcher.table[node[1]]
    return bool(stored.dtype == live.dtype and stored.shape == live.shape)


def _is_left_to_module(matcher: BaseMatcher, node: Node, live: Any, hooks: LoadHooks, key: Any) -> bool:
    """Whether the entry is a tensor of another shape or dtype that the module's own code may accept."""
    if tag_of(node) not in TENSORS or not isinstance(live, Tensor) or is_lazy(live) or not is_dense(live):
        return False
    if is_wrapper(live) or type(key) is not str:
        return False
    stored = matcher.table[node[1]]
    if stored.shape != live.shape:
        return hooks.may_reshape(key) and not matcher.may_resize(stored, live.shape)
    return stored.dtype != live.dtype and hooks.may_convert(key)


def _match_entry(matcher: BaseMatcher, node: Node, live: Any, path: str) -> Build:
    """Matches an entry of a module's state dict that none of the cases in `match_module` handles."""
    if not isinstance(live, Tensor) or is_registered(type(live)):
        return matcher.match(node, live, path, LENIENT)
    if tag_of(node) in TENSORS:
        if not is_lazy(live):
            return match_tensor(matcher, node, live, path, STRICT)
        if (saved := matcher.table[node[1]].dtype) != live.dtype:
            raise Mismatch(f"{path} is {saved} in the checkpoint and {live.dtype} here")
        # A lazy module takes its shapes from what it loads.
        return matcher.match(node, ABSENT, path, LENIENT)
    if tag_of(node) == "custom" and node[1] == SUBCLASS:
        return matcher.match(node, live, path, STRICT)
    if tag_of(node) != "custom" or node[1] != sparse_quantized.PACKED.name:
        raise Mismatch(f"{path} is a tensor here, but not in the checkpoint")
    require_packed_to_fit(node, live, path)
    return matcher.match(node, live, path, LENIENT)


def _under_live_keys(saved: dict[Any, Node], live: Mapping[Any, Any]) -> dict[Any, Node]:
    """Rewrites the saved keys with the live module's wrapper names, unless that would merge two keys."""
    if saved.keys() == live.keys():
        return saved
    here = {without_wrappers(key): key for key in live}
    renamed = {here.get(without_wrappers(key), key): node for key, node in saved.items()}
    return renamed if len(here) == len(live) and len(renamed) == len(saved) else saved
