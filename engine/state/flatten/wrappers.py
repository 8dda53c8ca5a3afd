"""Recognizes the names that wrappers such as DDP add to the keys of a state dict."""

from typing import Any

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

WRAPPERS = frozenset({"_orig_mod", "module", "_checkpoint_wrapped_module"})
"""The names that torch.compile, DDP and activation checkpointing add to a key. Stored names lack them."""
PRIVATE_WRAPPERS = WRAPPERS - {"module"} | {"_fsdp_wrapped_module"}
"""The wrappers' names that a model would not give to a submodule of its own."""


def without_wrappers(key: object) -> str:
    """Returns `key` without any wrapper's name, such as "model.head" for "model._orig_mod.head"."""
    # A shortcut: every wrapper's name contains "mod".
    if "mod" not in (text := str(key)).removeprefix("model"):
        return text
    *modules, leaf = text.split(".")
    return ".".join([*(name for name in modules if name not in WRAPPERS), leaf])


def without_private_wrappers(key: str) -> str:
    """Returns `key` without the names that can only be a wrapper's."""
    return ".".join(word for word in key.split(".") if word not in PRIVATE_WRAPPERS)


def uncompiled(key: str) -> str:
    """Returns `key` without the prefixes that torch.compile adds. Other wrappers' names stay."""
    return key.replace("_orig_mod.", "")


def wrapped_parts(module: Module, state: Any) -> dict[str, bool]:
    """Maps the path of each submodule named `module` to whether its parent is a DDP or DataParallel wrapper.

    `state` is the module's state dict. Its metadata lists the submodules, so most models skip the walk.
    """
    if "module\n" not in "\n".join([*map(str, getattr(state, "_metadata", None) or ()), ""]):
        return {}
    return {
        f"{path}.module".removeprefix("."): isinstance(part, DistributedDataParallel | DataParallel)
        for path, part in module.named_modules(remove_duplicate=False)
        if "module" in part._modules
    }
