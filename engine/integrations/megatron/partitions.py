"""Finds the part of each parameter that this rank's optimizer updates, and where it lies in the whole model.

Megatron's own formats for the distributed optimizer either fix the tensor- and pipeline-parallel sizes, or
gather the state on one rank. Describing each rank's flat ranges as regions of the model's tensors needs
neither.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megatron.core.optimizer import (
    ChainedOptimizer,
    DistributedOptimizer,
    Float16OptimizerWithFloat16Params,
    FP32Optimizer,
)
from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.integrations.megatron.leaves import TESTED_WITH, ExpandedLeaves, TensorLeaf
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.state.flatten.tree import parameters_of
from tierctl.engine.state.shards.boxes import Box, boxes_of
from tierctl.engine.state.shards.shard import Shard
from tierctl.errors import Unsupported

_UNSUPPORTED_SETTINGS = ("optimizer_cpu_offload", "optimizer_cuda_graph", "use_precision_aware_optimizer")
REMEDY = "put the optimizer's own sharded_state_dict() into the state instead"


class Region(NamedTuple):
    """A box of a global tensor, whose elements are consecutive in a partition from `position` on."""

    key: str
    global_shape: tuple[int, ...]
    box: Box
    position: int
    padded: bool
    may_differ: bool


class Partition(NamedTuple):
    """The elements of one parameter that this rank updates: `main.numel()` of them, from `start` on."""

    parameter: Tensor
    main: Tensor
    """What the torch optimizer updates: a float32 copy of these elements, or the parameter's own memory."""
    start: int
    regions: list[Region]

    @property
    def has_master(self) -> bool:
        return self.main.dtype != self.parameter.dtype

    def shards(self, tensor: Tensor) -> Iterator[tuple[str, Shard]]:
        """Yields views of a tensor that is laid out like `main`, each with its key."""
        flat = tensor.detach().view(-1)
        for key, shape, box, position, padded, may_differ in self.regions:
            local = flat[position : position + box.volume].view(box.size)
            yield key, Shard(local, shape, box.start, trainable=False, may_differ=may_differ, padded=padded)


def members_of(optimizer: Any) -> list[Any]:
    """Returns the optimizers of a chain that have parameters, or just `optimizer` if it is no chain."""
    if type(optimizer) is ChainedOptimizer:
        require_attributes(optimizer, ["chained_optimizers"], TESTED_WITH)
        return [member for each in optimizer.chained_optimizers for member in members_of(each)]
    return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]


def torch_optimizer_of(member: Any) -> Optimizer:
    return member if isinstance(member, Optimizer) else member.optimizer


def find_partitions(members: Sequence[Any], sharded_dicts: Any) -> dict[Tensor, Partition]:
    """Returns the partitions of these optimizers by their main tensors. `sharded_dicts` are the model's."""
    leaves = (leaf for leaf in ExpandedLeaves(sharded_dicts).tensors if leaf.sharded.data.numel())
    by_address = {leaf.sharded.data.data_ptr(): leaf for leaf in leaves}
    return {
        main: Partition(parameter, main, start, list(_regions(parameter, start, main.numel(), by_address)))
        for member in members
        for parameter, main, start in ranges_of(member)
    }


def ranges_of(member: Any) -> list[tuple[Tensor, Tensor, int]]:
    """Returns the parameter, the main tensor and the start of each partition."""
    if isinstance(member, Optimizer):
        return [(parameter, parameter, 0) for parameter in parameters_of(member)]
    if not isinstance(member, DistributedOptimizer | Float16OptimizerWithFloat16Params | FP32Optimizer):
        raise Unsupported(f"the state of a {type(member).__name__} cannot be mapped to the model; {REMEDY}")
    require_attributes(member, ["optimizer", *(f"config.{s}" for s in _UNSUPPORTED_SETTINGS)], TESTED_WITH)
    for setting in _UNSUPPORTED_SETTINGS:
        if getattr(member.config, setting):
            raise Unsupported(f"with {setting}, the optimizer's state cannot be restored in place; {REMEDY}")
    if isinstance(member, FP32Optimizer):
        return ranges_of(member.optimizer)
    if isinstance(member, DistributedOptimizer):
        private = ["grad_scaler", "model_param_group_index_map", "_get_model_param_range_map"]
        require_attributes(member, private, TESTED_WITH)
        groups, range_map = member.optimizer.param_groups, member._get_model_param_range_map
        return [
            (parameter, groups[group]["params"][index], range_map(parameter)["param"].start)
            for parameter, (group, index) in member.model_param_group_index_map.items()
        ]
    require_attributes(member, ["grad_scaler", "float16_groups", "fp32_from_float16_groups"], TESTED_WITH)
    parameters: dict[Tensor, Tensor] = {}
    for masters, halves in zip(member.fp32_from_float16_groups, member.float16_groups, strict=True):
        parameters.update(zip(masters, halves, strict=True))
    return [(parameters.get(main, main), main, 0) for main in parameters_of(member.optimizer)]


def _regions(parameter: Tensor, start: int, count: int, leaves: dict[int, TensorLeaf]) -> Iterator[Region]:
    """Yields the regions of a range of a parameter. `leaves` has the model's ShardedTensors by address.

    A factory may split a parameter into several consecutive leaves, as that of SwiGLU does.
    """
    first = 0
    while first < parameter.numel():
        leaf = leaves.get(parameter.data_ptr() + first * parameter.itemsize)
        if leaf is None or not (leaf.sharded.data.is_contiguous() and parameter.is_contiguous()):
            raise Unsupported(
                f"the optimizer has a {type(parameter).__name__} of shape {tuple(parameter.shape)} that the "
                f"model's sharded state dict lacks or rearranges; pass all of the model's chunks, or {REMEDY}"
            )
        sharded, shape, axes = leaf.sharded, tuple(leaf.sharded.data.shape), leaf.sharded.prepend_axis_num
        # Each layer of a stack gets its own key, since the frozen ones have no optimizer state.
        key = "/".join([sharded.key, *map(str, sharded.global_offset[:axes])])
        low, high = max(start - first, 0), min(start + count - first, math.prod(shape))
        position = first + low - start
        for box in boxes_of(Box((low,), (max(high - low, 0),)), shape):
            placed = Box(tuple(map(sum, zip(box.start, sharded.global_offset[axes:], strict=True))), box.size)
            settings = sharded.allow_shape_mismatch, leaf.may_differ
            yield Region(key, tuple(sharded.global_shape[axes:]), placed, position, *settings)
            position += box.volume
        first += math.prod(shape)
