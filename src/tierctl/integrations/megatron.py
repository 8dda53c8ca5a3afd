"""tierctl for Megatron-Core."""

from tierctl.engine.integrations.megatron import TieredCallback, training_state

__all__ = ["TieredCallback", "training_state"]
