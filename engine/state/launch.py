"""Finds out from torch.distributed whether this process is one of many."""

import torch.distributed as dist

from tierctl.engine.ranks.many import ManyRanks
from tierctl.engine.ranks.ranks import Ranks


def open_ranks(timeout: float) -> Ranks:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return Ranks()
    store = dist.distributed_c10d._get_default_store()
    return ManyRanks(store, dist.get_rank(), dist.get_world_size(), timeout)
