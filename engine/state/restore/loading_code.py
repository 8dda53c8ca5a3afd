"""Finds the parts of a module that take a hand in their own loading, and so decide what fits them."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

from torch.nn import Module

from tierctl.engine.state.flatten.wrappers import without_wrappers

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
_STRICT_CODE = ("torch.nn.modules.", "torch.distributed.", "torch._dynamo.", "torch.jit.")
"""Where torch's loading code takes only what the module has. A mismatch there is refused at once."""
_UNSEEN_IN_KEYS = "_checkpoint_wrapped_module."


def loads_by_copying(parts: list[Module]) -> bool:
    """Whether `load_state_dict` would do nothing but copy into the tensors that `state_dict` hands out."""
    kinds = set(map(type, parts))
    if any(getattr(kind, name) is not getattr(Module, name) for kind in kinds for name in _METHODS):
        return False
    return all(own.keys().isdisjoint(_METHODS) and not any(map(own.get, _HOOKS)) for own in map(vars, parts))


class LoadingCode:
    """Answers for the keys of one module's state dict. It walks the module only if it is asked."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def may_take(self, key: str) -> bool:
        """Whether the key's submodule, or one around it, has code that may take a tensor of another shape."""
        return any(_rewrites(part) for _, part in self._around(key)) or _is_custom(
            self._module.load_state_dict
        )

    def may_excuse(self, key: str) -> bool:
        """Whether there is code that may accept the key's presence or absence."""
        hooks = (hook for _, part in self._around(key) for hook in part._load_state_dict_post_hooks.values())
        return self.may_take(key) or any(map(_is_custom, hooks))

    def may_retype(self, key: str) -> bool:
        """Whether the key's own submodule has code that may take another dtype. torch would round it."""
        return _rewrites(self._around(key)[-1][1])

    def live_key(self, key: str) -> str:
        """A saved key that the live module lacks, under the wrappers that the module has now."""
        prefix = self._around(key)[-1][0]
        return prefix.replace(_UNSEEN_IN_KEYS, "") + without_wrappers(key).removeprefix(
            without_wrappers(prefix)
        )

    def parameter(self, key: str) -> Any:
        return self._around(key)[-1][1]._parameters.get(key.rpartition(".")[2])

    def _around(self, key: str) -> list[tuple[str, Module]]:
        """The submodules whose keys include this one, each with its prefix, from the outermost in."""
        prefixes = accumulate(without_wrappers(key).split(".")[:-1], "{}{}.".format, initial="")
        return [part for prefix in prefixes for part in self._by_prefix.get(prefix, ())]

    @cached_property
    def _by_prefix(self) -> Mapping[str, list[tuple[str, Module]]]:
        found: dict[str, list[tuple[str, Module]]] = {}
        for name, part in self._module.named_modules(remove_duplicate=False):
            prefix = f"{name}." if name else ""
            found.setdefault(without_wrappers(prefix), []).append((prefix, part))
        return found


def _rewrites(part: Module) -> bool:
    return any(map(_is_custom, [part._load_from_state_dict, *part._load_state_dict_pre_hooks.values()]))


def _is_custom(code: Any) -> bool:
    """torch keeps a pre-hook inside a wrapper, as `hook`."""
    return not str(getattr(getattr(code, "hook", code), "__module__", None)).startswith(_STRICT_CODE)
