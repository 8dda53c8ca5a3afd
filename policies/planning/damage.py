"""Remembers the checkpoints that could not be read, and when the scheduler reads them again."""

import math
from dataclasses import dataclass

from tierctl.errors import Error
from tierctl.tiers.inventory import Inventory

_DELAYS = (0.0, 10.0, 300.0)
"""The seconds before each automatic try. After the last, a checkpoint is read again only on request."""
_COOLDOWN_FACTOR = 20
"""After a try, requests for another are ignored for the try's duration multiplied by this factor."""


@dataclass
class _Schedule:
    """When one checkpoint is read again."""

    tries: int = 0
    due_at: float = math.inf
    cooldown_until: float = 0.0
    is_awaited: bool = False
    had_damage_note: bool = False

    def set_next_try(self, now: float) -> None:
        self.due_at = now + _DELAYS[self.tries] if self.tries < len(_DELAYS) else math.inf
        self.is_awaited = self.tries == 0


class DamagedCheckpoints:
    """The checkpoints of which no intact copy was found. Each is read again, as faults can be transient."""

    def __init__(self) -> None:
        self.errors: dict[str, Error] = {}
        self._schedules: dict[str, _Schedule] = {}
        self._reading_since: dict[str, float] = {}

    @property
    def awaited(self) -> set[str]:
        """The checkpoints whose next try the scheduler waits for: a first try, or a requested one."""
        return {id for id in self.errors if self._schedules[id].is_awaited}

    def add(self, id: str, error: Error, now: float) -> None:
        if id not in self.errors:
            self._schedules.setdefault(id, _Schedule()).set_next_try(now)
        self.errors[id] = error

    def ask_again(self, now: float, *, is_last_chance: bool) -> None:
        for schedule in (self._schedules[id] for id in self.errors):
            if is_last_chance or schedule.cooldown_until <= now:
                schedule.due_at = now
                schedule.is_awaited = True

    def take_due(self, inventory: Inventory, now: float) -> list[str]:
        """The checkpoints to read now. One is due at once if another process has removed its damage note."""
        due = []
        for id in self.errors.keys() - self._reading_since.keys():
            schedule, sources = self._schedules[id], inventory.sources(id)
            has_note = any(id in inventory[tier].damaged for tier in sources)
            is_cleared = schedule.had_damage_note and not has_note
            schedule.had_damage_note = has_note
            if not sources:
                schedule.is_awaited = False
            elif is_cleared or schedule.due_at <= now:
                schedule.due_at = math.inf
                schedule.is_awaited |= is_cleared
                self._reading_since[id] = now
                due.append(id)
        return due

    def finished(self, id: str, now: float, *, is_intact: bool) -> None:
        schedule = self._schedules[id]
        schedule.tries += 1
        schedule.cooldown_until = now + _COOLDOWN_FACTOR * (now - self._reading_since.pop(id))
        if is_intact:
            del self.errors[id]
        elif schedule.due_at == math.inf:  # Otherwise a caller asked for another try during this one.
            schedule.set_next_try(now)
