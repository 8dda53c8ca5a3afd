"""What happened to a run's copies over time, whether it really ran or was simulated."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple


@dataclass
class CopyLifetime:
    """One copy's time on a tier, from the start of its write until its deletion."""

    tier: str
    checkpoint: str
    """The id of the checkpoint, or of its weights while the tier has only those."""
    step: int
    bytes: int
    """With its components. On a per-node tier, this is the sum over all nodes."""
    copy_reason: str
    began: datetime
    sealed: datetime | None = None
    """None if its write did not finish, and for simulated weights that came with their checkpoint."""
    ended: datetime | None = None
    fate: str = ""
    """Why it was deleted, or else why it is kept."""
    components: Mapping[str, int] = field(default_factory=dict)
    """How many of its bytes are in each component, by the component's id."""

    @property
    def folders(self) -> dict[str, int]:
        return {self.checkpoint: self.bytes - sum(self.components.values()), **self.components}


class _Span(NamedTuple):
    """One folder's time on a tier."""

    began: datetime
    ended: datetime | None
    bytes: int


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
        spans = list(self._spans(tier))
        added = [(began, size) for began, _, size in spans]
        removed = [(ended, -size) for _, ended, size in spans if ended]
        times, sizes = zip(*sorted([(self.start, 0), *added, *removed]), strict=True)
        return list(dict(zip(times, accumulate(sizes), strict=True)).items())

    def peak(self, tier: str) -> int:
        return max(size for _, size in self.occupancy(tier))

    def left(self, tier: str) -> int:
        """The bytes on the tier at the end."""
        return sum(size for _, ended, size in self._spans(tier) if not ended)

    def _spans(self, tier: str) -> Iterator[_Span]:
        """When each folder was on the tier. A component is there for as long as any copy needs it."""
        latest: dict[str, _Span] = {}
        for stay in sorted((stay for stay in self.stays if stay.tier == tier), key=lambda stay: stay.began):
            for folder, size in stay.folders.items():
                span, before = _Span(stay.began, stay.ended, size), latest.get(folder)
                if before and before.ended and before.ended <= span.began:
                    yield before
                elif before:
                    ended = before.ended and span.ended and max(before.ended, span.ended)
                    span = _Span(before.began, ended, max(before.bytes, size))
                latest[folder] = span
        yield from latest.values()
