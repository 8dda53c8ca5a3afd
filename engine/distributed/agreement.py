"""`CallAgreement`: lets the ranks choose one future call of `due` at which all of them see an event.

Ranks count their calls, and exchange nothing until rank 0 has an event. Then, on background threads:

1. Rank 0 puts a proposal into the job's status.
2. Each rank replies with a limit: the last call that it may answer before it knows the verdict.
3. Rank 0 puts the verdict into the status: the event belongs to the call after the highest limit.

No rank can have passed that call, however far ahead it is. A rank waits only if it reaches its limit first.
"""

import math
import threading
import time
from collections import defaultdict
from functools import partial
from typing import Any

from tierctl.engine.distributed import rounds
from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.distributed.status import Status
from tierctl.engine.distributed.store import status_interval
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.errors import RankFailed
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import spawn

STOP = "stop"
"""The event for a signal, which happens at most once. The caller defines the other events."""

_WHAT = "its call of due"


class CallAgreement:
    """One rank's side of the agreement. Every rank of the group must create one."""

    def __init__(self, group: StoreGroup) -> None:
        self._group = group
        self._link = group.link
        self._limit = math.inf
        self._events = defaultdict[int, list[Any]](list)
        """The events of the calls to come."""
        self._last_proposal = self._last_verdict = 0
        self._is_stop_decided = self._is_stop_proposed = False
        self._proposals = 0
        self._proposing = threading.Lock()
        self.expected_seconds = 2 * status_interval(group.node_count, group.silence)
        """About the longest that an agreement takes."""
        self._link.subscribe(self._on_status)

    def propose(self, event: Any, lead: int = 0) -> None:
        """On rank 0: starts to agree on a call for a JSON event. Meanwhile, ranks may answer `lead` calls."""
        spawn(partial(self._agree, event, lead))

    def report_signal(self) -> None:
        """Asks for the event STOP. Any rank may, from any thread."""
        if self._group.is_first:
            self._propose_stop()
        else:
            self._link.report("is_signalled", True)

    def next_call(self, *, has_signal: bool, is_overdue: bool) -> list[Any]:
        """Counts a call, and returns its events.

        A rank that `has_signal` waits until STOP has its call, so that the job does not train on meanwhile.
        If by this rank's clock an event `is_overdue`, it raises RankFailed when none can come any more.
        """
        group, link = self._group, self._link
        call = group.calls + 1

        def count_if_allowed() -> bool:
            abort = link.status.abort
            if not (abort and call <= abort.calls):  # Else no verdict can name it: a rank has answered it.
                if call > self._limit or (has_signal and not self._is_stop_decided):
                    if not abort:
                        self._abort_if_neighbour_died()
                    return False
                if is_overdue and call not in self._events and (abort or link.lost or self._is_rank_0_silent):
                    return False
            group.calls = call
            return True

        with link.changed:
            if not count_if_allowed():
                group.wait_for_link(count_if_allowed, _WHAT, math.inf, time.monotonic())
            return self._events.pop(call, [])

    def _abort_if_neighbour_died(self) -> None:
        """Does not wait for missed heartbeats: a launcher signals a dead rank's node, and waits for it."""
        if dead := self._link.dead_neighbours():
            self._group.abort(why := f"{name_ranks(dead)} died before or during {_WHAT}")
            raise RankFailed(why)

    @property
    def _is_rank_0_silent(self) -> bool:
        return bool(self._link.beats.silent_for(self._group.silence, [0], -math.inf))

    def _on_status(self, status: Status) -> None:
        if status.verdict and status.verdict[0] > self._last_verdict:
            self._last_verdict, call, event = status.verdict
            self._events[call].append(event)
            self._is_stop_decided |= event == STOP
            self._limit = math.inf
        if status.proposal and status.proposal[0] > self._last_proposal:
            self._last_proposal, lead = status.proposal
            self._limit = self._group.calls + lead
            self._link.send_entry(_round_name(self._last_proposal), self._limit)
        if status.is_signalled and self._group.is_first:
            self._propose_stop()

    # Rank 0's side

    def _propose_stop(self) -> None:
        with self._link.changed:
            if not self._is_stop_proposed:
                self._is_stop_proposed = True
                self.propose(STOP)

    def _agree(self, event: Any, lead: int) -> None:
        """Runs one agreement. A rank that replies has seen the verdict before, so this one may replace it."""
        group = self._group
        with self._proposing, ignoring(RankFailed, doing="agreeing on a call of due"):
            assert group.publisher
            self._proposals += 1
            try:
                group.publisher.update(proposal=[self._proposals, lead])
                limits = group.gather(name := _round_name(self._proposals), _WHAT)
                group.publisher.update(proposal=None, verdict=[self._proposals, max(limits) + 1, event])
            except RankFailed as error:
                if not self._link.status.abort:
                    group.abort(str(error))
                raise
            rounds.delete_entries(group.store, name)


def _round_name(proposal: int) -> str:
    return f"due/{proposal}"
