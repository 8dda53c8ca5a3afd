"""Matches a saved state dict with a live module, whatever wraps either."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tierctl.engine.state import packed
from tierctl.engine.state.context import (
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
from tierctl.engine.state.converters import is_registered
from tierctl.engine.state.selection import without_wrappers
from tierctl.engine.state.tree import TENSORS, Node, join, tag_of
from tierctl.engine.state.values import require_packed_to_fit
from tierctl.errors import Mismatch

if TYPE_CHECKING:
    from tierctl.engine.state.matching import Matcher

# The ways in which a module can take a hand in its own saving and loading.
_METHODS = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "set_extra_state",
)
_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def match_module(matcher: "Matcher", node: Node, module: Module, path: str) -> tuple[Build, Load]:
    with blaming(f"{path} cannot show its state"):
        live = module.state_dict()
    as_saved = matcher.entries(node)
    saved = _under_live_keys(as_saved, live)
    if matcher.optional:
        saved = {k: entry for k, entry in saved.items() if k in live or join(path, k) not in matcher.optional}
    matcher.targets.learn(module)
    paths = matcher.selection.paths_in_module({**saved, **live}, path)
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

    return build, partial(_load, module, live)


def _load(module: Module, live: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """The keys are those of its own `state_dict`, which may leave out frozen weights on purpose."""
    if all(state[key] is value for key, value in live.items()) and _loads_by_copying(module):
        return  # All is in place, and `load_state_dict` takes time by the square of the number of layers.
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if name in state:
            packed.make_room(tensor, state[name])
    if "strict" not in inspect.signature(module.load_state_dict).parameters:
        module.load_state_dict(state)
    elif unexpected := getattr(module.load_state_dict(state, strict=False), "unexpected_keys", None):
        raise KeyError(f"it does not load {some(unexpected)}")


def _loads_by_copying(module: Module) -> bool:
    parts = list(module.modules())
    kinds = set(map(type, parts))
    if any(getattr(kind, name) is not getattr(Module, name) for kind in kinds for name in _METHODS):
        return False
    return all(own.keys().isdisjoint(_METHODS) and not any(map(own.get, _HOOKS)) for own in map(vars, parts))


def _match_entry(matcher: "Matcher", node: Node, live: Any, path: str) -> Build:
    if not isinstance(live, Tensor) or is_registered(type(live)):
        return matcher.match(node, live, path, LENIENT)
    if tag_of(node) in TENSORS and is_lazy(live):  # A lazy module takes its shapes from what it loads.
        if (saved := matcher.table[node[1]].dtype) != live.dtype:
            raise Mismatch(f"{path} is {saved} in the checkpoint and {live.dtype} here")
        return matcher.match(node, ABSENT, path, LENIENT)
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
    here = {without_wrappers(key): key for key in live}
    renamed = {here.get(without_wrappers(key), key): node for key, node in saved.items()}
    return renamed if len(here) == len(live) and len(renamed) == len(saved) else saved
