"""Opens tierctl's group of ranks on torch.distributed's default store."""

import torch.distributed as dist

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.tiers.util.log import ignoring


def open_ranks(timeout: float) -> RankGroup:
    """Returns the ranks of the default process group, or a group of this process alone."""
    if not (is_distributed() and dist.get_world_size() > 1):
        return RankGroup()
    store = dist.distributed_c10d._get_default_store()
    # Use a separate connection. One that is waiting for a key, as during the setup of a process group, blocks
    # all other calls.
    with ignoring(AttributeError, RuntimeError, doing="opening a second connection to torch's store"):
        store = store.clone()  # type: ignore[attr-defined]
    return StoreGroup(store, dist.get_rank(), dist.get_world_size(), timeout)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first_process() -> bool:
    """Whether this process is rank 0 of torch.distributed, or runs without it."""
    return not is_distributed() or dist.get_rank() == 0
