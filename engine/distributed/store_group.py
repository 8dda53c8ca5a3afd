"""`StoreGroup`: collectives over torch.distributed's key-value store, not over its process groups.

Each collective is one numbered round. Every rank appends its entry to the round, and rank 0 publishes
the outcome. A rank that cannot continue appends its reason to the key "aborts".
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tierctl.engine.distributed.errors import as_error, as_failure, call_mismatch, group_ranks, merge_failures
from tierctl.engine.distributed.group import Decide, PerNode, RankGroup, Work, nothing
from tierctl.engine.distributed.group_timeout import default_group_timeout
from tierctl.engine.distributed.heartbeat import (
    Beat,
    FailureDetector,
    Heartbeat,
    describe_dead,
    heartbeat_timeout,
)
from tierctl.engine.distributed.rendezvous import rendezvous
from tierctl.engine.distributed.store import Store, poll_interval
from tierctl.errors import Error, RankFailed, Timeout
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import spawn

OPENING = "opening a Checkpointer"
_LINGER = 3.0
"""How long rank 0, which may host the store, waits in `leave` for the others to read the last outcome."""
_MAX_OLD_ROUNDS = 8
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
        self._next_round = self._oldest_round = 0
        self._abort_reason: str | None = None
        self._aborted_from = math.inf
        self._has_left = self._is_in_round = False
        self._background: Future[None] | None = None
        """The collectives of the last `within`. They continue after a timeout; later ones wait for them."""
        self._thread = threading.local()
        self._current: tuple[str, float] | None = None
        """The `what` of the running collective, and when this rank began its work for it."""
        self.store = rendezvous(Store(torch_store, "tierctl/", self.silence), rank, size, timeout)
        self._heartbeat = Heartbeat(self.store, rank, size, self.silence)

    def discover_nodes(self) -> None:
        """Finds out which ranks share a node. Every rank calls this."""
        by_name = self.collective(OPENING, node_name, lambda names: group_ranks(enumerate(names)))
        self.node_names, self.nodes = list(by_name), list(by_name.values())
        self.node = self.node_names.index(node_name())
        self.node_count, self.node_ranks = len(self.nodes), self.nodes[self.node]

    def collective(
        self, what: str, work: Work = nothing, decide: Decide = nothing, *, leaders: bool = False
    ) -> Any:
        self._wait_for_background()
        if self._abort_reason:
            raise RankFailed(self._abort_reason)
        own_error: Exception | None = None
        number = self._next_round
        self._current = what, time.monotonic()
        with self.working():
            try:
                try:
                    entry = {"result": work()}
                except Exception as error:
                    entry, own_error = {"failure": as_failure(error)}, error
                self._enter(what, entry)
                self._is_in_round = True
                if self.is_first:
                    outcome = self._publish_outcome(number, what, decide, leaders)
                else:
                    outcome = self._read_from_rank_0(f"{number}/outcome", what, number)
                if "for leaders" in outcome and self.leads_node:
                    outcome = self.store.get(f"{number}/for leaders")
                if "has parts" in outcome:
                    return [outcome["decision"], self.store.get(f"{number}/part/{self.node}")[0]]
            except BaseException as error:  # Abort, since the ranks' round numbers may now differ.
                interrupted = f"rank {self.rank} was interrupted during {what}: {as_failure(error)[1]}"
                self._abort(str(error) if isinstance(error, Error) else interrupted, number)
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
            self.store.has("aborts")  # A silent store raises at once.
        cutoff = time.monotonic() - self.silence
        if current := self._current:
            dead = [rank for rank, beat in self._beats().items() if beat.seen_at < cutoff]
            if dead:
                raise RankFailed(describe_dead(dead, current[0], self.silence))

    def has_open_round(self) -> bool:
        return self._is_in_round or self.store.count(f"{self._next_round}/count") > 0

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
                        self.store.put(f"{number}/outcome", {"failure": merge_failures({0: failure})})
            raise

    def in_callers_code(self) -> AbstractContextManager[None]:
        return self._heartbeat.busy(has_deadline=False)

    def is_failing(self) -> bool:
        return self.store.has(f"{self._next_round}/failing") or self.store.has("aborts")

    def leave(self, why: str) -> None:
        if self._has_left:
            return
        self._abort(f"rank {self.rank} {why}", self._next_round)
        self._has_left = True
        self._heartbeat.stop()
        with ignoring(RankFailed, doing="leaving the group of ranks"):
            self.store.count("left", 1)
            deadline = time.monotonic() + _LINGER
            while self.is_first and self.store.count("left") < self.size and time.monotonic() < deadline:
                time.sleep(0.005)

    def wait_for_rank_0(self, key: str, what: str) -> Any:
        """Waits for rank 0 to put a value under `key` in the store, and returns the value."""
        return self._read_from_rank_0(key, what, self._next_round)

    def _beats(self) -> dict[int, Beat]:
        """Returns the last heartbeats, dated no earlier than the start of the current collective.

        A rank's silence therefore counts from then, including the time that this rank spends in `work`.
        """
        began = current[1] if (current := self._current) else time.monotonic()
        return {rank: Beat(n, max(at, began)) for rank, (n, at) in self._heartbeat.beats.copy().items()}

    def _wait_for_background(self) -> None:
        if self._background and not getattr(self._thread, "is_background", False):
            wait([self._background])

    def _enter(self, what: str, entry: dict[str, Any]) -> int:
        """Adds this rank's entry to the next round, and returns the round's number."""
        number = self._next_round
        self._next_round += 1
        self.store.append(f"{number}/entries", {"rank": self.rank, "what": what, **entry})
        if "failure" in entry:
            self.store.put(f"{number}/failing", True)
        self.store.count(f"{number}/count", 1)
        return number

    def _publish_outcome(self, number: int, what: str, decide: Decide, leaders: bool) -> dict[str, Any]:
        """Rank 0's side of a round: waits for all entries, decides, and publishes the decision or failure."""

        def absent() -> list[int]:
            return sorted({*range(self.size)} - {e["rank"] for e in self.store.appended(f"{number}/entries")})

        self._wait(lambda: self.store.count(f"{number}/count") == self.size, absent, what, number)
        entries = sorted(self.store.appended(f"{number}/entries"), key=lambda entry: entry["rank"])
        outcome: dict[str, Any]
        if any(entry["what"] != what for entry in entries):
            outcome = {"failure": call_mismatch(entry["what"] for entry in entries)}
        elif failures := {entry["rank"]: entry["failure"] for entry in entries if "failure" in entry}:
            outcome = {"failure": merge_failures(failures)}
        else:
            try:
                outcome = {"decision": decide([entry["result"] for entry in entries])}
            except Exception as error:
                outcome = {"failure": as_failure(error)}
        if isinstance(split := outcome.get("decision"), PerNode):
            self.store.put_many({f"{number}/part/{node}": [part] for node, part in enumerate(split.parts)})
            outcome = {"decision": split.common, "has parts": True}
        if leaders and "decision" in outcome:
            self.store.put(f"{number}/for leaders", outcome)
            outcome = {"for leaders": True}
        self.store.put(f"{number}/outcome", outcome)
        # Prefer to delete in each save's `leaders` round. Training may be waiting for any other round.
        if leaders or number - self._oldest_round > _MAX_OLD_ROUNDS or self.store.has_large_values:
            for old in range(self._oldest_round, number):  # Every rank has finished these rounds.
                for key in ("entries", "count", "failing", "outcome", "for leaders"):
                    self.store.delete(f"{old}/{key}")
            self._oldest_round = number
        return outcome

    def _read_from_rank_0(self, key: str, what: str, number: int) -> Any:
        self._wait(lambda: self.store.has(key), lambda: [0], what, number)
        return self.store.get(key)

    def _wait(
        self, is_ready: Callable[[], bool], absent: Callable[[], list[int]], what: str, number: int
    ) -> None:
        """Polls `is_ready` during round `number`. Raises if a rank aborts, is dead or is too late."""
        detector = FailureDetector(self.store, self.timeout, self._beats())
        began = time.monotonic()
        next_check = began + 0.02
        while not is_ready():
            if self._has_left:
                raise RankFailed(self._abort_reason)
            if (now := time.monotonic()) > next_check:
                next_check = now + 4 * poll_interval(now - began, self.size)
                aborts = (why for first_round, why in self.store.appended("aborts") if first_round <= number)
                why = next(aborts, None) or detector.check(absent, what, self._stall)
                if why and not is_ready():
                    raise RankFailed(why)
            time.sleep(poll_interval(now - began, self.size))

    def _abort(self, why: str, first_round: int) -> None:
        """Fails every round from `first_round` on. The other ranks can still complete earlier rounds."""
        if first_round < self._aborted_from:
            self._aborted_from = first_round
            self._abort_reason = self._abort_reason or why
            with ignoring(RankFailed, doing="telling the other ranks that this one has stopped"):
                self.store.append("aborts", [first_round, self._abort_reason])
