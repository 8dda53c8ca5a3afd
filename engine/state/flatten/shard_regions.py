"""Selects the regions of a Shard that are stored."""

from torch import Tensor

from tierctl.engine.state.flatten.tree import have_same_bytes
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.shards.shard import Shard
from tierctl.errors import Unsupported


def distinct_regions(shard: Shard, path: str) -> dict[Box, Tensor]:
    """Returns a Shard's tensors by region, without empty or repeated regions. It returns at least one."""
    held: dict[Box, Tensor] = {}
    for region, local in zip(shard.regions, shard.locals, strict=True) if len(shard.regions) > 1 else ():
        if region.volume and not have_same_bytes(held.setdefault(region, local), local):
            raise Unsupported(f"{path} has the region at {list(region.start)} twice, with different values")
    return held or {shard.regions[0]: shard.locals[0]}
