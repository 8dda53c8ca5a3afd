"""Finds the stored pieces of a tensor among a checkpoint's parts, reading only the records that it must."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.snapshot.file_layout import Stored, stored_dtype
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Corrupt, Error
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import File
from tierctl.tiers.format.record import StateRecord

Holders = Mapping[str, Sequence[tuple[int, Box]]]
"""For each sharding, its regions, each with a part whose rank had it."""


@contextmanager
def explaining_out_of_memory(step: int) -> Iterator[None]:
    """Raises `Error` for a failed allocation. `Corrupt` would lead to an older checkpoint for no reason."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise Error(
            f"step {step} needs more memory than this process can get; read fewer keys of it"
        ) from error


class Piece(NamedTuple):
    part: int
    offset: int
    box: Box


class Part:
    """One rank's record, with its tensors checked against its file."""

    def __init__(self, reader: Reader, number: int, data: bytes) -> None:
        record, checkpoint = reader.parse_record(number, data), reader.checkpoint
        self._what = f"{checkpoint.id}/{layout.record_name(number)}"
        if len(record.files) != 1:
            raise self._invalid(f"it has {len(record.files)} files")
        self.number = number
        self.file = record.files[0]
        self.record = StateRecord.parse(record.state, self._what)
        self._keys = {r: json.dumps(r[:3]) for r in {shard.region for shard in self.record.shards.values()}}
        self.boxes = {key: Box(region.start, region.size) for region, key in self._keys.items()}
        if len(self.boxes) != len(self._keys):
            raise self._invalid("it has two regions of one sharding")
        self.table = self._table(alone=len(checkpoint.parts) == 1, most=checkpoint.bytes)

    def _table(self, *, alone: bool, most: int) -> list[Stored]:
        """No entry can reach outside the file, or make a reader allocate more than the checkpoint holds."""
        table: list[Stored] = []
        record, part, file_size, total = self.record, self.number, self.file.size, 0
        strides, usual = record.strides or {}, None if record.strides is None else ()
        dtype_of = cache(stored_dtype)
        for index, entry in enumerate(record.tensors):
            if isinstance(entry, int):
                table.append(table[entry])
                continue
            name, dtype_name, shape, offset, on_host = entry
            dtype, shard = dtype_of(dtype_name), record.shards.get(index)
            size, owner, key, common = math.prod(shape) * dtype.itemsize, part, None, alone
            if offset is None:
                if alone or not shard:
                    raise self._invalid(f"{name} is stored nowhere")
                offset = -1
            elif offset + size > file_size or (total := total + size) > file_size:
                raise self._invalid(f"it puts {name} outside its file")
            elif size and offset % dtype.itemsize:
                raise self._invalid(f"{name} is not aligned")
            if shard:
                region, owner = shard
                local, shape, size = size, region.shape, math.prod(region.shape) * dtype.itemsize
                if size > most or math.prod(region.size) * dtype.itemsize != local:
                    raise self._invalid(f"{name} does not fit its sharding")
                key, common = self._keys[region], index not in record.unequal
            steps = strides.get(index, usual)
            table.append(
                Stored._make((name, dtype, shape, offset, size, on_host, owner, key, common, index, steps))
            )
        return table

    @property
    def unequal(self) -> list[str]:
        """The names of the sharded tensors whose replicas differed."""
        return [self.table[index].name for index in self.record.unequal]

    def _invalid(self, why: str) -> Corrupt:
        return Corrupt(f"{self._what} is not valid: {why}")


class ShardIndex:
    def __init__(self, reader: Reader) -> None:
        self.holders: Holders = {}
        self._reader = reader
        self._files: dict[int, File] = {}
        self._places: dict[int, dict[str, tuple[int, int]]] = {}
        """Of each part that has been read, the part and offset of each sharded tensor."""

    def read(self, number: int, data: bytes | None = None) -> Part:
        part = Part(self._reader, number, self._reader.record_bytes(number) if data is None else data)
        self._files[number] = part.file
        self._places[number] = (
            {s.name: (s.part, s.offset) for s in part.table if s.sharding} if part.boxes else {}
        )
        return part

    def file(self, part: int) -> File:
        if part not in self._files:
            self.read(part)
        return self._files[part]

    def prefer(self, part: Part) -> None:
        """Has this part's regions read as its rank had them, and not from a replica, which may differ."""
        others = {
            key: [entry for entry in known if entry[1] != part.boxes.get(key)]
            for key, known in self.holders.items()
        }
        self.holders = others | {k: [(part.number, box), *others.get(k, ())] for k, box in part.boxes.items()}

    def covers(self, stored: Stored, box: Box) -> bool:
        """Whether the known regions have all of `box`. Reads nothing."""
        return self._regions_for(stored, box) is not None

    def cover(self, stored: Stored, box: Box) -> list[tuple[int, Box]]:
        """The known regions that `box` needs."""
        if (needed := self._regions_for(stored, box)) is None:
            raise Corrupt(f"the parts of step {self._reader.checkpoint.step} lack some of {stored.name}")
        return needed

    def _regions_for(self, stored: Stored, box: Box) -> list[tuple[int, Box]] | None:
        known = self.holders.get(stored.sharding or "", ())
        needed = [(part, region) for part, region in known if region == box][:1] or [
            (part, region) for part, region in known if region.overlap(box).volume
        ]
        return needed if sum(region.overlap(box).volume for _, region in needed) == box.volume else None

    def pieces(self, stored: Stored, regions: list[tuple[int, Box]]) -> Iterator[Piece]:
        for part, region in regions:
            owner, offset = self._place(part, stored)
            if owner != part:
                owner, offset = self._place(owner, stored)
            if not 0 <= offset <= self.file(owner).size - region.volume * stored.dtype.itemsize:
                raise Corrupt(f"no part of step {self._reader.checkpoint.step} stores {stored.name}")
            yield Piece(owner, offset, region)

    def _place(self, part: int, stored: Stored) -> tuple[int, int]:
        self.file(part)
        return self._places[part].get(stored.name, (part, -1))
