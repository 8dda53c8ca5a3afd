"""The manifest, which seals a copy, and the records, which describe its parts.

Checksums form a chain: the manifest holds its own and that of each record, and a record holds one for each
chunk of its files. A manifest therefore stays small however many files there are.
"""

import json
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, Field, ValidationInfo, model_validator

from tierctl._native import crc32c
from tierctl.errors import Unsupported
from tierctl.tiers import layout
from tierctl.tiers.blocks import chunk_count
from tierctl.tiers.format import limits
from tierctl.tiers.format.document import STORED, Model
from tierctl.tiers.format.limits import MAX_RECORD_SIZE
from tierctl.tiers.layout import Position

_METRIC_LIMIT = 10**limits.MAX_METRIC_DIGITS
_MAX_COMPONENT = 255
"""The maximum bytes that file systems allow in one component of a path."""


def _at_most(limit: int, what: str) -> BeforeValidator:
    """A validator that rejects a list or dict of more than `limit` items, before it validates any item."""

    def check(items: Any) -> Any:
        if isinstance(items, dict | list | tuple) and len(items) > limit:
            raise Unsupported(f"a checkpoint has at most {limit} {what}, not {len(items)}")
        return items

    return BeforeValidator(check)


def _checked_metric(value: int | float) -> int | float:
    if isinstance(value, int) and abs(value) >= _METRIC_LIMIT:
        raise Unsupported(f"metrics have at most {limits.MAX_METRIC_DIGITS} digits")
    return value


NonNegativeInt = Annotated[int, Field(ge=0)]
Metric = Annotated[int | float, AfterValidator(_checked_metric)]
Metrics = Annotated[dict[str, Metric], _at_most(limits.MAX_METRICS, "metrics")]
Tags = Annotated[dict[str, str], _at_most(limits.MAX_TAGS, "tags")]
Size = Annotated[int, Field(ge=0, le=limits.MAX_CHECKPOINT_SIZE)]
Parts = Annotated[tuple[NonNegativeInt, ...], Field(fail_fast=True)]
Compression = Literal["zstd"]
Line = Annotated[tuple[Position, ...], Field(fail_fast=True)]
"""A generation's ancestry: for each generation that it descends from, the last checkpoint it inherits."""


def _in_utc(time: datetime) -> datetime:
    if not 1 < time.year < 9999:  # A calendar rule must be able to convert it to any time zone.
        raise ValueError(f"{time} is out of range")
    return time.astimezone(timezone.utc)


def _checked_id(name: str) -> str:
    layout.parse_id(name)
    return name


def _checked_name(name: str) -> str:
    reserved = name.partition("/")[0] in (layout.MANIFEST, layout.COMPRESSED, layout.INDEXES, layout.NOTES)
    if reserved or not (layout.is_inside(name) and layout.is_own_file(name)):
        raise ValueError(f"{name!r} is not the name of a checkpoint's file")
    path = name.encode()
    sizes = [len(component) for component in path.split(b"/")]
    if len(path) > limits.MAX_NAME_SIZE or len(sizes) > limits.MAX_DEPTH or max(sizes) > _MAX_COMPONENT:
        raise Unsupported(
            f"{name[:100]!r}... is too long a path: the limits are {limits.MAX_NAME_SIZE} bytes, "
            f"{limits.MAX_DEPTH} levels, and {_MAX_COMPONENT} bytes in each level"
        )
    return name


Time = Annotated[AwareDatetime, AfterValidator(_in_utc)]
CheckpointId = Annotated[str, AfterValidator(_checked_id)]
InnerName = Annotated[str, AfterValidator(_checked_name)]


class Digest(NamedTuple):
    """The size and the checksum of a record."""

    size: Annotated[int, Field(ge=0, le=MAX_RECORD_SIZE)]
    crc32c: int

    @classmethod
    def of(cls, data: bytes) -> "Digest":
        return cls(len(data), crc32c(data))


