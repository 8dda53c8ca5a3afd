"""ZeRO-1 as state of each rank's own. Its `state_dict` would gather all ranks' on one."""

import sys
from typing import Any


class ZeroShard:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        """A scheduler writes to the outer groups, which each step copies to the inner optimizer."""
        groups = self._optimizer.param_groups
        settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        return {"shard": self._optimizer.optim, "param_groups": settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, settings in zip(self._optimizer.param_groups, state["param_groups"], strict=True):
            group.update(settings)


def adapt_zero(value: object) -> ZeroShard | None:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    kind = getattr(module, "ZeroRedundancyOptimizer", None)
    return ZeroShard(value) if kind and isinstance(value, kind) else None
