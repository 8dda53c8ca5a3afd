"""A checkpoint as one tree of whole tensors, whatever ranks saved it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import Node
from tierctl.engine.state.restore.context import ABSENT, LENIENT
from tierctl.engine.state.restore.matching import Matcher
from tierctl.engine.state.restore.merge_records import Summary, merged, overlaid
from tierctl.engine.state.restore.reshard import read_wants
from tierctl.engine.state.restore.shard_index import ShardIndex
from tierctl.engine.state.restore.targets import ReadRequest, Targets
from tierctl.engine.state.snapshot.file_layout import Stored
from tierctl.engine.storage.reader import Reader
from tierctl.errors import UsageError
from tierctl.tiers.util.threads import pipeline


@dataclass
class Source:
    reader: Reader
    catalog: ShardIndex
    tree: Node
    table: list[Stored]
    differing: dict[str, bool] = field(default_factory=dict)
    """The paths at which the ranks differed, each with whether it is a tierctl.RNG."""
    wrapped: dict[str, bool] = field(default_factory=dict)
    """For each submodule named `module` that the save saw, whether that name is DDP's doing."""

    def tensors(self, wanted: Sequence[Stored]) -> list[Tensor]:
        tensors = [torch.empty(stored.shape, dtype=stored.dtype, device="cpu") for stored in wanted]
        wants = [
            ReadRequest(stored, tensor, None)
            for stored, tensor in zip(wanted, tensors, strict=True)
            if stored.size
        ]
        read_wants(self.reader, self.catalog, wants)
        return tensors

    def value(self, node: Node, path: str) -> Any:
        targets = Targets(on_host=True)
        build = Matcher(self.table, targets, Selection()).match(node, ABSENT, path, LENIENT)
        read_wants(self.reader, self.catalog, targets.place())
        return build()


def saved_state(reader: Reader, rank: int | None) -> Source:
    """Where the ranks differed, the tree has the value of `rank`, or else of the first."""
    catalog, count, wrapped = ShardIndex(reader), len(reader.checkpoint.parts), dict[str, bool]()
    if rank is not None and rank not in range(count):
        raise UsageError(f"step {reader.checkpoint.step} has no rank {rank}; its last is {count - 1}")

    def summaries() -> Iterator[Summary]:
        for number, data in enumerate(pipeline(reader.record_bytes, range(count), reader.parallelism)):
            part = catalog.read(number, data)
            wrapped.update(part.record.wrapped)
            yield Summary.of(part)

    summary = merged(summaries())
    catalog.holders = summary.holders
    differing = dict.fromkeys(summary.unequal_copies(), False) | summary.differing
    if rank:
        catalog.prefer(part := catalog.read(rank))
        own = overlaid(Summary.of(part).tree, summary.tree)
        summary = Summary(own, {}).absorb(summary)
    return Source(reader, catalog, *summary.as_table(common=True), differing, wrapped)
