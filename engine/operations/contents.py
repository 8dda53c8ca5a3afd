"""What a checkpoint holds and where it came from, read without torch and without its tensors."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.policies.planning.lineage import line_through
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Start
from tierctl.tiers.format.record import StateRecord
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.util.threads import pipeline

Rows = list[dict[str, Any]]

_FEW_PARTS, _FIRST_PARTS = 64, 16


class Contents(NamedTuple):
    files: Rows
    """Those of parts whose records were not read have no size."""
    tensors: Rows
    parts_read: list[int]


class _Part(NamedTuple):
    files: Rows
    tensors: list[tuple[str | None, dict[str, Any]]]
    """Each with its scope: the name of the ranks that have it together, "FIRST+COUNT-DIGEST"."""

    @property
    def outline(self) -> set[str]:
        """Equal for the ranks of one stage of a pipeline."""
        return {tensor["name"] for _, tensor in self.tensors}


def contents(run: Run, inventory: Inventory, checkpoint: Manifest, *, every_part: bool = False) -> Contents:
    """Tensors are listed whole. One that is tied to another is stored, and listed, once."""
    sources = run.sources(inventory, checkpoint)
    in_sight = sorted({p for tier in sources for p in inventory[tier.name].copies[checkpoint.id].parts_here})
    with Reader(checkpoint, sources) as reader:
        parts = _read(reader, in_sight) if every_part else _sample(reader, in_sight)
    files: Rows = []
    for number in range(len(checkpoint.parts)):
        files += (
            parts[number].files if number in parts else [{"name": layout.tensors_name(number), "bytes": None}]
        )

    # The first rank of a scope speaks for all: a later one's shards may be empty, which hides ties.
    speakers: dict[str, int] = {}
    tensors: dict[str, dict[str, Any]] = {}
    for number, part in sorted(parts.items()):
        for scope, tensor in part.tensors:
            if scope is None or speakers.setdefault(scope, number) == number:
                tensors.setdefault(repr(tensor), tensor)
    return Contents(files, list(tensors.values()), sorted(parts))


def _sample(reader: Reader, numbers: Sequence[int]) -> dict[int, _Part]:
    """One record does for a model that all ranks share. A pipeline's stages are found by bisection."""
    if len(numbers) <= _FEW_PARTS:
        return _read(reader, numbers)
    parts = _read(reader, numbers[:1])
    if any(f"+{len(reader.checkpoint.parts)}-" in (scope or "") for scope, _ in parts[numbers[0]].tensors):
        return parts
    places, new = [0], [*range(1, _FIRST_PARTS), len(numbers) - 1]
    while new:
        parts |= _read(reader, [numbers[place] for place in new])
        places = sorted([*places, *new])
        gaps = ((low, high) for low, high in pairwise(places) if high - low > 1)
        new = [(a + b) // 2 for a, b in gaps if parts[numbers[a]].outline != parts[numbers[b]].outline]
    return parts


def _read(reader: Reader, numbers: Sequence[int]) -> dict[int, _Part]:
    def read(number: int) -> _Part:
        record, prefix = reader.record(number), f"{layout.FILES}/"
        files = [{"name": file.name.removeprefix(prefix), "bytes": file.size} for file in record.files]
        if record.state is None and reader.checkpoint.kind != "state":
            return _Part(files, [])
        state = StateRecord.parse(record.state, f"{reader.checkpoint.id}/{layout.record_name(number)}")
        return _Part(files, list(_tensors(state, alone=len(reader.checkpoint.parts) == 1)))

    return dict(zip(numbers, pipeline(read, numbers, reader.parallelism), strict=True))


def _tensors(state: StateRecord, *, alone: bool) -> Iterator[tuple[str | None, dict[str, Any]]]:
    for index, entry in enumerate(state.tensors):
        if isinstance(entry, int):
            continue
        shape, scope, how = entry.shape, None, "per rank"
        if shard := state.shards.get(index):
            shape, scope = shard.region.shape, shard.region.scope
            how = "sharded" if set(shard.region.placements) - {"R"} else "replicated"
        row = {"name": entry.name, "dtype": entry.dtype, "shape": list(shape)}
        yield scope, row if alone else row | {"spread": how}


def history(inventory: Inventory, checkpoint: Manifest) -> Rows:
    """The generations on its line, oldest first, each with its last step there if that is still known."""
    starts = {start.generation: start for start in inventory.marks.of(Start)}
    steps = {other.position: other.step for other in inventory.checkpoints.values()}
    return [
        {
            "generation": position.generation.number,
            "by": start.by if (start := starts.get(position.generation)) else None,
            "node": start.node if start else None,
            "step": steps.get(position),
        }
        for position in line_through(checkpoint)
    ]
