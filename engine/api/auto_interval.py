"""Chooses the interval of `every: auto`, from the measured stall of saves and the mover's backlog."""

from concurrent.futures import Future

from tierctl.engine.mover.client import MoverClient
from tierctl.engine.save.commit import CommitResult
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import format_duration
from tierctl.policies.planning.cadence import RECENT_SAVES, auto_interval, pacing_tiers, typical
from tierctl.tiers.util.log import log


class AutoInterval:
    """Adapts the interval between saves to their measured stall. Only rank 0's answer is used."""

    def __init__(self, policy: Policy, mover: MoverClient) -> None:
        self._settings = policy.save
        self._tiers = {tier.name for tier in pacing_tiers(policy)}
        self._mover = mover
        self._stalls: list[float] = []
        self._committing: Future[CommitResult] | None = None
        self._interval = auto_interval(policy.save, None)
        self._has_warned = False

    def follow(self, committing: Future[CommitResult]) -> None:
        """Tracks a new save, whose stall is known once it is committed."""
        self._update_interval()
        self._committing = committing

    def is_due(self, elapsed: float) -> bool:
        """Whether the interval has passed, and the last save has drained or `max_interval` has passed too."""
        self._update_interval()
        if elapsed < self._interval:
            return False
        if not (self._committing or self._mover.is_copying_to(self._tiers)):
            return True
        if elapsed < self._settings.max_interval:
            return False
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "the last save has not reached its tiers within save.max_interval of %s; the next goes ahead",
                format_duration(self._settings.max_interval),
            )
        return True

    def _update_interval(self) -> None:
        if self._committing and self._committing.done():
            if not self._committing.exception():
                self._stalls = [*self._stalls, self._committing.result().stall][-RECENT_SAVES:]
                self._interval = auto_interval(self._settings, typical(self._stalls))
            self._committing = None
