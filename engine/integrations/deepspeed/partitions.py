"""Finds the range of each parameter that this rank holds in DeepSpeed's flat buffers."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tierctl.engine.integrations.deepspeed.checks import TESTED_WITH
from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.state.shards.shard import Shard


class Piece(NamedTuple):
    """This rank's elements of one parameter, which may be none."""

    parameter: Tensor
    shape: torch.Size
    """The parameter's real shape, also if ZeRO-3 has emptied it."""
    start: int = 0
    """The index of the first one in the flattened parameter."""
    span: slice | None = None
    """Their place in a flat buffer, or None if the parameter has a tensor of its own shape."""

    def within(self, buffer: Tensor) -> Tensor:
        values = buffer.detach() if buffer.requires_grad else buffer
        return values if self.span is None else values[self.span]

    def shard(self, buffer: Tensor, *, trainable: bool = False) -> Shard:
        """Describes these elements of `buffer`, which holds weights, master weights or optimizer state."""
        if self.span is None:
            return Shard(self.within(buffer), self.shape, trainable=trainable)
        return Shard.flat(self.within(buffer), self.shape, self.start, trainable=trainable)


class Partition(NamedTuple):
    """A tensor that the torch optimizer updates, and the parameters that it stands for."""

    master: Tensor
    group: int
    """The index of its parameter group."""
    pieces: list[Piece]
    is_copy: bool = True
    """Whether it has memory of its own, from which each step overwrites the weights."""

    @property
    def is_flat(self) -> bool:
        return self.pieces[0].span is not None


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def memory_of(parameter: Any) -> Tensor:
    """Returns the tensor in which this rank keeps a parameter's weights between steps."""
    memory: Tensor = parameter.ds_tensor if is_partitioned(parameter) else parameter
    return memory


def weights_of(parameter: Tensor) -> Shard:
    piece = _zero3_piece(parameter, 0) if is_partitioned(parameter) else _whole(parameter)
    return piece.shard(memory_of(parameter), trainable=parameter.requires_grad)


def copy_weights(piece: Piece, master: Tensor) -> None:
    """Sets one piece of the master weights from the weights."""
    target, weights = piece.within(master), memory_of(piece.parameter).detach()
    start = 0 if is_partitioned(piece.parameter) else piece.start
    target.copy_(weights if piece.span is None else weights.reshape(-1)[start : start + len(target)])


def partitions_of(engine: Any) -> list[Partition]:
    """Returns what the engine's optimizer updates on this rank. Every rank lists every parameter."""
    if engine.basic_optimizer is None:
        return []
    return [partition for partition in _partitions(engine.optimizer) if partition.pieces]


def _partitions(wrapper: Any) -> Iterator[Partition]:
    match type(wrapper).__name__:
        case "DeepSpeedZeroOptimizer_Stage3":
            for index, parameters in enumerate(wrapper.fp16_groups):
                offsets = _offsets(map(memory_of, parameters))
                yield Partition(
                    wrapper.fp32_partitioned_groups_flat[index],
                    wrapper.sub_group_to_group_id[index],
                    list(map(_zero3_piece, parameters, offsets)),
                    is_copy=index not in wrapper.aliased_fp32_sub_groups,
                )
        case "DeepSpeedZeroOptimizer":
            for group, master in enumerate(wrapper.single_partition_of_fp32_groups):
                layout = wrapper.round_robin_bit16_groups[group], wrapper.round_robin_bit16_offsets[group]
                yield _range_of_group(
                    master, group, dist.get_rank(wrapper.real_dp_process_group[group]), *layout
                )
        case "BF16_Optimizer":
            for group, master in enumerate(wrapper.fp32_groups_flat_partition):
                rank, parameters = (
                    dist.get_rank(wrapper.real_dp_process_group[group]),
                    wrapper.bf16_groups[group],
                )
                yield _range_of_group(master, group, rank, parameters, _offsets(parameters))
        case "FP16_Optimizer":
            for group, parameters in enumerate(wrapper.fp16_groups):
                yield _range_of_group(
                    wrapper.fp32_groups_flat[group], group, 0, parameters, _offsets(parameters)
                )
        case "FP16_UnfusedOptimizer":
            for group, parameters in enumerate(wrapper.fp16_groups):
                for parameter, master in zip(parameters, wrapper.fp32_groups[group], strict=True):
                    yield Partition(master, group, [_whole(parameter)])
        case _:
            for group, settings in enumerate(wrapper.param_groups):
                yield from (Partition(p, group, [_whole(p)], is_copy=False) for p in settings["params"])


def _whole(parameter: Tensor) -> Piece:
    return Piece(parameter, parameter.shape)


def _offsets(tensors: Iterable[Tensor]) -> list[int]:
    """Returns where each tensor begins if they are joined without gaps."""
    return [0, *accumulate(tensor.numel() for tensor in tensors)][:-1]


def _range_of_group(
    master: Tensor, group: int, rank: int, parameters: Sequence[Tensor], offsets: Sequence[int]
) -> Partition:
    """ZeRO 1 and 2 join the parameters of a group, pad the end, and give each rank an equal range."""
    size, pieces = len(master), []
    for parameter, offset in zip(parameters, offsets, strict=True):
        begin = offset - rank * size
        span = slice(min(max(begin, 0), size), min(max(begin + parameter.numel(), 0), size))
        pieces.append(Piece(parameter, parameter.shape, max(-begin, 0), span))
    return Partition(master, group, pieces)


def _zero3_piece(parameter: Any, offset: int) -> Piece:
    """ZeRO-3 pads and cuts each parameter by itself. This rank's part lies at `offset` in its buffer."""
    size = parameter.ds_tensor.numel()
    start = size * dist.get_rank(parameter.ds_process_group)
    span = slice(offset, offset + min(max(parameter.ds_numel - start, 0), size))
    return Piece(parameter, torch.Size(parameter.ds_shape), start, span)


def require_partitions(parameters: Iterable[Tensor]) -> None:
    """Raises if ZeRO-3 no longer describes its parameters as this module expects."""
    names = "ds_id", "ds_tensor", "ds_shape", "ds_numel", "ds_process_group", "ds_secondary_tensor"
    for parameter in parameters:
        require_attributes(parameter, names, TESTED_WITH)
