"""Finds out from torch.distributed whether this process is one of many."""

from contextlib import suppress

import torch.distributed as dist

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.store_group import StoreGroup


def open_ranks(timeout: float) -> RankGroup:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return RankGroup()
    store = dist.distributed_c10d._get_default_store()
    # A connection of its own, since one that waits for a key, as when a group is set up, lets no call by.
    with suppress(AttributeError, NotImplementedError, RuntimeError):
        store = store.clone()  # type: ignore[attr-defined]
    return StoreGroup(store, dist.get_rank(), dist.get_world_size(), timeout)
