"""Walks a sharded state dict. Its leaves are Megatron's ShardedTensor and the related classes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from torch import Tensor

from tierctl.engine.integrations.private import require_attributes
from tierctl.engine.state.shards.shard import Shard
from tierctl.errors import Unsupported, UsageError

TESTED_WITH = "megatron-core 0.21"
LEAVES = (ShardedBase, LocalNonpersistentObject)
_TENSOR_FIELDS = ("global_shape", "global_offset", "prepend_axis_num", "allow_shape_mismatch")


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the keys and values of a dict, list or tuple, and nothing for any other value."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, LEAVES):
        yield value
    for _, child in items_of(value):
        yield from leaves_of(child)


def has_leaves(value: Any) -> bool:
    return next(leaves_of(value), None) is not None


def join_by_key(shards: Iterable[tuple[str, Shard]]) -> dict[str, Shard]:
    """Joins the regions that have the same key, such as those of a stack of layers."""
    regions, joined = defaultdict(list), {}
    for key, shard in shards:
        regions[key].append(shard)
    for key, each in regions.items():
        try:
            joined[key] = Shard.join(each)
        except UsageError as error:
            raise Unsupported(f"the ShardedTensors with the key {key} do not fit together: {error}") from None
    return joined


class TensorLeaf(NamedTuple):
    """A ShardedTensor, and the tensor from which it comes: its own data, or that of its factory."""

    sharded: Any
    source: Tensor

    @property
    def may_differ(self) -> bool:
        """Whether replicas may drift apart, as a layer norm does across tensor-parallel ranks on GPUs.

        Megatron keeps one replica of those. The replicas of a split weight are data-parallel, and so equal.
        """
        return not getattr(self.source, "tensor_model_parallel", False)

    def shard(self) -> Shard:
        return Shard(
            self.sharded.data.detach(),
            self.sharded.global_shape,
            self.sharded.global_offset,
            trainable=self.source.requires_grad,
            may_differ=self.may_differ,
            padded=self.sharded.allow_shape_mismatch,
        )


class ExpandedLeaves:
    """The tensors and objects of a sharded state dict, after its factories have been applied."""

    def __init__(self, sharded_dict: Any) -> None:
        self.tensors: list[TensorLeaf] = []
        self.objects: list[Any] = []
        self.built: dict[int, Any] = {}
        """What each factory has built, by the factory's id."""
        self._add(sharded_dict, None)
        if self.tensors:
            require_attributes(self.tensors[0].sharded, _TENSOR_FIELDS, TESTED_WITH)

    def _add(self, value: Any, source: Tensor | None) -> None:
        for leaf in leaves_of(value):
            if isinstance(leaf, ShardedObject):
                self.objects.append(leaf)
            elif isinstance(leaf, ShardedBase):
                _require_plain_tensor(leaf)
                origin = leaf.data if source is None else source
                if isinstance(leaf, ShardedTensor):
                    self.tensors.append(TensorLeaf(leaf, origin))
                else:
                    self.built[id(leaf)] = leaf.build()
                    self._add(self.built[id(leaf)], origin)


def _require_plain_tensor(leaf: Any) -> None:
    if not isinstance(leaf, ShardedTensor | ShardedTensorFactory):
        raise Unsupported(f"{leaf.key} is a {type(leaf).__name__}, which is not in {TESTED_WITH}")
    if not isinstance(leaf.data, Tensor):
        raise Unsupported(f"{leaf.key} has no data; give it a tensor, for example with init_data()")
    if type(leaf.data).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise Unsupported(
            f"{leaf.key} is a {type(leaf.data).__name__}, which cannot be split into plain regions; turn off "
            "quantized parameters (--fp8-param-gather), or call Megatron's own save inside ckpt.save_dir"
        )
