"""Heartbeats, which tell a slow rank from a dead one and from one that skips a collective."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.distributed.group_timeout import SaveStall

_MAX_SILENCE = 60.0
BEATS_PER_SILENCE = 12
_CHECKS_PER_SILENCE = 30


class _Beat(NamedTuple):
    number: int = -1
    seen_at: float = -math.inf
    busy_at: float = -math.inf


def heartbeat_timeout(timeout: float) -> float:
    """The seconds without a heartbeat after which a rank counts as dead, given `save.timeout`."""
    return min(timeout, _MAX_SILENCE)


def describe_dead(ranks: list[int], what: str, silence: float) -> str:
    return f"{name_ranks(ranks)} died or froze before or during {what}: no heartbeat for {silence:g} s"


class Heartbeat:
    """A thread that sends this rank's heartbeats. Rank 0 watches all other ranks, which watch only rank 0."""

    def __init__(self, silence: float, send: Callable[[int, bool], None]) -> None:
        self.silence = silence
        self.number = 0
        self.was_busy = True
        """Whether the last heartbeat said "busy"."""
        self._tasks: dict[object, bool] = {}
        """For each `busy` block that is running, whether it has a deadline."""
        self._stopped = threading.Event()
        threading.Thread(target=self._run, args=(send,), name="tierctl-beat", daemon=True).start()

    @contextmanager
    def busy(self, *, has_deadline: bool = True) -> Iterator[None]:
        """Marks a task. The heartbeat says "busy" while there are tasks and all of them have a deadline."""
        self._tasks[task := object()] = has_deadline
        try:
            yield
        finally:
            del self._tasks[task]

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, send: Callable[[int, bool], None]) -> None:
        while not self._stopped.wait(self.silence / BEATS_PER_SILENCE):
            self.was_busy = set(self._tasks.copy().values()) == {True}
            self.number += 1
            send(self.number, self.was_busy)


class Beats:
    """When this rank last saw a new heartbeat of each rank that it watches."""

    def __init__(self) -> None:
        self._last: dict[int, _Beat] = {}

    def record(self, rank: int, number: int, *, is_busy: bool) -> None:
        if number > (last := self._last.get(rank, _Beat())).number:
            now = time.monotonic()
            self._last[rank] = _Beat(number, now, now if is_busy else last.busy_at)

    def silent_for(self, seconds: float, ranks: Iterable[int], since: float) -> list[int]:
        """Returns those of `ranks` that have had no heartbeat for `seconds`, all of them after `since`."""
        if (cutoff := time.monotonic() - seconds) <= since:
            return []
        return [rank for rank in ranks if self._last.get(rank, _Beat()).seen_at < cutoff]

    def idle_for(self, seconds: float, ranks: Iterable[int], since: float) -> list[int]:
        """Like `silent_for`, but only heartbeats that say "busy" count."""
        if (cutoff := time.monotonic() - seconds) <= since:
            return []
        return [rank for rank in ranks if self._last.get(rank, _Beat()).busy_at < cutoff]


class FailureDetector:
    """Decides, during one wait for other ranks, whether one of them is dead or too late."""

    def __init__(self, beats: Beats, timeout: float, since: float) -> None:
        """A rank's silence counts from `since` at the earliest, and its lateness from now."""
        self._beats = beats
        self._timeout = timeout
        self._silence = heartbeat_timeout(timeout)
        self._since = since
        self._began = self._checked_at = time.monotonic()

    def check(self, absent: Callable[[], list[int]], what: str, stall: SaveStall | None) -> str | None:
        """Returns an error message if the wait must end.

        `absent` returns the ranks that have not arrived yet. Pass `stall` if training is waiting too.
        """
        if (now := time.monotonic()) - self._checked_at < self._silence / _CHECKS_PER_SILENCE:
            return None
        self._checked_at = now
        if not stall and now - self._since <= self._silence:
            return None
        ranks = absent()
        if dead := self._beats.silent_for(self._silence, ranks, self._since):
            return describe_dead(dead, what, self._silence)
        # The extra time keeps a rank that has just died from being reported as late.
        if late := self._beats.idle_for(self._timeout + self._silence / 2, ranks, self._began):
            return (
                f"{name_ranks(late)} did not reach {what} within {self._timeout:g} s, or is stuck in the "
                "state's own code"
            )
        if stall and ranks:
            idle = self._beats.idle_for(min(self._silence, stall.limit) / 2, ranks, self._began)
            return stall.check(f"{name_ranks(idle or ranks)} in {what}", others_are_training=bool(idle))
        return None
