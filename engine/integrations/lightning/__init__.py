"""The adapter for Lightning."""

from tierctl.engine.integrations.lightning.callback import TieredCheckpoint
from tierctl.engine.integrations.lightning.io import load_checkpoint

__all__ = ["TieredCheckpoint", "load_checkpoint"]
