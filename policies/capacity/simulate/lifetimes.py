"""Records the copies of a simulated run in its history."""

from datetime import datetime

from tierctl.policies.capacity.history import CopyLifetime, History
from tierctl.policies.capacity.scenario import Timing
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest

_AGED = "its checkpoint was deleted"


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
