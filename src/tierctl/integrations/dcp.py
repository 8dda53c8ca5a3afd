"""tierctl for torch.distributed.checkpoint."""

from tierctl.engine.integrations.dcp import *  # noqa: F403
