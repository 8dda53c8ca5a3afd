"""The manifest, which seals a copy, and the records, which describe its parts.

Checksums form a chain: the manifest holds its own and that of each record, and a record holds one for each
chunk of its files. A manifest therefore stays small however many files there are.
"""

import json
import re
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    ValidationInfo,
    model_validator,
)

from tierctl._native import CHUNK
from tierctl.errors import Unsupported
from tierctl.tiers import layout
from tierctl.tiers.blocks import chunk_count
from tierctl.tiers.format import limits
from tierctl.tiers.format.digests import Digest as Digest
from tierctl.tiers.format.digests import Digests
from tierctl.tiers.format.document import STORED, Model
from tierctl.tiers.format.limits import MAX_RECORD_SIZE
from tierctl.tiers.layout import Position

_METRIC_LIMIT = 10**limits.MAX_METRIC_DIGITS
_MAX_LEVEL = 255
"""The maximum bytes that file systems allow in one level of a path."""
_SECTION = re.compile(r"(base|weights)/part-[0-9]+\.safetensors")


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
    if reserved or not (layout.is_inside(name) and (layout.is_own_file(name) or _SECTION.fullmatch(name))):
        raise ValueError(f"{name!r} is not the name of a checkpoint's file")
    path = name.encode()
    sizes = [len(level) for level in path.split(b"/")]
    if len(path) > limits.MAX_NAME_SIZE or len(sizes) > limits.MAX_DEPTH or max(sizes) > _MAX_LEVEL:
        raise Unsupported(
            f"{name[:100]!r}... is too long a path: the limits are {limits.MAX_NAME_SIZE} bytes, "
            f"{limits.MAX_DEPTH} levels, and {_MAX_LEVEL} bytes in each level"
        )
    return name


Time = Annotated[AwareDatetime, AfterValidator(_in_utc)]
CheckpointId = Annotated[str, AfterValidator(_checked_id)]
InnerName = Annotated[str, AfterValidator(_checked_name)]


def _checked_base_id(name: str) -> str:
    if not layout.is_base_id(name):
        raise ValueError(f"{name!r} is not the id of a base")
    return name


class Base(Model):
    """The component that holds a checkpoint's unchanging tensors. Its id is a digest of their bytes."""

    id: Annotated[str, AfterValidator(_checked_base_id)]
    bytes: Size


class Weights(Model):
    """The component that holds a checkpoint's records, and those of its weights that are not in a base."""

    paths: Annotated[tuple[str, ...], Field(fail_fast=True)]
    """The paths of the state that can be read without the rest of the checkpoint."""
    bytes: Size
    rest_bytes: Size
    """The size of the rest."""
    absent: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = None
    """The policy's weights that the state lacked. If one is misspelt, the rest has weights, so it stays."""


