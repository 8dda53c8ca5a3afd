"""The names that wrappers such as DDP add to keys, and how to tell them from a submodule's real name."""

from typing import Any

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

WRAPPERS = frozenset({"_orig_mod", "module", "_checkpoint_wrapped_module"})
"""What torch.compile, DDP and activation checkpointing add to a key."""


def without_wrappers(key: object) -> str:
    if "mod" not in (text := str(key)).removeprefix("model"):  # Every wrapper's name has it.
        return text
    *modules, leaf = text.split(".")
    return ".".join([*(name for name in modules if name not in WRAPPERS), leaf])


def wrapped_parts(module: Module, state: Any) -> dict[str, bool]:
    """For the path of each submodule named `module`, whether its parent is a mere wrapper.

    `state` is its state dict, which lists the submodules and so spares most models the walk.
    """
    if "module\n" not in "\n".join([*map(str, getattr(state, "_metadata", None) or ()), ""]):
        return {}
    return {
        f"{path}.module".removeprefix("."): isinstance(part, DistributedDataParallel | DataParallel)
        for path, part in module.named_modules(remove_duplicate=False)
        if "module" in part._modules
    }
