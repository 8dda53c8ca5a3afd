"""The manifest, which seals a copy, and the records, which describe its parts.

Checksums form a chain: the manifest has its own and each record's, and a record has one for each
chunk of its files. A manifest so stays small however many files there are.
"""

import json
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, AwareDatetime, Field, NonNegativeInt, model_validator

from tierctl._native import crc32c
from tierctl.tiers import layout
from tierctl.tiers.blocks import chunk_count
from tierctl.tiers.document import Model
from tierctl.tiers.layout import Position

MAX_RECORD_SIZE = 1 << 30

Metrics = dict[str, int | float]
Compression = Literal["zstd"]
Line = tuple[Position, ...]
"""The history behind a generation: for each earlier one on its line, the last checkpoint that counts."""


def _in_utc(time: datetime) -> datetime:
    if not 1 < time.year < 9999:  # A calendar rule must be able to move it into any time zone.
        raise ValueError(f"{time} is out of range")
    return time.astimezone(timezone.utc)


def _id(name: str) -> str:
    layout.parse_id(name)
    return name


def _inside(name: str) -> str:
    reserved = name.partition("/")[0] in (layout.MANIFEST, layout.COMPRESSED, layout.INDEXES, layout.NOTES)
    if reserved or not (layout.is_inside(name) and layout.is_own_file(name)):
        raise ValueError(f"{name!r} is not the name of a checkpoint's file")
    return name


Time = Annotated[AwareDatetime, AfterValidator(_in_utc)]
CheckpointId = Annotated[str, AfterValidator(_id)]
InnerName = Annotated[str, AfterValidator(_inside)]


class Digest(NamedTuple):
    size: Annotated[int, Field(ge=0, le=MAX_RECORD_SIZE)]
    crc32c: int

    @classmethod
    def of(cls, data: bytes) -> "Digest":
        return cls(len(data), crc32c(data))


class Manifest(Model):
    run: str
    id: CheckpointId
    step: NonNegativeInt
    time: Time
    line: Line = ()
    metrics: Metrics = Field(default_factory=dict)
    kind: Literal["state", "files"] = "state"
    """A saved state, or another tool's folder."""
    origin: str | None = None
    """A digest of an imported folder's names and bytes."""
    bytes: NonNegativeInt
    parts: tuple[Digest, ...]
    """The record of each part."""

    # The rest describes this copy alone.
    compression: Compression | None = None
    stored_bytes: NonNegativeInt | None = None
    held: tuple[NonNegativeInt, ...] | None = None
    """In one node's share of a checkpoint of many nodes, the parts that its own ranks wrote."""
    held_bytes: NonNegativeInt | None = None
    spare: tuple[NonNegativeInt, ...] | None = None
    """The parts that it keeps for other nodes."""

    @model_validator(mode="after")
    def _step_is_in_id(self) -> "Manifest":
        if layout.parse_id(self.id)[0] != self.step:
            raise ValueError(f"{self.id} is not step {self.step}")
        return self

    @cached_property
    def position(self) -> Position:
        return layout.parse_id(self.id)[1]

    @property
    def is_share(self) -> bool:
        return self.held is not None

    @property
    def parts_here(self) -> Sequence[int]:
        return range(len(self.parts)) if self.held is None else (*self.held, *(self.spare or ()))

    @property
    def footprint(self) -> int:
        return next(size for size in (self.stored_bytes, self.held_bytes, self.bytes) if size is not None)

    def as_saved(self) -> "Manifest":
        """Without what describes one copy."""
        return self.limited_to(None, None)

    def limited_to(self, parts: Sequence[int] | None, size: int | None) -> "Manifest":
        """For a plain copy of only these parts, which have that many bytes."""
        share = {"held": None if parts is None else tuple(parts), "held_bytes": size, "spare": None}
        return self.model_copy(update={"compression": None, "stored_bytes": None, **share})


class File(Model):
    name: InnerName
    size: NonNegativeInt
    checksums: list[int]

    @model_validator(mode="after")
    def _one_checksum_per_chunk(self) -> "File":
        if len(self.checksums) != chunk_count(self.size):
            raise ValueError(f"{self.name} needs one checksum per chunk")
        return self


class Record(Model):
    files: list[File]
    empty_folders: list[InnerName] = Field(default_factory=list)
    state: Any = None
    """The tree of a saved state and its tensors, which only `engine.state` interprets."""

    def encode(self) -> bytes:
        files = [file.model_dump() for file in self.files]
        content = {"files": files, "empty_folders": self.empty_folders, "state": self.state}
        return json.dumps(content, separators=(",", ":"), allow_nan=False, check_circular=False).encode()
