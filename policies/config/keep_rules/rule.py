"""The interface of a keep rule: what a rule is given, and what it returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from tierctl.tiers.format.manifest import Manifest, Metrics
from tierctl.tiers.format.marks import Marks

T = TypeVar("T")

Pick = tuple[Manifest, str]
"""A checkpoint, and the reason to keep it, which `tierctl ls` shows."""

KEEPS_EVERYTHING = "the tier keeps everything"


@dataclass(frozen=True)
class KeepCandidates:
    """The checkpoints from which a tier's rules pick."""

    checkpoints: Sequence[Manifest]
    """Oldest first."""
    own: Container[str]
    """The ids of the checkpoints that the tier already has."""
    live: Container[str]
    """The ids of the checkpoints on the live line."""
    marks: Marks
    zone: tzinfo
    now: datetime
    near: Container[str] = ()
    """The ids of the checkpoints that the tier can take without a copy to another tier first."""

    def only(self, ids: Container[str]) -> "KeepCandidates":
        """Narrows the candidates to `ids` and the tier's own copies."""
        return replace(self, checkpoints=[c for c in self.checkpoints if c.id in ids or c.id in self.own])

    def values(self, metric: str) -> Sequence[float | None]:
        """Each checkpoint's value of `metric`, in the order of `checkpoints`. It may be None or NaN."""
        if metric == "step":
            return [checkpoint.step for checkpoint in self.checkpoints]
        return [metrics.get(metric) for metrics in self._metrics]

    def preference(self, checkpoint: Manifest) -> tuple[bool, bool, bool]:
        """A sort key for breaking ties: a live checkpoint wins, and then the cheapest to get."""
        id = checkpoint.id
        return id in self.live, id in self.own, id not in self.own and id in self.near

    @cached_property
    def by_preference(self) -> list[Manifest]:
        """The checkpoints with the most preferred last, and among equals the newest last."""
        return sorted(self.checkpoints, key=self.preference)

    @cached_property
    def local_times(self) -> list[datetime]:
        """The save times in the policy's time zone, in the order of `by_preference`."""
        return [checkpoint.time.astimezone(self.zone) for checkpoint in self.by_preference]

    @cached_property
    def _metrics(self) -> list[Metrics]:
        return list(map(self.marks.metrics, self.checkpoints))


class Metric(NamedTuple):
    """A metric that a rule reads: a score to minimise or maximise, or a counter such as tokens.

    Sizing and the simulator use `kind` to make up values for it.
    """

    name: str
    kind: Literal["min", "max", "counter"]


class SaveRates(NamedTuple):
    """How fast the job that is being sized produces checkpoints. Times are in seconds."""

    between_saves: float
    between_offers: float
    """The time between two checkpoints that the tier is offered. The tier's `every` makes it longer."""
    step_time: float
    per_step: Mapping[str, float]
    """How much each counter grows in one step. It includes "step"."""


class Estimate(NamedTuple):
    """A group of copies that a rule keeps, for `tierctl size`.

    The patterns are:
    - "newest": the newest checkpoints that the tier is offered, `copies` of them.
    - "periodic": one checkpoint of each period of `seconds`, for the last `copies` periods.
    - "scattered": `copies` checkpoints of any age; each new save may become one of them.
    - "permanent": one more checkpoint every `seconds`, none of which is ever deleted.
    """

    pattern: Literal["newest", "periodic", "scattered", "permanent"]
    copies: float = math.inf
    seconds: float = 0


class KeepRule(ABC, Generic[T]):
    """One key of a tier's `keep` section, whose value has the type `T`.

    A tier keeps every checkpoint that at least one of its rules picks.
    """

    key: ClassVar[str]
    setting: ClassVar[Any]
    """The pydantic type of the value, such as `Count | None`. `config/fields.py` has the usual ones."""
    unset: ClassVar[Any] = None
    """The value in a policy without the key. The rule is off whenever its value is false or empty."""
    description: ClassVar[str]
    """The help that editors show, through `tierctl schema`."""
    example: ClassVar[str | None] = None
    """For a setting with keys of its own, a value that error messages can show."""
    ignores_every: ClassVar[bool] = False
    """Whether the rule picks from all checkpoints, including those that the tier's `every` skips."""
    keeps_recent: ClassVar[bool] = False
    """Whether the rule keeps each new save for a while, so that the tier must keep up with the saves."""

    def __init__(self, value: T) -> None:
        self.value = value

    @abstractmethod
    def pick(self, candidates: KeepCandidates) -> Iterable[Pick]:
        """Chooses the checkpoints to keep.

        The planner calls this on a tier's own copies to decide what stays, and on those plus the
        checkpoints of higher tiers to decide what to copy. A checkpoint that is picked must also be
        picked from any subset of the candidates that contains it. Otherwise the tier would copy
        checkpoints only to delete them.
        """

    @abstractmethod
    def estimate(self, rates: SaveRates) -> Iterable[Estimate]:
        """Says how many copies `pick` keeps at most."""

    def metrics(self) -> Iterable[Metric]:
        """The metrics that `pick` reads. Copies are held until some checkpoint has each of them."""
        return ()


class Everything(KeepRule[None]):
    """The rule of a tier that has no `keep` section."""

    keeps_recent = True

    def pick(self, candidates: KeepCandidates) -> Iterator[Pick]:
        return ((checkpoint, KEEPS_EVERYTHING) for checkpoint in candidates.checkpoints)

    def estimate(self, rates: SaveRates) -> Iterator[Estimate]:
        yield Estimate("newest")
