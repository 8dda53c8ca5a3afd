"""Tells the `module` that DDP adds to keys from a submodule that is really named so."""

from typing import Any

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel


def wrapped_parts(module: Module, state: Any) -> dict[str, bool]:
    """For the path of each submodule named `module`, whether its parent is a mere wrapper.

    `state` is its state dict, which lists the submodules and so spares most models the walk.
    """
    if not any(str(name).endswith("module") for name in getattr(state, "_metadata", None) or ()):
        return {}
    return {
        f"{path}.module".removeprefix("."): isinstance(part, DistributedDataParallel | DataParallel)
        for path, part in module.named_modules(remove_duplicate=False)
        if "module" in part._modules
    }
