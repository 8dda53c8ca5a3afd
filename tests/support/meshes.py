"""Tensors of known bytes, laid out on any mesh."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from support.training import bits


class Spec(NamedTuple):
    """How a tensor is distributed: the shape of a mesh, and its placements."""

    mesh: tuple
    cuts: tuple
    """For each axis of the mesh, the dimension that it shards, or None."""
    backwards: bool = False
    """Whether ranks count up along the mesh's first axis first."""


class Case(NamedTuple):
    """A random tensor, with its distribution at the save and at the restore. None is a plain tensor."""

    shape: tuple
    dtype: str
    seed: int
    saved: Spec | None
    restored: Spec | None


def whole_of(case):
    dtype, generator = getattr(torch, case.dtype), torch.Generator().manual_seed(case.seed)
    size, most = math.prod(case.shape) * dtype.itemsize, 2 if dtype is torch.bool else 256
    data = torch.randint(most, (size,), dtype=torch.uint8, generator=generator)
    return data.view(dtype).view(case.shape) if size else torch.empty(case.shape, dtype=dtype)


def laid_out(whole, spec):
    if spec is None:
        return whole
    mesh = _mesh(spec.mesh, spec.backwards)
    placements = [Replicate() if cut is None else Shard(cut) for cut in spec.cuts]
    local = _shard(whole, mesh, placements).clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def piece_of(tensor):
    """Returns the positions of this rank's elements in the whole tensor, and their bytes."""
    places = torch.arange(tensor.numel()).view(tensor.shape)
    if isinstance(tensor, DTensor):
        places, tensor = _shard(places, tensor.device_mesh, tensor.placements), tensor.to_local()
    return places.flatten().numpy(), bits(tensor)


def assembled(pieces, like):
    """The bytes of the whole tensor. Where pieces are replicas, the last one counts."""
    whole = np.zeros((like.numel(), like.itemsize), np.uint8)
    for places, data in pieces:
        whole[places] = np.frombuffer(data, np.uint8).reshape(-1, like.itemsize)
    return whole.tobytes()


@cache
def _mesh(shape, backwards):
    ranks = torch.arange(math.prod(shape))
    return DeviceMesh("cpu", ranks.view(shape[::-1]).T.contiguous() if backwards else ranks.view(shape))


def _shard(whole, mesh, placements):
    for count, index, placement in zip(mesh.shape, mesh.get_coordinate(), placements, strict=True):
        if placement.is_shard():
            extent = whole.shape[placement.dim]
            step = -(-extent // count)
            start = min(extent, index * step)
            whole = whole.narrow(placement.dim, start, min(step, extent - start))
    return whole