class Manifest(Model):
    """Describes one copy of a checkpoint, or of its weights. It is written last, and seals the copy.

    Its sizes include the components that it requires.
    """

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
    base: Base | None = None
    weights: Weights | None = None
    bytes: Size
    parts: Annotated[Sequence[Digest], GetPydanticSchema(Digests.schema)]
    """The digest of each part's record."""

    # The remaining fields describe this copy, not the checkpoint.
    compression: Compression | None = None
    stored_bytes: Size | None = None
    held: Parts | None = None
    """If this copy is one node's share of a checkpoint, the parts that the node's own ranks wrote."""
    held_bytes: Size | None = None
    spare: Parts | None = None
    """The parts that a share holds as replicas for other nodes."""
    joined: bool | None = None
    """Whether each part is one file with all its sections, as in memory. The copy then needs no component."""
    in_components: dict[str, Size] | None = None
    """How many of the copy's bytes are in "base" and in "weights"."""

    @model_validator(mode="after")
    def _is_consistent(self, info: ValidationInfo) -> "Manifest":
        if layout.parse_id(self.id)[0] != self.step:
            raise ValueError(f"{self.id} is not step {self.step}")
        if info.context == STORED and not self.parts:
            raise ValueError("it lists no parts")
        if self.is_share and max(self.parts_here, default=-1) >= len(self.parts):
            raise ValueError("it holds a part that it does not list")
        if self.is_weights_only and not self.weights:
            raise ValueError("it does not say which paths are weights")
        return self

    @property
    def version(self) -> int:
        return 2 if self.base or self.weights else 1

    @property
    def is_weights_only(self) -> bool:
        return self.id.startswith("weights-")

    @property
    def checkpoint_id(self) -> str:
        """The id of the checkpoint, also if this is the manifest of its weights."""
        return layout.checkpoint_of(self.id)

    def _components(self) -> dict[str, int]:
        sizes = {"base": self.base.bytes} if self.base else {}
        if self.weights and not self.is_weights_only:
            sizes["weights"] = self.weights.bytes
        if self.in_components is None:  # The copy is only planned.
            sizes = {name: size * self.footprint // max(self.bytes, 1) for name, size in sizes.items()}
        ids = {"base": self.base.id if self.base else "", "weights": layout.weights_id(self.id)}
        return {ids[name]: (self.in_components or sizes).get(name, 0) for name in sizes}

    @property
    def components(self) -> dict[str, int]:
        """The ids of the components that this copy needs on its tier, with the bytes that it has in each."""
        return self._components() if (self.base or self.weights) and not self.joined else {}

    @property
    def own_bytes(self) -> int:
        """The bytes in the copy's own folder."""
        return self.footprint - sum(self.components.values())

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
        """The bytes that this copy takes up on its tier, with its components."""
        return next(size for size in (self.stored_bytes, self.held_bytes, self.bytes) if size is not None)

    def as_saved(self) -> "Manifest":
        """The manifest without the fields that describe one copy."""
        return self.limited_to(None, None)

    def limited_to(self, parts: Sequence[int] | None, size: int | None) -> "Manifest":
        """The manifest for an uncompressed copy of only these parts, which have `size` bytes."""
        share = {"held": None if parts is None else tuple(parts), "held_bytes": size, "spare": None}
        storage = dict.fromkeys(("compression", "stored_bytes", "joined", "in_components"))
        return self.model_copy(update=storage | share)

    def weights_only(self) -> "Manifest":
        """The manifest of this copy's weights component."""
        if self.is_weights_only:
            return self
        assert self.weights
        size, stored = self.bytes - self.weights.rest_bytes, self.in_components
        return self.model_copy(
            update={
                "id": layout.weights_id(self.id),
                "bytes": size,
                "held_bytes": self.held_bytes and self.held_bytes * size // self.bytes,
                "stored_bytes": sum(stored.values()) if stored else None,
                "in_components": stored and {"base": stored.get("base", 0)},
            }
        )

    def files_of(self, record: "Record") -> list["File"]:
        """The files of a part that a copy with this manifest has."""
        return [f for f in record.files if not self.is_weights_only or layout.section_of(f.name) != "rest"]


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


class JoinedFile(File):
    """A part's sections as the one file that its record's offsets refer to.

    Each section begins at a chunk's start. The zeros before it are not stored apart, and have no checksum.
    """

    sections: list[tuple[int, File]]
    """Each section's offset, and its file."""

    @classmethod
    def of(cls, files: Sequence[File]) -> "JoinedFile":
        sections, checksums = [], list[int]()
        for file in files:
            sections.append((len(checksums) * CHUNK, file))
            checksums += file.checksums
        name, size = files[-1].name.rpartition("/")[2], sections[-1][0] + files[-1].size
        return cls.model_construct(name=name, size=size, checksums=checksums, sections=sections)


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

    @cached_property
    def joined(self) -> JoinedFile | None:
        """The part's sections as one file, or None if it has nothing in a component."""
        has_sections = bool(self.files) and layout.section_of(self.files[0].name) != "rest"
        return JoinedFile.of(self.files) if has_sections else None

    def encode(self) -> bytes:
        files = [file.model_dump() for file in self.files]
        content = {"files": files, "empty_folders": self.empty_folders, "state": self.state}
        content = ({"format": 2} if self.joined else {}) | content
        data = json.dumps(content, separators=(",", ":"), allow_nan=False, check_circular=False).encode()
        if len(data) > MAX_RECORD_SIZE:
            raise Unsupported(
                f"the record of this part would have {len(data)} bytes, and the limit is {MAX_RECORD_SIZE}; "
                "keep long lists and texts in tensors, arrays or bytes"
            )
        return data
