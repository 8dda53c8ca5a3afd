"""The shape of the played job, and its state."""

from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

PER_NODE = 8
KEPT = 76
_SHAPES = 10


class Job(NamedTuple):
    """A job in which rank N has row N of each tensor."""

    ranks: int
    tensors: int = 1000

    @property
    def nodes(self) -> int:
        return self.ranks // PER_NODE

    def state(self, value: float, *, other_layout: bool = False) -> dict[str, Any]:
        """Returns rank 0's state. At the other layout, a rank has half of each of two rows."""
        mesh = init_device_mesh("cpu", (self.ranks // 2, 2) if other_layout else (self.ranks,))
        model = {}
        for number in range(self.tensors):
            layer, half = number // _SHAPES, 1 + number % _SHAPES
            local = torch.full((2, half) if other_layout else (1, 2 * half), value)
            placements = [Shard(axis) for axis in range(mesh.ndim)]
            model[f"layers.{layer}.feed_forward.w{half}.weight"] = DTensor.from_local(local, mesh, placements)
        return {"model": model}


def ranks_of(node: int) -> range:
    return range(node * PER_NODE, (node + 1) * PER_NODE)


def name_of(node: int) -> str:
    return f"gpu-node-{node:05d}"
