"""Tells a rank that is slow from one that is dead, and from one that is not coming."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.distributed.group_timeout import SaveStall
from tierctl.engine.distributed.store import Store
from tierctl.errors import RankFailed

_LONGEST_SILENCE = 60.0
_BEATS_PER_SILENCE = 6
_LOOKS_PER_SILENCE = 30


def silence_for(timeout: float) -> float:
    """After so many seconds without a beat, a rank counts as dead."""
    return min(timeout, _LONGEST_SILENCE)


def describe_dead(ranks: list[int], what: str, silence: float) -> str:
    return f"{name_ranks(ranks)} died or froze before or during {what}: no sign for {silence:g} s"


class Heartbeat:
    """Shows that this rank is alive. It also notes when others last did: rank 0 all, and the rest rank 0."""

    def __init__(self, board: Store, rank: int, size: int, silence: float) -> None:
        self.heard: dict[int, tuple[Any, float]] = {}
        """Each rank's last beat, and when it was first seen."""
        self._watched = range(1, size) if rank == 0 else range(1)
        self._tasks: dict[object, bool] = {}
        self._stopped = threading.Event()
        arguments = board, rank, silence / _BEATS_PER_SILENCE
        self._thread = threading.Thread(target=self._beat, args=arguments, name="tierctl-beat", daemon=True)
        self._thread.start()

    @contextmanager
    def busy(self, *, bounded: bool = True) -> Iterator[None]:
        """The others wait for a rank only while all that it is at has deadlines of its own."""
        self._tasks[task := object()] = bounded
        try:
            yield
        finally:
            del self._tasks[task]

    def stop(self) -> None:
        """Before Python exits, which would abort the process if it caught the thread inside torch."""
        self._stopped.set()
        self._thread.join()

    def _beat(self, board: Store, rank: int, interval: float) -> None:
        for number in itertools.count(1):
            if self._stopped.wait(interval):
                return
            with suppress(RankFailed):
                board.put(f"beat/{rank}", [number, set(self._tasks.copy().values()) == {True}])
                self._listen(board)

    def _listen(self, board: Store) -> None:
        """This also shows a store that is cut off, which a `put` does not: that waits for no answer."""
        beats = board.get_many([f"beat/{rank}" for rank in self._watched])
        for rank, (beat, _) in zip(self._watched, beats, strict=True):
            if rank not in self.heard or self.heard[rank][0] != beat:
                self.heard[rank] = beat, time.monotonic()


class FailureDetector:
    """One wait for other ranks."""

    def __init__(self, board: Store, timeout: float, heard: Mapping[int, tuple[Any, float]]) -> None:
        """`heard` has the beats that were seen before the wait, and since when each counts."""
        self._board = board
        self._timeout = timeout
        self._silence = silence_for(timeout)
        self._began = self._looked = time.monotonic()
        self._beats = dict(heard)
        self._busy_at: dict[int, float] = {}

    def verdict(self, absent: Callable[[], list[int]], what: str, stall: SaveStall | None) -> str | None:
        """Why there is no point in waiting any longer. There is a `stall` if training waits too."""
        if (now := time.monotonic()) - self._looked < self._silence / _LOOKS_PER_SILENCE:
            return None
        self._looked, ranks = now, absent()
        for rank, (beat, busy) in zip(ranks, self._board.get_many([f"beat/{r}" for r in ranks]), strict=True):
            if rank not in self._beats or self._beats[rank][0] != beat:
                self._beats[rank] = beat, now if rank in self._beats else self._began
                if busy:
                    self._busy_at[rank] = self._beats[rank][1]
        if dead := [rank for rank in ranks if now - self._beats[rank][1] > self._silence]:
            return describe_dead(dead, what, self._silence)
        # A rank that has just died must not pass for a late one.
        timeout = self._timeout + self._silence / 2
        if late := [rank for rank in ranks if now - self._busy_at.get(rank, self._began) > timeout]:
            return (
                f"{name_ranks(late)} did not come for {what} within {self._timeout:g} s, or is stuck in the "
                "state's own code"
            )
        if stall and ranks:
            lately = now - min(self._silence, stall.limit) / 2
            idle = [rank for rank in ranks if self._busy_at.get(rank, self._began) < lately]
            return stall.check(f"{name_ranks(idle or ranks)} in {what}", others_went_on=bool(idle))
        return None
