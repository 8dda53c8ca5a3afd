"""Marks: small facts about a run, one file each, that are never changed.

What a run's marks say is the union over its tiers, in whatever order they arrived.
"""

import re
import secrets
from collections.abc import Iterable
from datetime import datetime, timezone
from functools import cached_property
from typing import Annotated, ClassVar, TypeVar

from pydantic import AfterValidator, Field

from tierctl.errors import Corrupt, NewerFormat, UsageError
from tierctl.tiers import layout
from tierctl.tiers.format import document
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE
from tierctl.tiers.format.manifest import CheckpointId, Line, Manifest, Metrics, Time
from tierctl.tiers.layout import Generation

_NAME = re.compile(r"([a-z]+)-[0-9a-f]{16}\.json")


def _fits_an_id(generation: Generation) -> Generation:
    """The next job's is made from it."""
    layout.parse_id(layout.checkpoint_id(0, layout.Position(generation, 0)))
    return generation


class Mark(document.Model):
    """The base class of marks."""

    kind: ClassVar[str]
    """Starts the file's name, so it must never change."""
    token: str = Field(default_factory=lambda: secrets.token_hex(8), pattern="^[0-9a-f]{16}$")
    time: Time = Field(default_factory=lambda: datetime.now(timezone.utc))
    """For people only: order never comes from a clock."""

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.token}.json"


class Start(Mark):
    """A generation begins, and its line becomes the live line."""

    kind = "start"
    generation: Annotated[Generation, AfterValidator(_fits_an_id)]
    line: Line
    by: str
    """"job", "rollback" or "import"."""
    process: str | None = None
    node: str | None = None
    ranks: int | None = None
    nodes: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = None
    """Of a job with more than one rank."""
    began: Time | None = None
    """When the job opened or restored."""
    previous_save: Time | None = None
    """Of the newest checkpoint that it saw, which is the last sign of life of the job before."""
    unlisted: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = None
    """The tiers on which its writer could not see the run. Imports and marks of earlier releases lack it."""
    passed: Line | None = None
    """For each generation, the last checkpoint that its writer saw and left off its line."""
    named: bool | None = None
    """Whether a user named the checkpoint that it goes on from."""


class Finish(Mark):
    """The job of this generation has ended; cleanly if it names its last checkpoint."""

    kind = "finish"
    generation: Generation
    checkpoint: CheckpointId | None = None
    outcome: str | None = None
    """One of "finished", "preempted" and "failed". Marks of earlier releases lack it."""


class Pin(Mark):
    kind = "pin"
    checkpoint: CheckpointId
    label: str


class Unpin(Mark):
    kind = "unpin"
    pin: str
    """The token of the pin that it cancels."""


class Eviction(document.Model):
    """A copy was deleted for room before the tiers that want its checkpoint had it."""

    tier: str
    wanted_by: Annotated[tuple[str, ...], Field(fail_fast=True)]
    manifest: Manifest
    """For the keep rules, should no copy be left. It lists only the first part."""


class Annotation(Mark):
    kind = "annotation"
    checkpoint: CheckpointId
    metrics: Metrics
    revision: int
    """Above that of every annotation of this checkpoint that its writer saw."""
    eviction: Eviction | None = None
    loss_reported: bool | None = None
    """`archive` has failed once because no copy of the checkpoint is left."""
    given_up: bool | None = None
    """A job could not see the checkpoint, and a user has left it to the keep rules."""


class Imported(Mark):
    """Outlives its checkpoint, so that a folder which has been pruned does not come in again."""

    kind = "imported"
    checkpoint: CheckpointId
    origin: str
    """As in the manifest."""
    fingerprint: str
    """A digest of the files' names, sizes and times, which spares reading them."""


class Receipt(Mark):
    """Tells training of a copy that it cannot see. It lies on home only, and goes with its copy."""

    kind = "receipt"
    tier: str
    manifest: Manifest


_KINDS = {cls.kind: cls for cls in (Start, Finish, Pin, Unpin, Annotation, Imported, Receipt)}
M = TypeVar("M", bound=Mark)


def is_mark_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def decode_mark(name: str, data: bytes, what: str) -> Mark:
    kind = _KINDS.get(name.partition("-")[0])
    if kind is None:
        document.require_known_format(data, what)
        raise NewerFormat(f"{what} is a kind of mark that this release does not know; upgrade tierctl")
    mark = document.decode(kind, data, what, MAX_DOCUMENT_SIZE)
    if mark.name != name:
        raise Corrupt(f"{what} holds another mark than its name says")
    return mark


def check_label(label: object) -> str:
    """A label names a checkpoint, so it must not look like another kind of name."""
    if not isinstance(label, str) or not 0 < len(label.strip()) <= 200 or not label.isprintable():
        raise UsageError(f"a pin's label is 1 to 200 printable characters, not {label!r}")
    if label.lower() == "latest" or label.strip().replace("_", "").isdecimal() or layout.is_id(label):
        raise UsageError(f'"{label}" cannot be a label, since it reads as a step, an id or "latest"')
    return label


class Marks:
    """What a set of marks amounts to."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        self.by_name = {mark.name: mark for mark in marks}

    def of(self, kind: type[M]) -> list[M]:
        return [mark for mark in self.by_name.values() if isinstance(mark, kind)]

    @cached_property
    def pins(self) -> list[Pin]:
        cancelled = {unpin.pin for unpin in self.of(Unpin)}
        return [pin for pin in self.of(Pin) if pin.token not in cancelled]

    @cached_property
    def labels(self) -> dict[str, list[str]]:
        """The labels of each pinned checkpoint."""
        found: dict[str, set[str]] = {}
        for pin in self.pins:
            found.setdefault(pin.checkpoint, set()).add(pin.label)
        return {checkpoint: sorted(labels) for checkpoint, labels in found.items()}

    @cached_property
    def _annotated(self) -> dict[str, Metrics]:
        found: dict[str, Metrics] = {}
        for note in sorted(self.of(Annotation), key=lambda note: (note.revision, note.token)):
            found.setdefault(note.checkpoint, {}).update(note.metrics)
        return found

    def metrics(self, checkpoint: Manifest) -> Metrics:
        """Those given at the save, with later annotations on top."""
        later = self._annotated.get(checkpoint.id)
        return {**checkpoint.metrics, **later} if later else checkpoint.metrics
