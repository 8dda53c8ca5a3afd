"""Multi-tier checkpoint storage for PyTorch training."""

from importlib import import_module
from typing import TYPE_CHECKING

from tierctl.errors import (
    Corrupt,
    Denied,
    Error,
    Frozen,
    Full,
    Mismatch,
    Missing,
    NewerFormat,
    NotFound,
    PolicyError,
    RankFailed,
    Refused,
    Replaced,
    SaveFailed,
    TierError,
    Timeout,
    Unreachable,
    Unsupported,
    UsageError,
)

if TYPE_CHECKING:
    from tierctl.engine.checkpointer import Checkpointer
    from tierctl.engine.handle import Handle
    from tierctl.engine.loader import Restored
    from tierctl.engine.standalone import load
    from tierctl.engine.state.converters import register
    from tierctl.engine.state.rng import RNG
    from tierctl.policies.load import load_policy
    from tierctl.policies.schema import Policy

# Imported on first use, so that the mover and the command start without torch.
_LAZY = {
    "Checkpointer": "engine.checkpointer",
    "Handle": "engine.handle",
    "Policy": "policies.schema",
    "RNG": "engine.state.rng",
    "Restored": "engine.loader",
    "load": "engine.standalone",
    "load_policy": "policies.load",
    "register": "engine.state.converters",
}

__all__ = [
    "RNG", "Checkpointer", "Corrupt", "Denied", "Error", "Frozen", "Full", "Handle", "Mismatch", "Missing",
    "NewerFormat", "NotFound", "Policy", "PolicyError", "RankFailed", "Refused", "Replaced", "Restored",
    "SaveFailed", "TierError", "Timeout", "Unreachable", "Unsupported", "UsageError", "load", "load_policy",
    "register",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("tierctl")
    if name not in _LAZY:
        raise AttributeError(f"module 'tierctl' has no attribute {name!r}")
    return getattr(import_module(f"tierctl.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
