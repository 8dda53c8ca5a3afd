"""Multi-tier checkpoint storage for PyTorch training.

A `Checkpointer` saves and restores a training state, on the tiers that a policy describes. `load` reads a
checkpoint without a `Checkpointer`. Every error derives from `Error`.

The logger "tierctl" logs each restore, commit, copy and deletion at INFO. It logs retries and ignored
storage errors at DEBUG.
"""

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
    from tierctl.engine.api.checkpointer import Checkpointer
    from tierctl.engine.api.handle import Handle
    from tierctl.engine.load.loader import Restored
    from tierctl.engine.load.standalone import load
    from tierctl.engine.operations.checkpoints import CheckpointInfo
    from tierctl.engine.operations.run import Run
    from tierctl.engine.state.flatten.converters import register
    from tierctl.engine.state.flatten.rng import RNG
    from tierctl.engine.state.shards.shard import Shard
    from tierctl.engine.storage.journal import Event
    from tierctl.policies.config.load import load_policy
    from tierctl.policies.config.schema import Policy

# These names are imported on first use, so that the mover and the CLI start without importing torch.
_LAZY = {
    "CheckpointInfo": "engine.operations.checkpoints",
    "Checkpointer": "engine.api.checkpointer",
    "Event": "engine.storage.journal",
    "Handle": "engine.api.handle",
    "Policy": "policies.config.schema",
    "RNG": "engine.state.flatten.rng",
    "Restored": "engine.load.loader",
    "Run": "engine.operations.run",
    "Shard": "engine.state.shards.shard",
    "load": "engine.load.standalone",
    "load_policy": "policies.config.load",
    "register": "engine.state.flatten.converters",
}

__all__ = [
    "RNG", "CheckpointInfo", "Checkpointer", "Corrupt", "Denied", "Error", "Event", "Frozen", "Full",
    "Handle", "Mismatch", "Missing", "NewerFormat", "NotFound", "Policy", "PolicyError", "RankFailed",
    "Refused", "Replaced", "Restored", "Run", "SaveFailed", "Shard", "TierError", "Timeout", "Unreachable",
    "Unsupported", "UsageError", "load", "load_policy", "register",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("tierctl")
    if name not in _LAZY:
        raise AttributeError(f"module 'tierctl' has no attribute {name!r}")
    return getattr(import_module(f"tierctl.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
