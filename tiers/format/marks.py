"""Marks: small, immutable records of what happened to a run, one file each.

A run's marks are the union of those on its tiers, and the order in which they arrived does not matter.
"""

import re
import secrets
from collections.abc import Iterable
from datetime import datetime, timezone
from functools import cached_property
from typing import Annotated, ClassVar, TypeVar

from pydantic import AfterValidator, Field

from tierctl.errors import UsageError
from tierctl.tiers import layout
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import CheckpointId, Line, Manifest, Metrics, Time
from tierctl.tiers.layout import Generation

_NAME = re.compile(r"([a-z]+)-[0-9a-f]{16}\.json")


def _fits_an_id(generation: Generation) -> Generation:
    """Refuse a generation that cannot appear in an id, since the next job derives its own from it."""
    layout.parse_id(layout.checkpoint_id(0, layout.Position(generation, 0)))
    return generation


ValidGeneration = Annotated[Generation, AfterValidator(_fits_an_id)]


class Mark(document.Model):
    """The base class of marks."""

    kind: ClassVar[str]
    """The prefix of the mark's file name, so it must never change."""
    token: str = Field(default_factory=lambda: secrets.token_hex(8), pattern="^[0-9a-f]{16}$")
    time: Time = Field(default_factory=lambda: datetime.now(timezone.utc))
    """When the mark was created. The order of generations and checkpoints never depends on it."""

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.token}.json"


class Start(Mark):
    """Records the start of a generation, whose line becomes the live line."""

    kind = "start"
    generation: ValidGeneration
    line: Line
    by: str
    """What started the generation: "job", "rollback" or "import"."""
    process: str | None = None
    node: str | None = None
    ranks: int | None = None
    nodes: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = None
    """The nodes of a job with more than one rank."""
    began: Time | None = None
    """When the job opened the run, or restored a checkpoint."""
    previous_save: Time | None = None
    """The time of the newest checkpoint that the job saw, which is the previous job's last known activity."""
    unlisted: Annotated[tuple[str, ...], Field(fail_fast=True)] | None = None
    """The tiers on which the mark's writer could not see the run. Imports and earlier releases omit it."""
    passed: Line | None = None
    """For each generation, the last checkpoint that the mark's writer saw and did not include in its line."""
    named: bool | None = None
    """Whether a user named the checkpoint from which the generation continues."""
    source: str | None = None
    """The checkpoint outside this run from which the job started, without any password."""


class Finish(Mark):
    """Records that a generation's job has ended. After a clean end, `checkpoint` is its last checkpoint."""

    kind = "finish"
    generation: Generation
    checkpoint: CheckpointId | None = None
    outcome: str | None = None
    """One of "finished", "preempted" and "failed". Marks of earlier releases lack it."""
    drained: bool | None = None
    """Set in the second mark of a finished job, which is written once all its copies are made."""


class Pin(Mark):
    """Gives a checkpoint a label, and keeps it from being deleted."""

    kind = "pin"
    checkpoint: CheckpointId
    label: str
    weights_only: bool | None = None
    """Whether only the checkpoint's weights were left when it was pinned."""

    @property
    def subject(self) -> str:
        """The id of what must not be lost: the checkpoint, or its weights."""
        return layout.weights_id(self.checkpoint) if self.weights_only else self.checkpoint


class Unpin(Mark):
    """Cancels a pin."""

    kind = "unpin"
    pin: str
    """The token of the pin that it cancels."""


class Eviction(document.Model):
    """Records that a copy was deleted to make room, before the tiers that want its checkpoint had it."""

    tier: str
    wanted_by: Annotated[tuple[str, ...], Field(fail_fast=True)]
    manifest: Manifest
    """The evicted copy's manifest, shortened to its first part. The keep rules use it if no copy is left."""
    weights_only: bool | None = None
    """Whether the copy was of the weights alone. Their manifest then has the checkpoint's id."""


class Annotation(Mark):
    """Adds metrics or other information to a checkpoint after it was saved."""

    kind = "annotation"
    checkpoint: CheckpointId
    metrics: Metrics
    revision: int
    """Higher than that of every annotation of this checkpoint that the mark's writer saw."""
    eviction: Eviction | None = None
    loss_reported: bool | None = None
    """Whether `archive` has already reported that no copy is left, so that it does not fail for it again."""
    given_up: bool | None = None
    """Whether a user has released this unseen checkpoint, so that the keep rules may delete it."""


class Imported(Mark):
    """Records an imported folder. It outlives the checkpoint, so that a pruned one is not imported again."""

    kind = "imported"
    checkpoint: CheckpointId
    origin: str
    """The same digest as `Manifest.origin`."""
    fingerprint: str
    """A digest of the files' names, sizes and times, which identifies the folder without reading it."""


class Receipt(Mark):
    """Records a copy on a tier that training cannot reach.

    It is stored on the home tier, and deleted with the copy.
    """

    kind = "receipt"
    tier: str
    manifest: Manifest

    @property
    def version(self) -> int:
        """That of the manifest. A release that cannot read the copy would delete its receipt as stale."""
        return self.manifest.version


M = TypeVar("M", bound=Mark)


def is_mark_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def check_label(label: object) -> str:
    """Return a valid label for a pin, or raise UsageError.

    A label must not look like a step, an id or "latest".
    """
    if not isinstance(label, str) or not 0 < len(label.strip()) <= 200 or not label.isprintable():
        raise UsageError(f"a pin's label is 1 to 200 printable characters, not {label!r}")
    if label.lower() == "latest" or label.strip().replace("_", "").isdecimal() or layout.is_id(label):
        raise UsageError(f'"{label}" cannot be a label, since it reads as a step, an id or "latest"')
    return label


class Marks:
    """A set of marks, and the pins and metrics that result from them."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        self.by_name = {mark.name: mark for mark in marks}

    def of(self, kind: type[M]) -> list[M]:
        return [mark for mark in self.by_name.values() if isinstance(mark, kind)]

    @cached_property
    def pins(self) -> list[Pin]:
        """The pins that have not been cancelled."""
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
        """The checkpoint's metrics from its save, updated by later annotations."""
        later = self._annotated.get(checkpoint.checkpoint_id)
        return {**checkpoint.metrics, **later} if later else checkpoint.metrics
