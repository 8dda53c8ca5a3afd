"""Detects hooks and overrides of `load_state_dict`, which may accept other keys, shapes or dtypes."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

from torch.nn import Module

from tierctl.engine.state.flatten.wrappers import without_wrappers

_SAVE_METHODS = ("state_dict", "_save_to_state_dict")
_METHODS = (*_SAVE_METHODS, "load_state_dict", "_load_from_state_dict", "set_extra_state")
_SAVE_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
_HOOKS = (*_SAVE_HOOKS, "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_TORCH_PACKAGES = ("torch.nn.modules.", "torch.distributed.", "torch._dynamo.", "torch.jit.")
"""Packages whose loading code accepts only what the module has, so a mismatch can be rejected early."""
_HIDDEN_IN_KEYS = "_checkpoint_wrapped_module."


def loads_by_copying(submodules: list[Module]) -> bool:
    """Whether `load_state_dict` would only copy into the tensors that `state_dict` returns."""
    kinds = set(map(type, submodules))
    if any(getattr(kind, name) is not getattr(Module, name) for kind in kinds for name in _METHODS):
        return False
    attributes = map(vars, submodules)
    return all(own.keys().isdisjoint(_METHODS) and not any(map(own.get, _HOOKS)) for own in attributes)


class LoadHooks:
    """Reports what a module's custom loading code may accept for each key.

    The submodules are walked lazily, on the first query.
    """

    def __init__(self, module: Module) -> None:
        self._module = module

    def may_reshape(self, key: str) -> bool:
        """Whether custom code in the key's submodule, or in an ancestor, may accept another shape."""
        is_overridden = _is_custom(self._module.load_state_dict)
        return is_overridden or any(_has_custom_loading(module) for _, module in self._enclosing(key))

    def may_add_or_drop(self, key: str) -> bool:
        """Whether some code may accept that only the checkpoint, or only the module, has this key."""
        hooks = (h for _, module in self._enclosing(key) for h in module._load_state_dict_post_hooks.values())
        return self.may_reshape(key) or any(map(_is_custom, hooks))

    def may_convert(self, key: str) -> bool:
        """Whether code in the key's own submodule may accept another dtype. torch itself would round."""
        return _has_custom_loading(self._enclosing(key)[-1][1])

    def live_key(self, key: str) -> str:
        """Returns a saved key that the live module lacks, rewritten with the live module's wrapper names."""
        prefix = self._enclosing(key)[-1][0]
        rest = without_wrappers(key).removeprefix(without_wrappers(prefix))
        return prefix.replace(_HIDDEN_IN_KEYS, "") + rest

    def parameter(self, key: str) -> Any:
        return self._enclosing(key)[-1][1]._parameters.get(key.rpartition(".")[2])

    def _enclosing(self, key: str) -> list[tuple[str, Module]]:
        """Returns the submodules that contain this key, each with its prefix, outermost first."""
        prefixes = accumulate(without_wrappers(key).split(".")[:-1], "{}{}.".format, initial="")
        return [submodule for prefix in prefixes for submodule in self._by_prefix.get(prefix, ())]

    @cached_property
    def _by_prefix(self) -> Mapping[str, list[tuple[str, Module]]]:
        found: dict[str, list[tuple[str, Module]]] = {}
        for name, submodule in self._module.named_modules(remove_duplicate=False):
            prefix = f"{name}." if name else ""
            found.setdefault(without_wrappers(prefix), []).append((prefix, submodule))
        return found


def _has_custom_loading(module: Module) -> bool:
    return any(map(_is_custom, [module._load_from_state_dict, *module._load_state_dict_pre_hooks.values()]))


def _is_custom(code: Any) -> bool:
    """Whether a method or hook is defined outside torch. torch wraps a pre-hook, and keeps it as `hook`."""
    return not str(getattr(getattr(code, "hook", code), "__module__", None)).startswith(_TORCH_PACKAGES)
