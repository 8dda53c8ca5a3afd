"""What happened to a run's copies over time, whether it really ran or was simulated."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple


@dataclass
class Stay:
    """The life of one copy."""

    tier: str
    checkpoint: str
    step: int
    bytes: int
    """On a node's tier, of all nodes together."""
    why_taken: str
    began: datetime
    sealed: datetime | None = None
    ended: datetime | None = None
    fate: str = ""
    """Why it went, or else why it stays."""


class Stall(NamedTuple):
    time: datetime
    step: int
    seconds: float


class Incident(NamedTuple):
    time: datetime
    what: str
    tier: str | None = None


@dataclass
class History:
    tiers: list[str]
    start: datetime
    end: datetime
    stays: list[Stay] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)

    def occupancy(self, tier: str) -> list[tuple[datetime, int]]:
        """The bytes on the tier from each change on. A copy counts in full from when it was begun."""
        own = [stay for stay in self.stays if stay.tier == tier]
        arrivals = [(stay.began, stay.bytes) for stay in own]
        changes = sorted([(self.start, 0), *arrivals, *((s.ended, -s.bytes) for s in own if s.ended)])
        times, sizes = zip(*changes, strict=True)
        return list(dict(zip(times, accumulate(sizes), strict=True)).items())

    def peak(self, tier: str) -> int:
        return max(size for _, size in self.occupancy(tier))

    def mean(self, tier: str) -> float:
        own = (stay for stay in self.stays if stay.tier == tier)
        held = sum(stay.bytes * ((stay.ended or self.end) - stay.began).total_seconds() for stay in own)
        return held / ((self.end - self.start).total_seconds() or 1)
