"""`StoreGroup`: collectives over torch.distributed's key-value store, not over its process groups.

Each collective is one numbered round. Every rank sends an entry, and rank 0 publishes the outcome. Both
pass through the node's `Relay`, so only rank 0 and one rank of each node use the store.
"""

import atexit
import math
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tierctl.engine.distributed import rendezvous, rounds
from tierctl.engine.distributed.errors import as_error, as_failure, group_ranks, merge_failures
from tierctl.engine.distributed.group import Decide, PerNode, RankGroup, Work, nothing
from tierctl.engine.distributed.group_timeout import default_group_timeout
from tierctl.engine.distributed.heartbeat import FailureDetector, Heartbeat, describe_dead, heartbeat_timeout
from tierctl.engine.distributed.link import Link
from tierctl.engine.distributed.status import Abort, StatusPublisher
from tierctl.engine.distributed.store import Store, decode
from tierctl.errors import Error, RankFailed, Timeout
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import spawn

OPENING = "opening a Checkpointer"
_LINGER = 3.0
"""How long rank 0, which may host the store, waits in `leave` for the others to read the last outcome."""
_RANKS_PER_BUCKET = 8
_CHECK_INTERVAL = 0.05
_TIMEOUT_GRACE = 1.0
"""How long past a timeout a rank waits for the outcome, which names the cause."""


