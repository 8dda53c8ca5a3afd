"""Finds the stored pieces of a tensor among a checkpoint's parts, reading only the records that it needs."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierctl.engine.state.shards.boxes import Box, boxes_of
from tierctl.engine.state.snapshot.file_layout import StoredTensor, stored_dtype
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Corrupt, Error
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import File
from tierctl.tiers.format.record import StateRecord

Holders = Mapping[str, NDArray[np.int64]]
"""For each sharding, a row for each region: the number of a part whose rank held it, its start, its size."""
Locations = dict[tuple[str, Box], tuple[int, int]]
"""For the name and a box of a sharded tensor: the part that stores it, and its offset or else -1."""


@contextmanager
def explaining_out_of_memory(step: int) -> Iterator[None]:
    """Reports a failed allocation as `Error`. `Corrupt` would needlessly fall back to an older checkpoint."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        message = f"step {step} needs more memory than this process can get; read fewer keys of it"
        raise Error(message) from error


class Piece(NamedTuple):
    """A region of a tensor, and where it is stored: in which part's file, and at what offset."""

    part: int
    offset: int
    box: Box


class PartRecord:
    """One rank's parsed record, with its tensors checked against the size of its file."""

    def __init__(self, reader: Reader, number: int, data: bytes) -> None:
        record, checkpoint = reader.parse_record(number, data), reader.checkpoint
        self._what = f"{checkpoint.id}/{layout.record_name(number)}"
        if len(record.files) != 1 and not record.joined:
            raise self._invalid(f"it has {len(record.files)} files")
        self.number = number
        self.file = record.joined or record.files[0]
        self.record = StateRecord.parse(record.state, self._what)
        self.boxes: dict[str, list[Box]] = {}
        """The boxes that this rank held, by `StoredTensor.sharding`. Only a Shard has other than one."""
        self.locations: Locations = {}
        absent = checkpoint.weights.rest_bytes if checkpoint.weights and checkpoint.is_weights_only else 0
        self.table = self._table(is_only_part=len(checkpoint.parts) == 1, max_bytes=checkpoint.bytes + absent)
        self._locate()

    def _table(self, *, is_only_part: bool, max_bytes: int) -> list[StoredTensor]:
        """Builds and checks the table of tensors.

        No entry may reach outside the file, or make a reader allocate more than the checkpoint holds.
        """
        table: list[StoredTensor] = []
        record, file_size, total = self.record, self.file.size, 0
        strides = record.strides or {}
        default = None if record.strides is None else ()
        dtype_of, key_of = cache(stored_dtype), cache(json.dumps)
        for index, entry in enumerate(record.tensors):
            if isinstance(entry, int):
                table.append(table[entry])
                continue
            name, dtype_name, shape, offset, on_host = entry
            dtype, shard = dtype_of(dtype_name), record.shards.get(index)
            size = math.prod(shape) * dtype.itemsize
            owner, key, common = self.number, None, is_only_part
            if offset is None:
                if is_only_part or not shard:
                    raise self._invalid(f"{name} is stored nowhere")
                offset = -1
            elif offset + size > file_size or (total := total + size) > file_size:
                raise self._invalid(f"it puts {name} outside its file")
            elif size and offset % dtype.itemsize:
                raise self._invalid(f"{name} is not aligned")
            if shard:
                region, owner = shard
                fills_region = math.prod(region.size) * dtype.itemsize == size
                shape, size = region.shape, math.prod(region.shape) * dtype.itemsize
                if size > max_bytes or not fills_region:
                    raise self._invalid(f"{name} does not fit its sharding")
                key, common = key_of(region[:3]), index not in record.unequal
            row = name, dtype, shape, offset, size, on_host, owner, key, common, index
            table.append(StoredTensor._make((*row, strides.get(index, default))))
        return table

    def _locate(self) -> None:
        """Fills `boxes` and `locations`, and gives each Shard's regions the whole tensor's entry."""
        record, table = self.record, self.table
        in_shards = {index for shard in record.joined.values() for index in shard.indices}
        for index, (region, owner) in record.shards.items():
            if index not in in_shards:
                self._add(table[index], [(Box(region.start, region.size), owner, table[index].offset)])
        key_of = cache(json.dumps)
        for first, (shape, indices) in record.joined.items():
            stored, pieces = table[first], []
            for index in indices:
                (region, owner), offset = record.shards[index], table[index].offset
                for box in boxes_of(Box(region.start, region.size), shape):
                    pieces.append((box, owner, offset))
                    offset += box.volume * stored.dtype.itemsize if offset >= 0 else 0
            key = key_of((shape, record.shards[first].region.scope.partition("/")[0], ()))
            common = record.unequal.isdisjoint(indices)
            self._add(stored := stored._replace(shape=shape, sharding=key, common=common, strides=()), pieces)
            for index in indices:
                table[index] = stored

    def _add(self, stored: StoredTensor, pieces: list[tuple[Box, int, int]]) -> None:
        boxes = [box for box, _, _ in pieces]
        if self.boxes.setdefault(stored.sharding or "", boxes) != boxes:
            raise self._invalid("it has two regions of one sharding")
        for box, owner, offset in pieces:
            self.locations[stored.name, box] = owner, offset

    def _invalid(self, why: str) -> Corrupt:
        return Corrupt(f"{self._what} is not valid: {why}")


