"""Finds the stored pieces of a tensor among a checkpoint's parts, reading only the records that it must."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tierctl.engine.reader import Reader
from tierctl.engine.state.boxes import Box
from tierctl.engine.state.part import Stored, read_table
from tierctl.engine.state.tree import MAPPINGS, tag_of
from tierctl.errors import Corrupt, Error
from tierctl.tiers.manifest import File

Holders = Mapping[str, Sequence[tuple[int, Box]]]
"""For each sharding, its regions, each with a part whose rank had it."""


class Uncovered(Exception):
    """The parts that are known do not have all of a region."""


@contextmanager
def making_sense(step: int) -> Iterator[None]:
    """Around code that walks records. It spares them a walk of their own to check each node."""
    try:
        yield
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        RecursionError,
        Uncovered,
    ) as error:
        raise Corrupt(f"the record of step {step} makes no sense: {error!r:.300}") from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        # Not Corrupt, which would lead to an older checkpoint although this one may be sound.
        raise Error(
            f"step {step} needs more memory than this process can get; read fewer keys of it"
        ) from error


class Piece(NamedTuple):
    part: int
    offset: int
    box: Box


class Part:
    """One record. Its faults show as the errors that `making_sense` knows."""

    def __init__(self, reader: Reader, number: int, data: bytes) -> None:
        record = reader.parse_record(number, data)
        (self.file,) = record.files
        self.number = number
        self.state: dict[str, Any] = record.state
        if tag_of(self.state["tree"]) not in MAPPINGS:
            raise ValueError("the state is no dict")
        self.boxes: dict[str, Box] = {}
        keys = []
        for shape, scope, placements, start, size in self.state.get("shardings", ()):
            keys.append((key := json.dumps([shape, scope, placements]), Box.read(shape, shape).size))
            self.boxes[key] = Box.read(start, size)
        self.table = read_table(
            self.state["tensors"], self.file.size, number, alone=len(reader.checkpoint.parts) == 1
        )
        for index, spread in enumerate(self.state.get("spread", ())):
            if spread:
                (key, shape), owner = keys[spread[0]], spread[1]
                self.table[index] = self._as_whole(
                    self.table[index], key, shape, owner, reader.checkpoint.bytes
                )
        for index, entry in enumerate(self.state["tensors"] if keys else ()):
            self.table[index] = self.table[entry] if type(entry) is int else self.table[index]
        if any(stored.offset < 0 and not stored.sharding for stored in self.table):
            raise ValueError("a tensor is stored nowhere")

    def _as_whole(self, local: Stored, key: str, shape: tuple[int, ...], owner: int, most: int) -> Stored:
        if type(owner) is not int or owner < 0:
            raise ValueError(f"{local.name} is stored by no part")
        size, box = Box.whole(shape).volume * local.dtype.itemsize, self.boxes[key]
        if size > most or box.volume * local.dtype.itemsize != local.size or len(box.size) != len(shape):
            raise ValueError(f"{local.name} does not fit its sharding")
        return local._replace(shape=shape, size=size, part=owner, sharding=key, common=True)


class Catalog:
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

    def cover(self, stored: Stored, box: Box) -> list[tuple[int, Box]]:
        """The known regions that `box` needs. Reads nothing."""
        known = self.holders.get(stored.sharding or "", ())
        needed = [(part, region) for part, region in known if region == box][:1] or [
            (part, region) for part, region in known if region.overlap(box).volume
        ]
        if sum(region.overlap(box).volume for _, region in needed) != box.volume:
            raise Uncovered(stored.name)
        return needed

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
