"""What happened to a run's copies over time, whether it really ran or was simulated."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple


@dataclass
class CopyLifetime:
    """One copy's time on a tier, from the start of its write until its deletion."""

    tier: str
    checkpoint: str
    step: int
    bytes: int
    """On a per-node tier, this is the sum over all nodes."""
    copy_reason: str
    began: datetime
    sealed: datetime | None = None
    ended: datetime | None = None
    fate: str = ""
    """Why it was deleted, or else why it is kept."""


class Stall(NamedTuple):
    """How long one save held up training."""

    time: datetime
    step: int
    seconds: float


class Incident(NamedTuple):
    """A failure of the job, or of one tier."""

    time: datetime
    what: str
    tier: str | None = None


@dataclass
class History:
    """A run's copies, saves and failures between `start` and `end`."""

    tiers: list[str]
    start: datetime
    end: datetime
    stays: list[CopyLifetime] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)

    def occupancy(self, tier: str) -> list[tuple[datetime, int]]:
        """The bytes on the tier after each change. A copy counts in full from the start of its write."""
        own = [stay for stay in self.stays if stay.tier == tier]
        added = [(stay.began, stay.bytes) for stay in own]
        removed = [(stay.ended, -stay.bytes) for stay in own if stay.ended]
        times, sizes = zip(*sorted([(self.start, 0), *added, *removed]), strict=True)
        return list(dict(zip(times, accumulate(sizes), strict=True)).items())

    def peak(self, tier: str) -> int:
        return max(size for _, size in self.occupancy(tier))

    def mean(self, tier: str) -> float:
        """The bytes on the tier, averaged over time."""
        own = (stay for stay in self.stays if stay.tier == tier)
        held = sum(stay.bytes * ((stay.ended or self.end) - stay.began).total_seconds() for stay in own)
        return held / ((self.end - self.start).total_seconds() or 1)
