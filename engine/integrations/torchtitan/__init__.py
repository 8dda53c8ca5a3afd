"""The adapter for torchtitan, tested with release 0.4.0."""

from tierctl.engine.integrations.torchtitan.manager import TieredCheckpointManager

__all__ = ["TieredCheckpointManager"]
