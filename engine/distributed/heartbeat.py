"""Heartbeats, which tell a slow rank from a dead one and from one that skips a collective."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.distributed.group_timeout import SaveStall
from tierctl.engine.distributed.store import Store
from tierctl.errors import RankFailed
from tierctl.tiers.util.log import ignoring

_MAX_SILENCE = 60.0
_BEATS_PER_SILENCE = 6
_CHECKS_PER_SILENCE = 30


class Beat(NamedTuple):
    """The last heartbeat that was read from a rank."""

    number: float
    seen_at: float


def heartbeat_timeout(timeout: float) -> float:
    """The seconds without a heartbeat after which a rank counts as dead, given `save.timeout`."""
    return min(timeout, _MAX_SILENCE)


def describe_dead(ranks: list[int], what: str, silence: float) -> str:
    return f"{name_ranks(ranks)} died or froze before or during {what}: no heartbeat for {silence:g} s"


def put_beat(store: Store, rank: int, number: float, *, is_busy: bool) -> None:
    """Publishes a heartbeat. Its number must differ from the last one's."""
    store.put(f"beat/{rank}", [number, is_busy])


class Heartbeat:
    """A thread that publishes this rank's heartbeats, and reads those of other ranks.

    Rank 0 reads the heartbeats of all other ranks, which read only rank 0's.
    """

    def __init__(self, store: Store, rank: int, size: int, silence: float) -> None:
        self.beats: dict[int, Beat] = {}
        self._watched = range(1, size) if rank == 0 else range(1)
        self._tasks: dict[object, bool] = {}
        """For each `busy` block that is running, whether it has a deadline."""
        self._stopped = threading.Event()
        arguments = store, rank, silence / _BEATS_PER_SILENCE
        self._thread = threading.Thread(target=self._run, args=arguments, name="tierctl-beat", daemon=True)
        self._thread.start()

    @contextmanager
    def busy(self, *, has_deadline: bool = True) -> Iterator[None]:
        """Marks a task. The heartbeat says "busy" while there are tasks and all of them have a deadline."""
        self._tasks[task := object()] = has_deadline
        try:
            yield
        finally:
            del self._tasks[task]

    def stop(self) -> None:
        """Stops the thread. The process aborts if Python exits while the thread is inside torch."""
        self._stopped.set()
        self._thread.join()

    def _run(self, store: Store, rank: int, interval: float) -> None:
        numbers = itertools.count(1)
        while not self._stopped.wait(interval):
            with ignoring(RankFailed, doing="exchanging heartbeats"):
                put_beat(store, rank, next(numbers), is_busy=set(self._tasks.copy().values()) == {True})
                # A `put` waits for no reply, so only this read notices an unreachable store.
                found = store.get_many([f"beat/{other}" for other in self._watched])
                for other, (number, _) in zip(self._watched, found, strict=True):
                    if other not in self.beats or self.beats[other].number != number:
                        self.beats[other] = Beat(number, time.monotonic())


class FailureDetector:
    """Decides, during one wait for other ranks, whether one of them is dead or too late."""

    def __init__(self, store: Store, timeout: float, beats: Mapping[int, Beat]) -> None:
        """`beats` has the heartbeats that were read before the wait."""
        self._store = store
        self._timeout = timeout
        self._silence = heartbeat_timeout(timeout)
        self._began = self._checked_at = time.monotonic()
        self._beats = dict(beats)
        self._busy_at: dict[int, float] = {}

    def check(self, absent: Callable[[], list[int]], what: str, stall: SaveStall | None) -> str | None:
        """Returns an error message if the wait must end.

        `absent` returns the ranks that have not arrived yet. Pass `stall` if training is waiting too.
        """
        if (now := time.monotonic()) - self._checked_at < self._silence / _CHECKS_PER_SILENCE:
            return None
        self._checked_at = now
        ranks = absent()
        found = self._store.get_many([f"beat/{rank}" for rank in ranks])
        for rank, (number, busy) in zip(ranks, found, strict=True):
            if rank not in self._beats or self._beats[rank].number != number:
                self._beats[rank] = Beat(number, now if rank in self._beats else self._began)
                if busy:
                    self._busy_at[rank] = self._beats[rank].seen_at
        if dead := [rank for rank in ranks if now - self._beats[rank].seen_at > self._silence]:
            return describe_dead(dead, what, self._silence)

        def idle_for(seconds: float) -> list[int]:
            return [rank for rank in ranks if now - self._busy_at.get(rank, self._began) > seconds]

        # The extra time keeps a rank that has just died from being reported as late.
        if late := idle_for(self._timeout + self._silence / 2):
            return (
                f"{name_ranks(late)} did not reach {what} within {self._timeout:g} s, or is stuck in the "
                "state's own code"
            )
        if stall and ranks:
            idle = idle_for(min(self._silence, stall.limit) / 2)
            return stall.check(f"{name_ranks(idle or ranks)} in {what}", others_are_training=bool(idle))
        return None