class ShardIndex:
    """Finds where the regions of sharded tensors are stored. It reads a part's record when first needed."""

    def __init__(self, reader: Reader) -> None:
        self._holders: Holders = {}
        self._preferred: dict[str, dict[Box, int]] = {}
        self._covers: dict[tuple[str | None, Box], list[tuple[int, Box]] | None] = {}
        self._reader = reader
        self._files: dict[int, File] = {}
        self._locations: dict[int, Locations] = {}
        """The locations of each part that has been read."""

    def set_holders(self, holders: Holders) -> None:
        self._holders, self._preferred, self._covers = holders, {}, {}

    def read(self, number: int, data: bytes | None = None) -> PartRecord:
        """Parses a part's record. `data` is the record's bytes, if the caller has read them already."""
        part = PartRecord(self._reader, number, self._reader.record_bytes(number) if data is None else data)
        self._files[number] = part.file
        self._locations[number] = part.locations
        return part

    def file(self, part: int) -> File:
        if part not in self._files:
            self.read(part)
        return self._files[part]

    def prefer(self, part: PartRecord) -> None:
        """Makes this part the source of its own regions, since a replica's values may differ."""
        self._preferred |= {key: dict.fromkeys(boxes, part.number) for key, boxes in part.boxes.items()}
        self._covers = {}

    def cover(self, stored: StoredTensor, box: Box) -> list[tuple[int, Box]]:
        """Like `find_cover`, but raises `Corrupt` if the known regions lack some of `box`."""
        if (needed := self.find_cover(stored, box)) is None:
            raise Corrupt(f"the parts of step {self._reader.checkpoint.step} lack some of {stored.name}")
        return needed

    def find_cover(self, stored: StoredTensor, box: Box) -> list[tuple[int, Box]] | None:
        """Returns the known regions that together contain `box`, or None. It reads nothing."""
        if (key := (stored.sharding, box)) not in self._covers:
            known = self._regions_near(stored.sharding or "", box)
            needed = [(part, region) for part, region in known if region == box][:1] or [
                (part, region) for part, region in known if region.overlap(box).volume
            ]
            is_covered = sum(region.overlap(box).volume for _, region in needed) == box.volume
            self._covers[key] = needed if is_covered else None
        return self._covers[key]

    def pieces(self, stored: StoredTensor, regions: list[tuple[int, Box]]) -> Iterator[Piece]:
        """Yields where each region is stored. A part's record may point to a replica's part for the bytes."""
        for part, region in regions:
            owner, offset = self._location(part, stored, region)
            if owner != part:
                owner, offset = self._location(owner, stored, region)
            if not 0 <= offset <= self.file(owner).size - region.volume * stored.dtype.itemsize:
                raise Corrupt(f"no part of step {self._reader.checkpoint.step} stores {stored.name}")
            yield Piece(owner, offset, region)

    def _regions_near(self, sharding: str, box: Box) -> list[tuple[int, Box]]:
        """Returns the preferred part's regions, and those of the other parts that reach into `box`."""
        own = self._preferred.get(sharding, {})
        found = [(part, region) for region, part in own.items()]
        if box not in own and (rows := self._holders.get(sharding)) is not None:
            axes, (start, size) = len(box.start), np.array(box, np.int64)
            starts, sizes = rows[:, 1 : 1 + axes], rows[:, 1 + axes :]
            for part, *row in rows[((starts < start + size) & (starts + sizes > start)).all(axis=1)].tolist():
                if (region := Box(tuple(row[:axes]), tuple(row[axes:]))) not in own:
                    found.append((part, region))
        return found

    def _location(self, part: int, stored: StoredTensor, box: Box) -> tuple[int, int]:
        self.file(part)
        return self._locations[part].get((stored.name, box), (part, -1))
