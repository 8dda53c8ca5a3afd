"""The adapter for the Hugging Face Trainer."""

from tierctl.engine.integrations.huggingface.trainer import TieredTrainer

__all__ = ["TieredTrainer"]
