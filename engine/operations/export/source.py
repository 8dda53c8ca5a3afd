"""Presents a checkpoint as one tree of whole tensors, however it was sharded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import Node
from tierctl.engine.state.restore.context import ABSENT, LENIENT
from tierctl.engine.state.restore.matching import Matcher
from tierctl.engine.state.restore.merge_records import MergedRecord, merge_records, with_merged_shards
from tierctl.engine.state.restore.requests import ReadRequest
from tierctl.engine.state.restore.reshard import read_tensors, require_stored
from tierctl.engine.state.restore.shard_index import ShardIndex
from tierctl.engine.state.restore.targets import Targets
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.engine.storage.reader import Reader
from tierctl.errors import UsageError
from tierctl.tiers.util.threads import pipeline


@dataclass
class Source:
    """A checkpoint's tree and its table of tensors, which are read on demand."""

    reader: Reader
    index: ShardIndex
    tree: Node
    table: list[StoredTensor]
    differing: dict[str, bool] = field(default_factory=dict)
    """The paths at which the ranks differed, each with whether it is a tierctl.RNG."""
    wrapped: dict[str, bool] = field(default_factory=dict)
    """For each saved submodule named `module`, whether DDP added that name."""

    def tensors(self, wanted: Sequence[StoredTensor]) -> list[Tensor]:
        """Reads whole tensors into host memory."""
        tensors = [torch.empty(stored.shape, dtype=stored.dtype, device="cpu") for stored in wanted]
        requests = [ReadRequest(s, tensor, None) for s, tensor in zip(wanted, tensors, strict=True) if s.size]
        read_tensors(self.reader, self.index, requests)
        return tensors

    def require_stored(self, wanted: Sequence[StoredTensor]) -> None:
        """Raises OnlyWeights if only the checkpoint's weights are read, and a tensor is not among them."""
        if self.reader.checkpoint.is_weights_only:
            empty = partial(torch.empty, device="meta")
            requests = [ReadRequest(s, empty(s.shape, dtype=s.dtype), None) for s in wanted if s.size]
            require_stored(self.reader, self.index, requests)

    def value(self, node: Node, path: str) -> Any:
        """Rebuilds the value of a node, reading the tensors in it."""
        targets = Targets(on_host=True)
        build = Matcher(self.table, targets, Selection(), is_new_tree=True).match(node, ABSENT, path, LENIENT)
        read_tensors(self.reader, self.index, targets.place())
        return build()


def saved_state(reader: Reader, rank: int | None) -> Source:
    """Merges the ranks' records. Where they differ, the tree has the value of `rank`, or else of rank 0."""
    index = ShardIndex(reader)
    count = len(reader.checkpoint.parts)
    wrapped: dict[str, bool] = {}
    if rank is not None and rank not in range(count):
        raise UsageError(f"step {reader.checkpoint.step} has no rank {rank}; its last is {count - 1}")

    def summaries() -> Iterator[MergedRecord]:
        for number, data in enumerate(pipeline(reader.record_bytes, range(count), reader.parallelism)):
            part = index.read(number, data)
            wrapped.update(part.record.wrapped)
            yield MergedRecord.of(part)

    summary = merge_records(summaries())
    index.set_holders(summary.holders)
    differing = dict.fromkeys(summary.unequal_copies(), False) | summary.differing
    if rank:
        index.prefer(part := index.read(rank))
        own = with_merged_shards(MergedRecord.of(part).tree, summary.tree, [])
        summary = MergedRecord(own, {}).absorb(summary)
    return Source(reader, index, *summary.as_table(common=True), differing, wrapped)
