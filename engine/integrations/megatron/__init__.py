"""The adapter for Megatron-Core. It was tested with release 0.21.0."""

from tierctl.engine.integrations.megatron.callback import TieredCallback
from tierctl.engine.integrations.megatron.optimizer import optimizer_adapter
from tierctl.engine.integrations.megatron.sharded_dict import adapter
from tierctl.engine.integrations.megatron.training_state import training_state

__all__ = ["TieredCallback", "adapter", "optimizer_adapter", "training_state"]
