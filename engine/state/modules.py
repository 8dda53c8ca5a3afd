"""Matches a saved state dict with a live module, whatever wraps either."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module

from tierctl.engine.state import packed
from tierctl.engine.state.context import (
    LENIENT,
    STRICT,
    Build,
    blaming,
    built,
    constant,
    how_to_skip,
    require_none_absent,
    some,
)
from tierctl.engine.state.converters import is_registered
from tierctl.engine.state.selection import Selection
from tierctl.engine.state.tree import TENSORS, Node, join, tag_of
from tierctl.engine.state.values import require_packed_to_fit
from tierctl.errors import Mismatch

if TYPE_CHECKING:
    from tierctl.engine.state.matching import Matcher

# What torch.compile, DDP and activation checkpointing add to a key.
_WRAPPERS = frozenset({"_orig_mod", "module", "_checkpoint_wrapped_module"})


def match_module(matcher: "Matcher", node: Node, module: Module, path: str) -> Build:
    with blaming(f"{path} cannot show its state"):
        live = module.state_dict()
    as_saved = matcher.entries(node)
    saved = _under_live_keys(as_saved, live)
    paths = _paths([*{**saved, **live}], path, matcher.selection)
    selected = {key: inner for key, inner in paths.items() if matcher.selection.touches(inner)}
    if unexpected := [inner for key, inner in selected.items() if key not in live]:
        raise Mismatch(
            f"the checkpoint has {some(unexpected)}, which {path} lacks; {how_to_skip(unexpected)}"
        )
    require_none_absent([inner for key, inner in selected.items() if key not in saved])

    resizable = _resizable_keys(module)
    builds = {key: constant(value) for key, value in live.items()}
    for key, inner in selected.items():
        if key in resizable or str(key).endswith("_extra_state"):
            builds[key] = matcher.match(saved[key], live[key], inner, LENIENT)
        else:
            builds[key] = _match_entry(matcher, saved[key], live[key], inner)
    # The saved versions are filed under the saved keys.
    metadata = matcher.metadata(node) if saved.keys() == as_saved.keys() else None

    def build() -> Any:
        state: Any = OrderedDict(built(builds))
        state._metadata = metadata or getattr(live, "_metadata", None)
        return state

    return build


def load_module(module: Module, state: Mapping[str, Any]) -> None:
    """The keys are those of its own `state_dict`, which may leave out frozen weights on purpose."""
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if name in state:
            packed.make_room(tensor, state[name])
    if "strict" not in inspect.signature(module.load_state_dict).parameters:
        module.load_state_dict(state)
    elif unexpected := getattr(module.load_state_dict(state, strict=False), "unexpected_keys", None):
        raise KeyError(f"it does not load {some(unexpected)}")


def _match_entry(matcher: "Matcher", node: Node, live: Any, path: str) -> Build:
    if not isinstance(live, Tensor) or is_registered(type(live)):
        return matcher.match(node, live, path, LENIENT)
    if tag_of(node) in TENSORS:
        return matcher.match(node, live, path, STRICT)
    if tag_of(node) != "custom" or node[1] != packed.PACKED.name:
        raise Mismatch(f"{path} is a tensor here, but not in the checkpoint")
    require_packed_to_fit(matcher, node, live, path)
    return matcher.match(node, live, path, LENIENT)


def _resizable_keys(module: Module) -> set[str]:
    """Quantization observers learn the shapes of their buffers from data, and resize them on loading."""
    return {
        join(prefix, name)
        for prefix, part in module.named_modules(remove_duplicate=False)
        if hasattr(type(part), "calculate_qparams")
        for name, _ in part.named_buffers(recurse=False)
    }


def _under_live_keys(saved: dict[Any, Node], live: Mapping[Any, Any]) -> dict[Any, Node]:
    """Unchanged where leaving out the wrappers would make two keys one."""
    if saved.keys() == live.keys():
        return saved
    here = {_without_wrappers(key): key for key in live}
    renamed = {here.get(_without_wrappers(key), key): node for key, node in saved.items()}
    return renamed if len(here) == len(live) and len(renamed) == len(saved) else saved


def _paths(keys: list[Any], path: str, selection: Selection) -> dict[Any, str]:
    """So that "model.head" names the same weights before and after the model is compiled."""
    if not selection.is_everything and not selection.words_below(path) & _WRAPPERS:
        bare = {key: join(path, _without_wrappers(key)) for key in keys}
        if len(set(bare.values())) == len(bare):
            return bare
    return {key: join(path, key) for key in keys}


def _without_wrappers(key: object) -> str:
    *modules, leaf = str(key).split(".")
    return ".".join([*(name for name in modules if name not in _WRAPPERS), leaf])
