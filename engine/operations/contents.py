"""Lists a checkpoint's files, tensors and ancestry. It reads only the records, and needs no torch."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from tierctl.engine.operations.components import copies_on
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.policies.planning.lineage import line_through
from tierctl.tiers import layout
from tierctl.tiers.format.attachments import ATTACHED
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Start
from tierctl.tiers.format.record import StateRecord
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.util.threads import pipeline

Rows = list[dict[str, Any]]

_MAX_PARTS_WITHOUT_SAMPLING = 64
_FIRST_PARTS = 16
"""A sample always has this many of the first parts."""


class Contents(NamedTuple):
    """The files and tensors of a checkpoint, as rows for JSON."""

    files: Rows
    """A file has no size if the record of its part was not read."""
    tensors: Rows
    parts_read: list[int]


class _Part(NamedTuple):
    """What the record of one part lists."""

    files: Rows
    tensors: list[tuple[str | None, dict[str, Any]]]
    """Each tensor with its replica group, which is named "FIRST+COUNT-DIGEST" after its ranks."""
    whole_shards: frozenset[str] = frozenset()
    """The names of the Shards of which the part has every element."""

    @property
    def tensor_names(self) -> set[str]:
        """The names of the part's tensors. They are the same for all ranks of one pipeline stage."""
        return {tensor["name"] for _, tensor in self.tensors}


def read_contents(run: Run, inventory: Inventory, checkpoint: Manifest, *, every_part: bool) -> Contents:
    """Lists the files, and the tensors with their global shapes. Tied tensors are stored and listed once."""
    sources = run.sources(inventory, checkpoint)
    copies_here = (copies_on(inventory, tier.name)[checkpoint.checkpoint_id] for tier in sources)
    visible = sorted({part for copy in copies_here for part in copy.parts_here})
    with Reader(checkpoint, sources) as reader:
        parts = _read(reader, visible) if every_part else _sample(reader, visible)
    files: Rows = []
    for number in range(len(checkpoint.parts)):
        unread = [{"name": layout.tensors_name(number), "bytes": None}]
        files += parts[number].files if number in parts else unread

    # Use only the first rank of each replica group. A later rank's shards may be empty, which hides ties.
    first_ranks: dict[str, int] = {}
    tensors: dict[str, dict[str, Any]] = {}
    copies = Counter(name for part in parts.values() for name in part.whole_shards)
    for number, part in sorted(parts.items()):
        for group, tensor in part.tensors:
            if copies[tensor["name"]] > 1:
                tensor["spread"] = "replicated"
            if group is None or first_ranks.setdefault(group, number) == number:
                tensors.setdefault(repr(tensor), tensor)
    return Contents(files, list(tensors.values()), sorted(parts))


def _sample(reader: Reader, numbers: Sequence[int]) -> dict[int, _Part]:
    """Reads enough records to find the tensors of every pipeline stage, or all records if there are few.

    One record is enough if a replica group spans all ranks. Otherwise the stages are found by bisection.
    """
    if len(numbers) <= _MAX_PARTS_WITHOUT_SAMPLING:
        return _read(reader, numbers)
    parts = _read(reader, numbers[:1])
    if any(f"+{len(reader.checkpoint.parts)}-" in (group or "") for group, _ in parts[numbers[0]].tensors):
        return parts
    indexes = [0]
    new = [*range(1, _FIRST_PARTS), len(numbers) - 1]
    while new:
        parts |= _read(reader, [numbers[index] for index in new])
        indexes = sorted([*indexes, *new])
        gaps = ((low, high) for low, high in pairwise(indexes) if high - low > 1)
        new = [
            (a + b) // 2 for a, b in gaps if parts[numbers[a]].tensor_names != parts[numbers[b]].tensor_names
        ]
    return parts


def _read(reader: Reader, numbers: Sequence[int]) -> dict[int, _Part]:
    def read(number: int) -> _Part:
        record = reader.record(number)
        stored = reader.checkpoint.files_of(record)
        files = [{"name": f.name.removeprefix(f"{layout.FILES}/"), "bytes": f.size} for f in stored]
        if record.state is None and reader.checkpoint.kind != "state":
            return _Part(files, [])
        state = StateRecord.parse(record.state, f"{reader.checkpoint.id}/{layout.record_name(number)}")
        tensors = _tensors(state, single_rank=len(reader.checkpoint.parts) == 1)
        if (weights := reader.checkpoint.weights) and reader.checkpoint.is_weights_only:
            prefixes = tuple(f"{path}." for path in weights.paths)
            tensors = (each for each in tensors if f"{each[1]['name']}.".startswith(prefixes))
        return _Part(files, list(tensors), frozenset(_whole_shards(state)))

    return dict(zip(numbers, pipeline(read, numbers, reader.parallelism), strict=True))


def _tensors(state: StateRecord, *, single_rank: bool) -> Iterator[tuple[str | None, dict[str, Any]]]:
    further_regions = {index for shard in state.joined.values() for index in shard.indices[1:]}
    for index, entry in enumerate(state.tensors):
        if isinstance(entry, int) or index in further_regions:  # An integer is a tie to another tensor.
            continue
        if entry.name.startswith(ATTACHED):
            continue
        shape, group, spread = entry.shape, None, "per rank"
        if index in state.joined:
            shape, spread = state.joined[index].shape, "sharded"
        elif shard := state.shards.get(index):
            shape, group = shard.region.shape, shard.region.scope
            spread = "sharded" if set(shard.region.placements) - {"R"} else "replicated"
        row = {"name": entry.name, "dtype": entry.dtype, "shape": list(shape)}
        yield group, row if single_rank else row | {"spread": spread}


def _whole_shards(state: StateRecord) -> Iterator[str]:
    for first, (shape, indices) in state.joined.items():
        count = sum(math.prod(state.shards[index].region.size) for index in indices)
        if count == math.prod(shape) and not isinstance(entry := state.tensors[first], int):
            yield entry.name


def generations_of(inventory: Inventory, checkpoint: Manifest) -> Rows:
    """Lists the generations that led to the checkpoint, oldest first, each with its last step if known."""
    starts = {start.generation: start for start in inventory.marks.of(Start)}
    steps = {other.position: other.step for other in inventory.with_weights.checkpoints.values()}
    return [
        {
            "generation": position.generation.number,
            "by": start.by if (start := starts.get(position.generation)) else None,
            "node": start.node if start else None,
            "step": steps.get(position),
        }
        for position in line_through(checkpoint)
    ]
