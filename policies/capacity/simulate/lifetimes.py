"""Records the copies of a simulated run in its history."""

from collections import deque
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from tierctl.policies.capacity.history import CopyLifetime, History
from tierctl.policies.capacity.scenario import Timing
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest

SAVED = "the job saved it"
_REPLACED = "no rule keeps it"
_AGED = "its checkpoint was deleted"


class Save(NamedTuple):
    """A checkpoint's write to the first tier."""

    id: str
    step: int
    began: datetime
    sealed: datetime


class Lifetimes:
    """Begins and ends the lifetimes. Weights have their own only while a tier lacks their checkpoint."""

    def __init__(self, timing: Timing, history: History) -> None:
        self.current: dict[tuple[str, str], CopyLifetime] = {}
        """The sealed copies, by tier and id."""
        self._stays = history.stays
        self._replicas = {tier.name: timing.replicas(tier) for tier in timing.policy.tiers}

    def begin(self, tier: str, copy: Manifest, reason: str, now: datetime) -> CopyLifetime:
        replicas = self._replicas[tier]
        components = {id: size * replicas for id, size in copy.components.items()}
        stay = CopyLifetime(
            tier, copy.id, copy.step, copy.bytes * replicas, reason, now, components=components
        )
        self._stays.append(stay)
        return stay

    def seal(self, stay: CopyLifetime, now: datetime) -> None:
        for component in stay.components:
            self.end(stay.tier, component, "its checkpoint arrived", now)
        stay.sealed = now
        self.current[stay.tier, stay.checkpoint] = stay

    def rotate(self, tier: str, saves: Sequence[Save], size: int, kept: int) -> list[str]:
        """Records saves of `size` bytes to a tier that keeps the last `kept`. Returns the ids that stay."""
        present = deque(self.current.pop(place) for place in list(self.current) if place[0] == tier)
        size *= self._replicas[tier]
        for save in saves:
            stay = CopyLifetime(tier, save.id, save.step, size, SAVED, save.began, save.sealed)
            self._stays.append(stay)
            present.append(stay)
            if len(present) > kept:
                oldest = present.popleft()
                oldest.ended, oldest.fate = save.sealed, _REPLACED
        self.current |= {(tier, stay.checkpoint): stay for stay in present}
        return [stay.checkpoint for stay in present]

    def sealed_since(self, tier: str, since: datetime) -> list[str]:
        stays = (stay for stay in self.current.values() if stay.tier == tier)
        return [stay.checkpoint for stay in stays if stay.sealed and stay.sealed > since]

    def revive(self, id: str, since: datetime) -> bool:
        """Takes back the deletion of a save, if it was sealed before `since` and replaced after that."""
        stay = next((s for s in reversed(self._stays) if s.checkpoint == id and s.copy_reason == SAVED), None)
        if not (stay and stay.sealed and stay.ended and stay.sealed <= since < stay.ended):
            return False
        if stay.fate == _REPLACED:
            stay.ended, stay.fate = None, ""
            self.current[stay.tier, id] = stay
        return not stay.ended

    def end(self, tier: str, id: str, reason: str, now: datetime) -> None:
        """Records the deletion of a folder. A base has no lifetime, since it goes with its last copy."""
        if not (stay := self.current.pop((tier, id), None)):
            return
        stay.ended, stay.fate = now, reason
        if stay.copy_reason == _AGED and stay.began == now:  # The weights only followed their checkpoint.
            self._stays.pop(next(n for n in reversed(range(len(self._stays))) if self._stays[n] is stay))
        elif (weights := layout.weights_id(id)) in stay.components:
            base = {other: size for other, size in stay.components.items() if other != weights}
            size = sum(stay.components.values())
            self.current[tier, weights] = CopyLifetime(
                tier, weights, stay.step, size, _AGED, now, components=base
            )
            self._stays.append(self.current[tier, weights])
