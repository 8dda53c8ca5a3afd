"""The checkpoints that a mover could not read, and when it reads them again."""

import math
from dataclasses import dataclass

from tierctl.errors import Error
from tierctl.tiers.inventory import Inventory

_PAUSES = (0.0, 10.0, 300.0)
"""In seconds, before each try that nobody has asked for."""
_REST_FACTOR = 20
"""A caller who waits gets another try only after this many times as long as the last one took."""


@dataclass
class _Schedule:
    tries: int = 0
    due_at: float = math.inf
    rests_until: float = 0.0
    is_awaited: bool = False
    was_noted: bool = False


class DamagedCheckpoints:
    """Keeps those of which no good copy was found. The fault may pass, so each is read again. Does no I/O."""

    def __init__(self) -> None:
        self.errors: dict[str, Error] = {}
        self._schedules: dict[str, _Schedule] = {}
        self._running: set[str] = set()

    @property
    def awaited(self) -> set[str]:
        """Those whose next try counts as work: the first, and one that was asked for."""
        return {id for id in self.errors if self._schedules[id].is_awaited}

    def add(self, id: str, error: Error, now: float) -> None:
        if id not in self.errors:
            self._plan_next(self._schedules.setdefault(id, _Schedule()), now)
        self.errors[id] = error

    def ask_again(self, now: float, *, is_last_chance: bool) -> None:
        for schedule in (self._schedules[id] for id in self.errors):
            if is_last_chance or schedule.rests_until <= now:
                schedule.due_at, schedule.is_awaited = now, True

    def take_due(self, inventory: Inventory, now: float) -> list[str]:
        """Those to read now. One is due at once when someone has found it whole, or repaired it."""
        due = []
        for id in self.errors.keys() - self._running:
            schedule, sources = self._schedules[id], inventory.sources(id)
            is_noted = any(id in inventory[tier].damaged for tier in sources)
            is_cleared, schedule.was_noted = schedule.was_noted and not is_noted, is_noted
            if not sources:
                schedule.is_awaited = False
            elif is_cleared or schedule.due_at <= now:
                schedule.due_at, schedule.is_awaited = math.inf, schedule.is_awaited or is_cleared
                due.append(id)
        self._running.update(due)
        return due

    def finished(self, id: str, began: float, now: float, *, is_whole: bool) -> None:
        self._running.discard(id)
        schedule = self._schedules[id]
        schedule.tries, schedule.rests_until = schedule.tries + 1, now + _REST_FACTOR * (now - began)
        if is_whole:
            del self.errors[id]
        elif schedule.due_at == math.inf:  # Otherwise it was asked for again meanwhile.
            self._plan_next(schedule, now)

    def _plan_next(self, schedule: _Schedule, now: float) -> None:
        pause = _PAUSES[schedule.tries] if schedule.tries < len(_PAUSES) else math.inf
        schedule.due_at, schedule.is_awaited = now + pause, not schedule.tries