class Manifest(Model):
    """Describes one copy of a checkpoint. It is written last, and its presence seals the copy."""

    run: str
    id: CheckpointId
    step: NonNegativeInt
    time: Time
    line: Line = ()
    metrics: Metrics = Field(default_factory=dict)
    tags: Tags | None = None
    """The texts that were given to `save`. None if there were none."""
    kind: Literal["state", "files"] = "state"
    """Whether the checkpoint is a saved state, or another tool's folder."""
    origin: str | None = None
    """A digest of an imported folder's names and bytes."""
    diverged: str | None = None
    """The path of the first trainable parameter that newly holds a NaN or an infinity."""
    exempt: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = None
    """The parameters that already held a NaN or an infinity when first saved. None if none were checked."""
    renames: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = None
    """A digest of each `rename` that the state has been through, so that none is applied twice."""
    bytes: Size
    parts: Annotated[tuple[Digest, ...], Field(fail_fast=True), _at_most(limits.MAX_PARTS, "parts")]
    """The digest of each part's record."""

    # The remaining fields describe this copy, not the checkpoint.
    compression: Compression | None = None
    stored_bytes: Size | None = None
    held: Parts | None = None
    """If this copy is one node's share of a checkpoint, the parts that the node's own ranks wrote."""
    held_bytes: Size | None = None
    spare: Parts | None = None
    """The parts that a share holds as replicas for other nodes."""

    @model_validator(mode="after")
    def _is_consistent(self, info: ValidationInfo) -> "Manifest":
        if layout.parse_id(self.id)[0] != self.step:
            raise ValueError(f"{self.id} is not step {self.step}")
        if info.context == STORED and not self.parts:
            raise ValueError("it lists no parts")
        if self.is_share and max(self.parts_here, default=-1) >= len(self.parts):
            raise ValueError("it holds a part that it does not list")
        return self

    @cached_property
    def position(self) -> Position:
        return layout.parse_id(self.id)[1]

    @property
    def is_share(self) -> bool:
        return self.held is not None

    @property
    def parts_here(self) -> Sequence[int]:
        """The numbers of the parts that this copy has."""
        return range(len(self.parts)) if self.held is None else (*self.held, *(self.spare or ()))

    @property
    def footprint(self) -> int:
        """The bytes that this copy takes up on its tier."""
        return next(size for size in (self.stored_bytes, self.held_bytes, self.bytes) if size is not None)

    def as_saved(self) -> "Manifest":
        """The manifest without the fields that describe one copy."""
        return self.limited_to(None, None)

    def limited_to(self, parts: Sequence[int] | None, size: int | None) -> "Manifest":
        """The manifest for an uncompressed copy of only these parts, which have `size` bytes."""
        share = {"held": None if parts is None else tuple(parts), "held_bytes": size, "spare": None}
        return self.model_copy(update={"compression": None, "stored_bytes": None, **share})


class File(Model):
    """A data file of a part, with the CRC32C of each of its chunks."""

    name: InnerName
    size: NonNegativeInt
    checksums: Annotated[list[int], Field(fail_fast=True)]

    @model_validator(mode="after")
    def _one_checksum_per_chunk(self) -> "File":
        if len(self.checksums) != chunk_count(self.size):
            raise ValueError(f"{self.name} needs one checksum per chunk")
        return self


class Record(Model):
    """Describes one part of a checkpoint, which is what one rank wrote."""

    files: Annotated[list[File], Field(fail_fast=True)]
    empty_folders: Annotated[list[InnerName], Field(fail_fast=True)] = Field(default_factory=list)
    state: Any = None
    """The tree of a saved state and its tensors. `StateRecord.parse` validates it."""

    @model_validator(mode="before")
    @classmethod
    def _not_too_many(cls, content: Any) -> Any:
        lists = map(content.get, ("files", "empty_folders")) if isinstance(content, dict) else ()
        if (count := sum(len(each) for each in lists if isinstance(each, list))) > limits.MAX_FILES:
            raise Unsupported(f"a part has at most {limits.MAX_FILES} files, not {count}")
        return content

    @model_validator(mode="after")
    def _is_a_tree(self) -> "Record":
        """Reject a name that appears twice, or as both a file and a folder.

        With a slash appended, a folder sorts directly before its content, so only neighbours are compared.
        """
        names = [f"{file.name}/" for file in self.files]
        files = set(names)
        for name, following in pairwise(sorted([*names, *(f"{name}/" for name in self.empty_folders)])):
            if name in files and following.startswith(name):
                raise ValueError(f"{name[:-1]} is listed twice, or is also a folder")
        return self

    def encode(self) -> bytes:
        files = [file.model_dump() for file in self.files]
        content = {"files": files, "empty_folders": self.empty_folders, "state": self.state}
        data = json.dumps(content, separators=(",", ":"), allow_nan=False, check_circular=False).encode()
        if len(data) > MAX_RECORD_SIZE:
            raise Unsupported(
                f"the record of this part would have {len(data)} bytes, and the limit is {MAX_RECORD_SIZE}; "
                "keep long lists and texts in tensors, arrays or bytes"
            )
        return data
