"""A rank's dealings with its node's mover. The rank that leads the node has it; the others ask that one."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from tierctl.engine.distributed.errors import as_error, as_failure
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.group_timeout import SaveStall
from tierctl.engine.distributed.network import Network
from tierctl.engine.distributed.peers import PeerServer
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.engine.memory.slots import residents_of
from tierctl.engine.mover.process import MoverLink as MoverLink
from tierctl.engine.mover.process import replaced as replaced
from tierctl.engine.mover.protocol import MoverStatus
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import Run
from tierctl.errors import Full, RankFailed, Refused, Replaced, SaveFailed, Timeout, Unreachable, UsageError
from tierctl.tiers import layout
from tierctl.tiers.layout import Generation
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.threads import spawn

_TIME_TO_ANSWER = 0.5
"""How long past a timeout a rank waits for another's answer, which names the cause."""


class MoverClient:
    def __init__(self, run: Run, ranks: RankGroup) -> None:
        self.generation: list[int | str] | None = None
        self.is_settled = False
        """Whether the job has closed, with all its saves where they belong."""
        self.is_drained = False
        self.mover = MoverLink(run.policy)
        self.network = Network()
        self._run = run
        self._ranks = ranks
        self._vacating = threading.Lock()
        self._last_stall: tuple[int, float, SaveStall] | None = None
        """The step, the end and the clock of the last wait for memory."""
        self._waits: dict[object, Future[None]] = {}
        self._methods: dict[str, Callable[..., Any]] = {
            "read": PeerServer(run).read,
            "evict": self._evict,
            "rescue": lambda id: self.order(rescue=id),
            "await": self._await_together,
        }

    def connect(self, ranks: StoreGroup) -> None:
        """Every rank calls it."""
        self.network.open(ranks, self._methods)
        count = len(ranks.nodes)
        most = max(tier.replicas for tier in self._run.policy.tiers)
        others = [(ranks.node - distance) % count for distance in range(1, min(most, count))]
        partners = [[self.network.mover_addresses[other], ranks.nodes[other]] for other in others]
        if partners and self.network.mover_listener:
            self.mover.listener = self.network.mover_listener
            self.mover.prepare(lending=[self.mover.listener.fileno(), self.network.mover_addresses[0].secret])
        self.mover.prepare(node=ranks.node, nodes=count, partners=partners)

    def order(self, event: Event | None = None, **changes: Any) -> int:
        return self.mover.order(event, **changes) if self._ranks.leads_node else 0

    def close(self, timeout: float) -> None:
        self.mover.stop(timeout)
        self.network.close()

    @property
    def shares(self) -> dict[str, list[str]] | None:
        return self.mover.report.shares if self._ranks.leads_node else None

    def is_copying_to(self, tiers: Collection[str]) -> bool:
        return self.mover.is_copying_to(tiers)

    def start_generation(self, generation: Generation, broken: list[str]) -> None:
        self.generation = list(generation)
        self.order(generation=self.generation, broken=broken)

    def forget_generation(self) -> None:
        self.generation = None

    def committed(self, tier: str, event: Event, *, incoming: int | None, whole: dict[str, str]) -> None:
        sent = event if self._ranks.is_first else None
        self.order(sent, committed=tier, incoming=incoming, whole=whole, rescue=None)

    def save_failed(self, event: Event) -> None:
        self.order(event if self._ranks.is_first else None)

    def flush(self, id: str) -> None:
        self.order(rescue=id)

    def hand_over(self, id: str, *, flush: bool) -> None:
        if flush:
            self.order(final=id, rescue=id, hurry=True)
        else:
            self.order(final=id)

    def retry(self) -> None:
        self.order(afresh=True)

    def wait_for(self, id: str, committed_tier: str, tier: str | None, deadline: Deadline) -> None:
        self.await_copy(id, committed_tier, tier, deadline.left)

    def drain(self, id: str, deadline: Deadline, *, whole: dict[str, str] | None = None) -> None:
        if self._ranks.leads_node:
            self.settle(id, deadline.left, (), **({} if whole is None else {"whole": whole}))

    def finish(self, id: str, deadline: Deadline) -> None:
        if self._ranks.leads_node:
            self.settle(id, deadline.left, final=id, hurry=False)

    def release_memory(self, id: str, deadline: Deadline) -> None:
        if self._ranks.leads_node:
            self.settle(id, deadline.left, release=True)

    def wait_for_flush(self, id: str, deadline: Deadline) -> None:
        if self._ranks.is_first:
            shared = [tier.name for tier in self._run.policy.training_tiers if not tier.per_node]
            self.settle(id, deadline.left, until=shared)

    def awaiting_last_save(self) -> AbstractContextManager[None]:
        """At the start of a save. Training waits, so the wait must end before a collective gives up."""
        return self._ranks.stalling()

    def raise_if_replaced(self) -> None:
        if self.generation and self.mover.report.replaced == self.generation:
            raise replaced(self._run)

    def evict(self, residents: list[str], step: int) -> None:
        """Wait until one of these checkpoints has left memory: the oldest, once it is safe below."""
        self._ask(self._ranks.node, "evict", residents, step)

    def make_room(self, tier: str, size: int) -> None:
        """The mover may only be late with its deletions."""
        serial = self.order(committed=tier, incoming=size, afresh=True)
        with suppress(Timeout, SaveFailed):
            self.mover.wait(lambda now: now.serial >= serial and tier not in now.working, "room", None)

    def await_copy(self, id: str, committed: str, tier: str | None, timeout: float | None) -> None:
        """On `tier`, or else on all that take it. Only rank 0's mover knows how the shared tiers fare."""
        if self.mover.is_stopped and not self._ranks.is_first:
            if tier is None and (self.is_settled or self.is_drained):
                return
            raise UsageError("after close, only rank 0 still knows where a checkpoint has arrived")
        ask = partial(self._ask, self._ranks.node, "await", id, committed, tier, False, timeout)
        if timeout is None or self._ranks.is_first:
            ask()
        elif not wait([answer := spawn(ask)], timeout + _TIME_TO_ANSWER).done:
            raise Timeout(
                f"gave up waiting for step {layout.parse_id(id)[0]} after {round(timeout, 1):g} s: rank 0, "
                "or the first rank of this node, does not answer"
            )
        else:
            answer.result()

    def settle(self, id: str, timeout: float | None, until: Collection[str] = (), **orders: Any) -> None:
        """Until the mover has done all that it can, or `id` is on one of the tiers `until`."""
        serial, what = self.order(afresh=True, **orders), f"step {layout.parse_id(id)[0]} to be moved"

        def has_arrived() -> bool:
            return not self.mover.arrivals(id).isdisjoint(until)

        def is_over(report: MoverStatus) -> bool:
            if has_arrived() or report.is_settled(serial):
                return True
            self._ranks.raise_if_lost()
            return False

        report = self.mover.wait(is_over, what, timeout)
        self.raise_if_replaced()
        if has_arrived():
            return
        if failures := [*report.failures, *filter(None, [report.blind, report.damaged.get(id)])]:
            raise SaveFailed("; ".join(failures))

    def _ask(self, node: int, method: str, *arguments: Any) -> None:
        if node == self._ranks.node and self._ranks.leads_node:
            self._methods[method](*arguments)
            return
        try:
            self.network.clients[node].call(method, *arguments)
        except Unreachable as error:
            raise RankFailed(f"rank {self._ranks.nodes[node][0]} has ended or failed: {error}") from None

    def _evict(self, residents: list[str], step: int) -> None:
        memory, *lower = self._run.tiers.values()
        serial, is_asked = 0, False
        what = f'step {step} to get memory on tier "{memory.name}"'

        def is_over(report: MoverStatus) -> bool:
            self.raise_if_replaced()
            if not set(residents) <= set(residents_of(memory)):
                return True
            if not lower and serial and report.is_settled(serial):
                raise Full(
                    f'tier "{memory.name}" has no room for step {step}, and no other tier could take '
                    f"{residents[0]}; raise its capacity, keep fewer checkpoints, or add a tier"
                )
            return False

        def is_over_or_stuck(report: MoverStatus) -> bool:
            if is_over(report) or (not is_asked and report.needs_rescue == residents[0]):
                return True
            went_on = stall.seconds > 0.1 and self._ranks.has_open_round()
            if reason := stall.check(f"{what}{_cause_in(report)}", others_went_on=went_on):
                raise Timeout(reason)
            return False

        with self._vacating:
            if is_over(MoverStatus()):
                return
            stall = self._stall_of(step)
            serial = self.order(
                evict=residents[0], generation=self.generation, committed=memory.name, incoming=None
            )
            try:
                while not is_over(self.mover.wait(is_over_or_stuck, what, None)):
                    is_asked = True
                    self._ask(0, "rescue", residents[0])
            finally:
                self._last_stall = step, time.monotonic(), stall
                self.order(evict=None)

    def _stall_of(self, step: int) -> SaveStall:
        """One save may take several waits in a row, for each rank and for each checkpoint that must leave."""
        if (last := self._last_stall) and last[0] == step and time.monotonic() - last[1] < 1:
            return last[2]
        return SaveStall(self._ranks.group_timeout)

    def _await_together(
        self, id: str, committed: str, tier: str | None, shared_only: bool, timeout: float | None
    ) -> None:
        """All who wait for the same at once share one wait, so that rank 0 hears once from each node."""
        key, mine = (id, tier, shared_only, timeout), Future[None]()
        if (theirs := self._waits.setdefault(key, mine)) is not mine:
            return theirs.result()
        try:
            self._await_here_and_below(id, committed, tier, shared_only, timeout)
            mine.set_result(None)
        except BaseException as error:
            mine.set_exception(as_error(as_failure(error)))
            raise
        finally:
            del self._waits[key]

    def _await_here_and_below(
        self, id: str, committed: str, tier: str | None, shared_only: bool, timeout: float | None
    ) -> None:
        began, is_shared = time.monotonic(), tier is not None and not self._run.policy.tier(tier).per_node
        if self._ranks.is_first or not is_shared:
            self._await_copy(id, committed, tier, shared_only, timeout)
        if not self._ranks.is_first and (is_shared or tier is None):
            left = None if timeout is None else max(0, round(timeout - (time.monotonic() - began), 1))
            self._ask(0, "await", id, committed, tier, True, left)
            self.network.clients[0].close()

    def _await_copy(
        self, id: str, committed: str, tier: str | None, shared_only: bool, timeout: float | None
    ) -> None:
        mover, (step, position) = self.mover, layout.parse_id(id)

        def has_arrived() -> bool:
            return tier == committed or tier in mover.arrivals(id)

        def pending(report: MoverStatus) -> list[str | None]:
            """For each copy that is still to be made, its failure, or None while it is under way."""
            mine = (
                (to, failure)
                for subject, to, failure in report.pending
                if subject == id and tier in (None, to)
            )
            return [
                failure for to, failure in mine if not (shared_only and self._run.policy.tier(to).per_node)
            ]

        if not (has_arrived() or mover.is_stopped):
            serial = mover.order(afresh=True)
            what = f"step {step} to reach " + (f'tier "{tier}"' if tier else "its tiers")
            mover.wait(
                lambda now: has_arrived() or (now.serial >= serial and all(pending(now))), what, timeout
            )
        if has_arrived():
            return
        report = mover.report
        if failures := list(filter(None, [*pending(report), report.damaged.get(id), report.blind])):
            raise SaveFailed("; ".join(failures))
        if report.replaced == list(position.generation):
            raise Replaced(f"step {step} no longer counts: another job or a rollback has taken over the run")
        if mover.is_stopped and (pending(report) or not mover.is_done):
            raise SaveFailed(f'close did not see step {step} through; "tierctl ls" shows how far it has come')
        if tier is not None:
            raise Refused(
                f'tier "{tier}" does not take step {step}, by its promote, every and keep; '
                f'"tierctl promote {step} --to {tier}" copies it there'
            )


def _cause_in(report: MoverStatus) -> str:
    tiers = ", ".join(sorted({f'"{tier}"' for _, tier, _ in report.pending}))
    cause = "; ".join(report.failures) or (tiers and f"still copying to {tiers}")
    return cause and f": {cause}"
