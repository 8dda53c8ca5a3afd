"""Many ranks that agree in rounds on a board. Rounds are numbered, and each rank takes part in all."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from tierctl.engine.distributed.errors import as_error, as_failure, disagreement, merged
from tierctl.engine.distributed.group import Decide, RankGroup, Work, nothing
from tierctl.engine.distributed.group_timeout import default_group_timeout
from tierctl.engine.distributed.heartbeat import FailureDetector, Heartbeat, describe_dead, silence_for
from tierctl.engine.distributed.rendezvous import rendezvous
from tierctl.engine.distributed.store import Store, pause
from tierctl.errors import Error, RankFailed, Timeout
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.util.threads import spawn

OPENING = "opening a Checkpointer"
_TIME_TO_READ = 3.0
"""How long rank 0, which may hold the store, stays for the others to read its last word."""
_MOST_UNTIDIED = 8
_TIME_TO_AGREE = 1.0
"""How long past a timeout a rank waits for the others' result, which names the cause."""


class StoreGroup(RankGroup):
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        """Returns once every rank has called it."""
        super().__init__()
        self.rank, self.size, self.group_timeout = rank, size, default_group_timeout()
        self.silence = silence_for(timeout)
        self._timeout = timeout
        self._round = self._tidied = 0
        self._broken: str | None = None
        self._broken_since = math.inf
        self._has_left = self._is_in_round = False
        self._overdue: Future[None] | None = None
        """Rounds that go on in the background after their timeout. All later ones wait for them."""
        self._thread = threading.local()
        self._call: tuple[str, float] | None = None
        """What the round that this rank is in is for, and when it began its work for that."""
        self.board = rendezvous(Store(store, "tierctl/", self.silence), rank, size, timeout)
        self._heartbeat = Heartbeat(self.board, rank, size, self.silence)

    def introduce(self) -> None:
        """Learn which ranks share a node."""

        def group(names: list[str]) -> dict[str, list[int]]:
            found: dict[str, list[int]] = {}
            for rank, name in enumerate(names):
                found.setdefault(name, []).append(rank)
            return found

        by_name = self.collective(OPENING, node_name, group)
        self.node_names, self.nodes = list(by_name), list(by_name.values())
        self.node = self.node_names.index(node_name())

    def collective(
        self, what: str, work: Work = nothing, decide: Decide = nothing, *, leaders: bool = False
    ) -> Any:
        self._await_overdue()
        if self._broken:
            raise RankFailed(self._broken)
        own: Exception | None = None
        number, self._call = self._round, (what, time.monotonic())
        with self.working():
            try:
                try:
                    entry = {"result": work()}
                except Exception as error:
                    entry, own = {"failure": as_failure(error)}, error
                self._enter(what, entry)
                self._is_in_round = True
                verdict = (
                    self._judge(number, what, decide, leaders) if self.is_first else self._hear(number, what)
                )
                if "for leaders" in verdict and self.leads_node:
                    return self.board.get(f"{number}/for leaders")
            except BaseException as error:  # The rounds of the ranks would no longer line up.
                self._break(
                    str(error) if isinstance(error, Error) else self._interrupted(what, error), number
                )
                raise
            finally:
                self._is_in_round, self._call = False, None
        if "failure" in verdict:
            raise as_error(verdict["failure"]) from own
        return verdict.get("decision")

    def within(self, timeout: float | None, what: str, rounds: Callable[[], None]) -> None:
        if timeout is None:
            return rounds()
        earlier, gave_up = self._overdue, threading.Event()
        timed_out = f"gave up waiting for the other ranks in {what} after {round(timeout, 1):g} s"

        def require_caller() -> None:
            if gave_up.is_set():
                raise Timeout(timed_out)

        def run() -> None:
            self._thread.has_waited = True
            try:
                wait([earlier] if earlier else [])
                rounds()
                self.collective(what, require_caller)
            finally:
                self._thread.has_waited = False

        self._overdue = future = spawn(run)
        try:
            if not wait([future], timeout + _TIME_TO_AGREE).done:
                raise Timeout(timed_out)
        finally:
            gave_up.set()
        return future.result()

    def raise_if_lost(self) -> None:
        if self.board.is_silent:
            self.board.has("gone")  # It raises at once.
        since = time.monotonic() - self.silence
        if (call := self._call) and (dead := [rank for rank, (_, at) in self._heard().items() if at < since]):
            raise RankFailed(describe_dead(dead, call[0], self.silence))

    def has_open_round(self) -> bool:
        return self._is_in_round or self.board.count(f"{self._round}/count") > 0

    @contextmanager
    def working(self, what: str | None = None) -> Iterator[None]:
        self._await_overdue()
        before = self._round
        try:
            with self._heartbeat.busy():
                yield
        except BaseException as error:
            if what and self._round == before and not self._broken:
                with suppress(RankFailed):
                    number = self._enter(what, {"failure": as_failure(error)})
                    if self.is_first:
                        self.board.put(f"{number}/verdict", {"failure": merged({0: as_failure(error)})})
            raise

    def in_callers_code(self) -> AbstractContextManager[None]:
        return self._heartbeat.busy(bounded=False)

    @property
    def timeout(self) -> float:
        return self._timeout

    def is_failing(self) -> bool:
        return self.board.has(f"{self._round}/failing") or self.board.has("gone")

    def leave(self, why: str) -> None:
        if self._has_left:
            return
        self._break(f"rank {self.rank} {why}", self._round)
        self._has_left = True
        self._heartbeat.stop()
        with suppress(RankFailed):
            left, deadline = self.board.count("left", 1), time.monotonic() + _TIME_TO_READ
            while self.is_first and left < self.size and time.monotonic() < deadline:
                time.sleep(0.005)
                left = self.board.count("left")

    def await_first(self, key: str, what: str) -> Any:
        """What rank 0 puts on the board under that key."""
        self._await(lambda: self.board.has(key), lambda: [0], what, self._round)
        return self.board.get(key)

    def _heard(self) -> dict[int, tuple[Any, float]]:
        """A rank's silence counts from the start of this round, and so also during this rank's own work."""
        began = call[1] if (call := self._call) else time.monotonic()
        return {rank: (beat, max(at, began)) for rank, (beat, at) in self._heartbeat.heard.copy().items()}

    def _await_overdue(self) -> None:
        if self._overdue and not getattr(self._thread, "has_waited", False):
            wait([self._overdue])

    def _enter(self, what: str, entry: dict[str, Any]) -> int:
        number, self._round = self._round, self._round + 1
        self.board.append(f"{number}/entries", {"rank": self.rank, "what": what, **entry})
        if "failure" in entry:
            self.board.put(f"{number}/failing", True)
        self.board.count(f"{number}/count", 1)
        return number

    def _judge(self, number: int, what: str, decide: Decide, leaders: bool) -> dict[str, Any]:
        def absent() -> list[int]:
            return sorted({*range(self.size)} - {e["rank"] for e in self.board.appended(f"{number}/entries")})

        self._await(lambda: self.board.count(f"{number}/count") == self.size, absent, what, number)
        entries = sorted(self.board.appended(f"{number}/entries"), key=lambda entry: entry["rank"])
        verdict: dict[str, Any]
        if any(entry["what"] != what for entry in entries):
            verdict = {"failure": disagreement({entry["rank"]: entry["what"] for entry in entries})}
        elif failures := {entry["rank"]: entry["failure"] for entry in entries if "failure" in entry}:
            verdict = {"failure": merged(failures)}
        else:
            try:
                verdict = {"decision": decide([entry["result"] for entry in entries])}
            except Exception as error:
                verdict = {"failure": as_failure(error)}
        if leaders and "decision" in verdict:
            self.board.put(f"{number}/for leaders", verdict["decision"])
            verdict = {"for leaders": True}
        self.board.put(f"{number}/verdict", verdict)
        # Training may be waiting for this round, but each save has one for leaders in the background.
        if leaders or number - self._tidied > _MOST_UNTIDIED or self.board.has_large_values:
            self._tidy(number)
        return verdict

    def _tidy(self, number: int) -> None:
        for done in range(self._tidied, number):  # Every rank has come on from those.
            for key in ("entries", "count", "failing", "verdict", "for leaders"):
                self.board.delete(f"{done}/{key}")
        self._tidied = number

    def _hear(self, number: int, what: str) -> dict[str, Any]:
        self._await(lambda: self.board.has(f"{number}/verdict"), lambda: [0], what, number)
        verdict: dict[str, Any] = self.board.get(f"{number}/verdict")
        return verdict

    def _await(
        self, is_ready: Callable[[], bool], absent: Callable[[], list[int]], what: str, number: int
    ) -> None:
        vigil, began = FailureDetector(self.board, self._timeout, self._heard()), time.monotonic()
        next_look = began + 0.02
        while not is_ready():
            if self._has_left:
                raise RankFailed(self._broken)
            if (now := time.monotonic()) > next_look:
                next_look = now + 4 * pause(now - began, self.size)
                gone = (why for since, why in self.board.appended("gone") if since <= number)
                if (why := next(gone, None) or vigil.verdict(absent, what, self._stall)) and not is_ready():
                    raise RankFailed(why)
            time.sleep(pause(now - began, self.size))

    def _break(self, why: str, since: int) -> None:
        """Earlier rounds than `since` can still end well for the others."""
        if since < self._broken_since:
            self._broken, self._broken_since = self._broken or why, since
            with suppress(RankFailed):
                self.board.append("gone", [since, self._broken])

    def _interrupted(self, what: str, error: BaseException) -> str:
        return f"rank {self.rank} was interrupted during {what}: {as_failure(error)[1]}"
