"""The adapter for Accelerate. Tested with Accelerate 1.16."""

from tierctl.engine.integrations.accelerate.accelerator import adapter

__all__ = ["adapter"]
