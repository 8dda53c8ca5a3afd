"""The adapter for Megatron-Core. It was tested with release 0.21.0."""

from tierctl.engine.integrations.megatron.callback import TieredCallback
from tierctl.engine.integrations.megatron.optimizer import optimizer_stand_in
from tierctl.engine.integrations.megatron.sharded_dict import stand_in
from tierctl.engine.integrations.megatron.training_state import training_state

__all__ = ["TieredCallback", "optimizer_stand_in", "stand_in", "training_state"]
