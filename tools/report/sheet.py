"""All that the page tells of one run, real or simulated, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from statistics import median
from typing import Literal, NamedTuple

from tierctl.policies.capacity.history import History
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.config.units import format_duration

Tone = Literal["", "good", "doubtful", "bad"]


class Figure(NamedTuple):
    name: str
    value: str
    detail: str = ""
    tone: Tone = ""


class Notice(NamedTuple):
    text: str
    tone: Tone


class Place(NamedTuple):
    """How a tier is doing, and the run's folder on it."""

    folder: str
    state: str
    tone: Tone = ""
    free: int | None = None


class Checkpoint(NamedTuple):
    time: datetime
    metrics: str = ""
    pins: Sequence[str] = ()
    is_live: bool = True


class Drill(NamedTuple):
    tier: str | None
    """None for the user's script."""
    verdict: str
    tone: Tone
    limit: float | None = None
    time: datetime | None = None
    step: int | None = None
    bytes: int | None = None
    seconds: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Sheet:
    policy: Policy
    history: History
    nodes: int
    summary: str
    figures: Sequence[Figure]
    notices: Sequence[Notice]
    places: Mapping[str, Place]
    checkpoints: Mapping[str, Checkpoint]
    """Of every one in the history."""
    rollbacks: Sequence[datetime] = ()
    drills: Sequence[Drill] | None = None
    """None in a simulation."""

    def units(self, tier: TierPolicy) -> int:
        return self.nodes if tier.per_node else 1


def stall_figure(history: History) -> Figure:
    seconds = [stall.seconds for stall in history.stalls]
    if not seconds:
        return Figure("Stall of a save", "–", "no save is recorded")
    return Figure(
        "Stall of a save",
        format_duration(median(seconds)),
        f"median; {format_duration(max(seconds))} at worst",
    )
