"""The data that a report page shows about one run, real or simulated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from statistics import median
from typing import Literal, NamedTuple

from tierctl.engine.storage.journal import Event
from tierctl.policies.capacity.history import History
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.config.units import format_duration

Tone = Literal["", "good", "doubtful", "bad"]
"""The CSS class that gives a value its color."""


class Figure(NamedTuple):
    """One of the headline numbers at the top of the page."""

    name: str
    value: str
    detail: str = ""
    tone: Tone = ""


class Notice(NamedTuple):
    """A warning or a note below the headline numbers."""

    text: str
    tone: Tone = ""


class TierState(NamedTuple):
    """The run's folder on a tier, and the state of that tier."""

    folder: str
    state: str
    tone: Tone = ""
    free: int | None = None


class Checkpoint(NamedTuple):
    """The details of one checkpoint in the table of kept checkpoints."""

    time: datetime
    metrics: str = ""
    pins: Sequence[str] = ()
    is_live: bool = True


class Drill(NamedTuple):
    """The last drill of a tier, or of the user's script if `tier` is None."""

    tier: str | None
    verdict: str
    tone: Tone
    rto: float | None
    event: Event | None = None
    step: int | None = None


@dataclass(frozen=True)
class Content:
    """Everything that the templates need for one run."""

    policy: Policy
    history: History
    nodes: int
    summary: str
    figures: Sequence[Figure]
    notices: Sequence[Notice]
    tiers: Mapping[str, TierState]
    checkpoints: Mapping[str, Checkpoint]
    """Every checkpoint in the history, by its id."""
    rollbacks: Sequence[datetime] = ()
    drills: Sequence[Drill] | None = None
    """None in a simulation."""

    def instances(self, tier: TierPolicy) -> int:
        """Returns how many instances of the tier there are: one per node, or one for a shared tier."""
        return self.nodes if tier.per_node else 1


def stall_figure(history: History) -> Figure:
    seconds = [stall.seconds for stall in history.stalls]
    if not seconds:
        return Figure("Stall of a save", "–", "no save is recorded")
    detail = f"median; {format_duration(max(seconds))} at worst"
    return Figure("Stall of a save", format_duration(median(seconds)), detail)
