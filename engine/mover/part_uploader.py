"""On a node that does not lead: answers the leader's calls for its parts on one shared tier."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from tierctl.engine.mover.executor import Postponed
from tierctl.engine.mover.gather import deliver, note_name, parts_to_send, shares_on
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import Progress, RateLimiter
from tierctl.errors import Missing, TierError
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Lease, node_name
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.layout import Generation
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import spawn

_LONGEST_PAUSE = 2.0


class PartUploader:
    """Uploads this node's parts when the leader asks. Its request count is independent of job size."""

    def __init__(self, run: Run, tier: Tier, on_change: Callable[[], None], progress: Progress) -> None:
        """`on_change` hears that a copy may have been sealed or deleted."""
        self.generation: Generation | None = None
        self.heard_at = time.monotonic()
        """When a call was last seen."""
        self._run = run
        self._tier = tier
        self._on_change = on_change
        self._progress = progress
        self._expected: frozenset[str] = frozenset()
        self._woken = threading.Event()
        self._calls: dict[str, Lease] = {}
        self._answers: dict[str, Future[None]] = {}
        spawn(self._watch)

    @property
    def is_busy(self) -> bool:
        return not all(answer.done() for answer in list(self._answers.values()))

    @property
    def is_expecting(self) -> bool:
        return bool(self._expected)

    def expect(self, checkpoints: frozenset[str]) -> None:
        """While a call is likely, it looks often."""
        if checkpoints - self._expected:
            self.wake()
        self._expected = checkpoints

    def wake(self) -> None:
        self.heard_at = time.monotonic()
        self._woken.set()

    def _watch(self) -> None:
        idle, pause, seen = self._tier.driver.timeout / 4, 0.01, set[str]()
        is_used = self._run.policy.tier(self._tier.name).promote == "auto" or self._tier is self._run.home
        while True:
            is_alert = bool(self._expected or self._calls)
            if is_alert or is_used:
                with suppress(TierError):
                    live = {lease.token: lease for lease in self._tier.leases() if lease.is_live(time.time())}
                    self._take({token: lease for token, lease in live.items() if lease.purpose == "call"})
                    if seen - live.keys():
                        self._on_change()
                    seen = {token for token, lease in live.items() if lease.purpose in ("write", "delete")}
            pause = min(1.3 * pause, _LONGEST_PAUSE, idle) if is_alert else idle
            if self._woken.wait(pause):
                self._woken.clear()
                pause = 0.01

    def _take(self, calls: dict[str, Lease]) -> None:
        self._calls = calls
        self._answers = {t: answer for t, answer in self._answers.items() if t in calls or not answer.done()}
        for token, call in calls.items():
            self.heard_at = time.monotonic()
            if token not in self._answers:
                self._answers[token] = spawn(partial(self._answer, call))
                self._answers[token].add_done_callback(lambda _: self.wake())  # The next may come soon.

    def _answer(self, call: Lease) -> None:
        copies = shares_on((t for t in self._run.tiers.values() if t.driver.per_node), call.checkpoint)
        parts = parts_to_send(copies.values(), self.generation)
        try:
            if parts:
                if note := self._deliver(call, copies, parts):
                    self._take_back_after(call, note)
            elif layout.parse_id(call.checkpoint)[1].generation == self.generation:
                raise Missing("it no longer has that checkpoint")
        except Postponed:
            pass
        except Exception as error:
            who = f"the node {node_name()}" + (f" (rank {layout.spell_numbers(parts)})" if parts else "")
            with suppress(TierError):
                name = note_name(call.checkpoint, call.token, min(parts, default=0), None)
                self._tier.write(name, f"{who} could not send its parts: {error}".encode(errors="replace"))
                deadline = time.monotonic() + self._tier.driver.timeout
                self._take_back_after(call, name, deadline)

    def _deliver(self, call: Lease, copies: dict[Tier, Manifest], parts: list[int]) -> str | None:
        """Returns the note that vouches for the parts, if they needed one."""
        signs, last_sign = list[str](), time.monotonic()

        def advance(size: int) -> None:
            nonlocal last_sign
            if call.token not in self._calls:
                raise Postponed("the call has ended")
            self._progress(size)
            if time.monotonic() - last_sign > self._tier.driver.timeout / 4:
                last_sign = time.monotonic()
                signs.append(note_name(call.checkpoint, call.token, parts[0], len(signs)))
                self._tier.write(signs[-1], b"")
                for earlier in signs[-2:-1]:
                    self._tier.delete(earlier)

        # Disks first, since training wants its memory back.
        sources = sorted(
            (t for t in self._run.tiers.values() if t.driver.per_node), key=lambda t: t.driver.in_memory
        )
        rates = (self._run.policy.tier(tier.name).bandwidth for tier in (self._tier, *copies))
        try:
            with Reader(next(iter(copies.values())).as_saved(), sources, purpose="move") as reader:
                note = deliver(
                    reader, self._tier, parts, RateLimiter(min(filter(None, rates), default=None), advance)
                )
            reader.warn_of_faults()
            return note
        finally:
            with suppress(TierError):
                for last in signs[-1:]:
                    self._take_back(last)

    def _take_back_after(self, call: Lease, note: str, deadline: float = math.inf) -> None:
        """The leader may have sealed the copy without seeing the note."""
        with suppress(TierError):
            self._tier.wait_for_leases(call.checkpoint, lambda lease: lease.token == call.token, deadline)
            self._take_back(note)

    def _take_back(self, note: str) -> None:
        self._tier.delete(note)
        self._tier.tidy(note.rpartition("/")[0])