class StoreGroup(RankGroup):
    """The ranks of a torch.distributed job. `RankGroup` documents the methods."""

    def __init__(self, torch_store: Any, rank: int, size: int, timeout: float) -> None:
        """Every rank calls this. It raises RankFailed if one does not within `timeout`."""
        super().__init__()
        self.rank, self.size = rank, size
        self.timeout = timeout
        self.group_timeout = default_group_timeout()
        self.silence = heartbeat_timeout(timeout)
        self.calls = 0
        """How many calls of `due` this rank has answered. `CallAgreement` counts them."""
        self._next_round = 0
        self._abort_reason: str | None = None
        self._aborted_from = math.inf
        self._has_left = self._is_in_round = False
        self._background: Future[None] | None = None
        """The collectives of the last `within`. They continue after a timeout; later ones wait for them."""
        self._thread = threading.local()
        self._current: tuple[str, float] | None = None
        """The `what` of the running collective, and when this rank began its work for it."""

        root, name = Store(torch_store, "tierctl/", self.silence), rendezvous.new_name()
        self.store = root.namespace(name) if self.is_first else rendezvous.join(root, rank, size, timeout)
        self.link = link = Link(self.store, rank, size, self.silence)
        self._heartbeat = Heartbeat(self.silence, link.beat)
        self._outcomes = rounds.Outcomes(self.store)
        self.publisher: StatusPublisher | None = None
        """Only rank 0 has one."""
        self._pid = os.getpid()
        atexit.register(self._leave_at_exit)
        if self.is_first:
            self.publisher = StatusPublisher(
                self.store, self._heartbeat, link.beats, lambda: self._next_round, link.refresh
            )
            try:
                with self.working():
                    rendezvous.host(root, name, size, timeout)
            except BaseException as error:
                self.abort(as_failure(error)[1])
                self._disconnect()
                raise

    def discover_nodes(self) -> None:
        """Finds out which ranks share a node. Every rank calls this."""
        buckets = -(-self.size // _RANKS_PER_BUCKET)

        def bucket_of(name: str) -> int:
            return zlib.crc32(ascii(name).encode()) % buckets

        def number_nodes(names: list[str]) -> PerNode:
            by_name = group_ranks(enumerate(names))
            self.node_names, self.nodes = list(by_name), list(by_name.values())
            parts: list[dict[str, Any]] = [{} for _ in range(buckets)]
            for node, (name, ranks) in enumerate(by_name.items()):
                parts[bucket_of(name)][name] = node, ranks
            return PerNode(len(by_name), parts)

        self.nodes, self.node = [], bucket_of(node_name())  # Until it has an index, its name picks a part.
        self.node_count, found = self.collective(OPENING, node_name, number_nodes)
        self.node, self.node_ranks = found[node_name()]
        self.link.set_node_count(self.node_count)

    def collective(
        self, what: str, work: Work = nothing, decide: Decide = nothing, *, leaders: bool = False
    ) -> Any:
        self._wait_for_background()
        if self._abort_reason:
            raise RankFailed(self._abort_reason)
        own_error: Exception | None = None
        number, began = self._next_round, time.monotonic()
        self._current = what, began
        with self.working(), self._watching():
            try:
                try:
                    entry = {"result": work()}
                except Exception as error:
                    entry, own_error = {"failure": as_failure(error)}, error
                self._enter(what, entry)
                self._is_in_round = True
                if self.is_first:
                    outcome = rounds.decide_outcome(what, self.gather(number, what, began), decide)
                    outcome = self._outcomes.publish(number, outcome, leaders=leaders)
                    # Prefer each save's `leaders` round. Training may be waiting for any other round.
                    self._outcomes.delete_before(number, is_convenient=leaders)
                else:
                    outcome = self._read(rounds.outcome_key(number), what, number, began)
                if "for leaders" in outcome and not self.leads_node:
                    return None
                if "has parts" in outcome:
                    parts = self._read(rounds.part_key(number, self.node), what, number, began)
                    return [outcome["decision"], rounds.part_of(parts, self.node)]
            except BaseException as error:  # Abort, since the ranks' round numbers may now differ.
                interrupted = f"rank {self.rank} was interrupted during {what}: {as_failure(error)[1]}"
                self.abort(str(error) if isinstance(error, Error) else interrupted, number)
                raise
            finally:
                self._is_in_round, self._current = False, None
        if "failure" in outcome:
            raise as_error(outcome["failure"]) from own_error
        return outcome.get("decision")

    def within(self, timeout: float | None, what: str, collectives: Callable[[], None]) -> None:
        if timeout is None:
            return collectives()
        earlier = self._background
        gave_up = threading.Event()
        message = f"gave up waiting for the other ranks in {what} after {round(timeout, 1):g} s"

        def raise_if_given_up() -> None:
            if gave_up.is_set():
                raise Timeout(message)

        def run() -> None:
            self._thread.is_background = True
            try:
                wait([earlier] if earlier else [])
                collectives()
                self.collective(what, raise_if_given_up)
            finally:
                self._thread.is_background = False

        self._background = future = spawn(run)
        try:
            if not wait([future], timeout + _TIMEOUT_GRACE).done:
                raise Timeout(message)
        finally:
            gave_up.set()
        return future.result()

    def raise_if_lost(self) -> None:
        if self.store.is_silent:
            self.store.has("status")  # A silent store raises at once.
        if current := self._current:
            watched = range(1, self.size) if self.is_first else [0]
            if dead := self.link.beats.silent_for(self.silence, watched, since=current[1]):
                raise RankFailed(describe_dead(dead, current[0], self.silence))

    def has_open_round(self) -> bool:
        return self._is_in_round or self.link.status.entered >= self._next_round

    @contextmanager
    def working(self, what: str | None = None) -> Iterator[None]:
        self._wait_for_background()
        first_round = self._next_round
        try:
            with self._heartbeat.busy():
                yield
        except BaseException as error:
            if what and self._next_round == first_round and not self._abort_reason:
                with ignoring(RankFailed, doing="telling the other ranks of a failure"):
                    failure = as_failure(error)
                    number = self._enter(what, {"failure": failure})
                    if self.is_first:
                        self._outcomes.publish(number, {"failure": merge_failures({0: failure})})
            raise

    def in_callers_code(self) -> AbstractContextManager[None]:
        return self._heartbeat.busy(has_deadline=False)

    def is_failing(self) -> bool:
        if lost := self.link.lost:
            raise RankFailed(lost)
        return self.link.status.failing >= self._next_round or bool(self.link.status.abort)

    def leave(self, why: str) -> None:
        if self._has_left:
            return
        self.abort(f"rank {self.rank} {why}")
        self._disconnect()
        with ignoring(RankFailed, doing="leaving the group of ranks"):
            deadline = time.monotonic() + _LINGER
            while self.is_first and self.store.count("left") < self.size and time.monotonic() < deadline:
                time.sleep(0.005)

    def abort(self, why: str, first_round: int | None = None) -> None:
        """Fails every round from `first_round` on, by default the next. Earlier rounds can still complete."""
        first_round = self._next_round if first_round is None else first_round
        if first_round < self._aborted_from:
            self._aborted_from = first_round
            self._abort_reason = self._abort_reason or why
            abort = Abort(first_round, self._abort_reason, self.calls)
            with ignoring(RankFailed, doing="telling the other ranks that this one has stopped"):
                if self.publisher:
                    self.publisher.abort(abort)
                else:
                    self.link.report("abort", abort)

    def gather(self, name: rounds.RoundName, what: str, since: float | None = None) -> list[Any]:
        """On rank 0: waits for every rank's entry. A rank's silence counts from `since`, or from now."""
        began = time.monotonic()
        detector = FailureDetector(self.link.beats, self.timeout, since or began)
        number = name if isinstance(name, int) else math.inf
        entries, why = rounds.Entries(self.store, name, self.size), None
        with self._watching():
            while (found := entries.poll()) is None:
                if why:  # It was found before the last poll, so no entry has come just in time.
                    raise RankFailed(why)
                stall = self._stall if name == number else None
                why = self._why_round_fails(number) or detector.check(entries.absent, what, stall)
                time.sleep(entries.poll_interval(time.monotonic() - began))
        return found

    def wait_for_link(self, is_ready: Callable[[], object], what: str, number: float, since: float) -> None:
        """Waits for `is_ready` in round `number`. Raises if a rank aborts, or rank 0 is dead or late."""
        detector = FailureDetector(self.link.beats, self.timeout, since)
        with self.link.changed:
            while not is_ready():
                why = self._why_round_fails(number) or self.link.lost
                if why := why or detector.check(lambda: [] if self.is_first else [0], what, self._stall):
                    raise RankFailed(why)
                self.link.changed.wait(_CHECK_INTERVAL)

    def _read(self, key: str, what: str, number: int, since: float) -> Any:
        """Returns a value that rank 0 publishes in round `number`."""
        if self.is_first:
            return self.store.get(key)
        with self.link.awaiting(key) as value:
            self.wait_for_link(value, what, number, since)
            return decode(value() or "")

    def _why_round_fails(self, number: float) -> str | None:
        if (abort := self.link.status.abort) and abort.first_round <= number:
            return abort.why
        return self._abort_reason if self._has_left else None

    def _watching(self) -> AbstractContextManager[None]:
        return self.publisher.watching() if self.publisher else nullcontext()

    def _wait_for_background(self) -> None:
        if self._background and not getattr(self._thread, "is_background", False):
            wait([self._background])

    def _enter(self, what: str, entry: dict[str, Any]) -> int:
        """Adds this rank's entry to the next round, and returns the round's number."""
        number = self._next_round
        self._next_round += 1
        self.link.send_entry(number, {"what": what, **entry})
        if "failure" in entry:
            self.link.report("failing", number)
        return number

    def _disconnect(self) -> None:
        self._has_left = True
        atexit.unregister(self._leave_at_exit)
        self._heartbeat.stop()
        if self.publisher:
            self.publisher.stop()
        self.link.close()

    def _leave_at_exit(self) -> None:
        """Stops the threads that poll. The process aborts if Python exits while one is inside torch."""
        if os.getpid() == self._pid:
            self.leave("has exited without closing its Checkpointer")
