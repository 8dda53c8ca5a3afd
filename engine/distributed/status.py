"""The job's status: one small value that rank 0 keeps current in the store, and that every node polls."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tierctl.engine.distributed import rounds
from tierctl.engine.distributed.channel import start
from tierctl.engine.distributed.heartbeat import BEATS_PER_SILENCE, Beats, Heartbeat
from tierctl.engine.distributed.store import Store, status_interval
from tierctl.errors import RankFailed
from tierctl.tiers.util.log import ignoring


class Abort(NamedTuple):
    """Says that a rank has left the group, or cannot continue."""

    first_round: int
    """This round and all later ones fail. The other ranks can still complete earlier rounds."""
    why: str
    calls: int = 0
    """How many calls of `due` the rank had answered."""


class Status(NamedTuple):
    """What every rank needs to know about the job, outside of a round's outcome."""

    beat: int = 0
    """The number of rank 0's last heartbeat."""
    is_busy: bool = True
    abort: Abort | None = None
    """The abort with the earliest round."""
    entered: int = -1
    """The last round that any rank has entered."""
    failing: int = -1
    """The last round that a rank has entered with a failure."""
    is_signalled: bool = False
    proposal: list[Any] | None = None
    verdict: list[Any] | None = None
    """`CallAgreement` defines this and the proposal."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Status":
        status = cls(*fields)
        return status._replace(abort=status.abort and Abort(*status.abort))


class NodeRequests:
    """A node's requests to the store, other than those of `rounds`. None of them waits for another node."""

    def __init__(self, store: Store, rank: int) -> None:
        """`rank` is the rank that makes the requests."""
        self._store = store
        self._rank = rank
        self._is_listed = False

    def read_status(self) -> Status:
        return Status.from_json(self._store.get("status") or [])

    def put_beats(self, beats: list[list[Any]]) -> None:
        """Publishes the last heartbeat of each of the node's ranks, as [rank, number, is_busy]."""
        self._store.put(f"beat/{self._rank}", beats)
        if not self._is_listed:
            self._store.append("relays", self._rank)
            self._is_listed = True

    def report(self, field: str, value: Any) -> None:
        """Asks rank 0 to change `abort`, `failing` or `is_signalled` in the status."""
        (self._store.append if field == "abort" else self._store.put)(field, value)
        self._store.count("reports", 1)


class StatusPublisher:
    """Rank 0's thread that merges the nodes' reports into the status, and reads their heartbeats."""

    def __init__(
        self,
        store: Store,
        heartbeat: Heartbeat,
        beats: Beats,
        next_round: Callable[[], int],
        on_change: Callable[[], None],
    ) -> None:
        """The other ranks' heartbeats go into `beats`. `on_change` is called once the store has a change."""
        self._store = store
        self._heartbeat = heartbeat
        self._beats = beats
        self._next_round = next_round
        self._on_change = on_change
        self._status = Status()
        self._reports = 0
        self._watchers: set[object] = set()
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._running = start(self._run)

    def update(self, **fields: Any) -> None:
        with self._lock:
            if (status := self._status._replace(**fields)) != self._status:
                self._store.put("status", status)
                self._status = status
                self._on_change()

    def abort(self, abort: Abort) -> None:
        with self._lock:
            if not (known := self._status.abort) or abort.first_round < known.first_round:
                self.update(abort=abort)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Marks a block that needs the heartbeats. Parsing them at other times would only slow training."""
        self._watchers.add(watcher := object())
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    def stop(self) -> None:
        self._stopped.set()
        self._running.result()

    def _run(self) -> None:
        silence = self._heartbeat.silence
        read_at = time.monotonic()
        while not self._stopped.wait(status_interval(1, silence)):
            with ignoring(RankFailed, doing="publishing the job's status"):
                self._merge_reports()
                entered = self._next_round()
                if not rounds.has_entries(self._store, entered):
                    entered -= 1
                self.update(beat=self._heartbeat.number, is_busy=self._heartbeat.was_busy, entered=entered)
                if not self._watchers:
                    read_at = time.monotonic()
                elif time.monotonic() - read_at >= silence / BEATS_PER_SILENCE:
                    read_at = time.monotonic()
                    self._read_beats()

    def _merge_reports(self) -> None:
        if (reports := self._store.count("reports")) == self._reports:
            return
        if aborts := self._store.appended("abort"):
            self.abort(Abort(*min(aborts, key=lambda abort: abort[0])))
        if (failing := self._store.get("failing")) is not None:
            self.update(failing=max(failing, self._status.failing))
        if self._store.get("is_signalled"):
            self.update(is_signalled=True)
        self._reports = reports

    def _read_beats(self) -> None:
        if relays := self._store.appended("relays"):
            for node in self._store.get_many([f"beat/{rank}" for rank in relays]):
                for rank, number, is_busy in node:
                    self._beats.record(rank, number, is_busy=is_busy)
