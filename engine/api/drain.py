"""Sees a job's saves through to their tiers, on all nodes together."""

import os
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tierctl.engine.distributed.group import RankGroup, Work
from tierctl.engine.mover.cleanup import tidy_node_tier
from tierctl.engine.mover.node import Node
from tierctl.engine.save.commit import CommitResult
from tierctl.engine.save.coordinator import whole_on_all
from tierctl.engine.storage.run import Run
from tierctl.errors import Error, Timeout
from tierctl.tiers import layout
from tierctl.tiers.format.marks import Finish
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn

_OUTCOME_FILE = "TIERCTL_OUTCOME_FILE"
_TIME_TO_RECORD = 1.0
"""A close that has run out of time still waits so many seconds for the mark that says so."""


class Drainer:
    """Every rank calls each method, except where it says otherwise."""

    def __init__(self, run: Run, ranks: RankGroup, node: Node) -> None:
        self._run = run
        self._ranks = ranks
        self._node = node
        self._shared = [tier.name for tier in run.policy.training_tiers if not tier.per_node]
        self._end: tuple[CommitResult, Finish] | None = None

    def settle(self, what: str, last: CommitResult, deadline: Deadline, **orders: Any) -> None:
        """Many nodes take two turns, since an old copy goes only once the next is known to be on all."""

        def turns() -> None:
            whole = self._ranks.collective(what, partial(self._turn, last, deadline, orders), whole_on_all)
            if len(self._ranks.nodes) > 1:
                self._ranks.collective(what, partial(self._turn, last, deadline, {"whole": whole}))

        self._ranks.within(deadline.left, what, turns)

    def finish(self, last: CommitResult, deadline: Deadline, *, release: bool, rescue: bool) -> bool:
        """With `rescue`, the first tier that outlives the nodes comes first, and the rest need not get done.

        Returns whether it did.
        """
        is_safe = rescue and self._rescue(last, deadline)
        with suppress(*([Timeout] if is_safe else [])):
            self.settle("close", last, deadline, final=last.id, hurry=False)
            if release and self._run.policy.tiers[0].is_memory:
                self._agree_to_close(deadline, partial(self._turn, last, deadline, {"release": True}))
            return True
        return False

    def abandon(self, last: CommitResult, deadline: Deadline) -> None:
        """For one rank that is failing. The others may be stuck in a collective, and wait for its exit."""
        if self._ranks.size == 1:
            self._node.settle(last.id, deadline.left, final=last.id)
        else:
            self.hand_over(last, rescue=False)

    def hand_over(self, last: CommitResult, *, rescue: bool) -> None:
        """For one rank: leave the rest to the mover."""
        self._node.order(final=last.id, **(self._rescue_orders(last) if rescue else {}))

    def _rescue(self, last: CommitResult, deadline: Deadline) -> bool:
        """Returns whether the checkpoint now outlives the nodes."""

        def reach_safety() -> None:
            self.hand_over(last, rescue=True)
            if self._ranks.is_first:
                self._node.settle(last.id, deadline.left, until=self._shared)

        if self._rescue_orders(last):
            self._agree_to_close(deadline, reach_safety)
        return bool(self._shared)

    def _agree_to_close(self, deadline: Deadline, work: Work) -> None:
        self._ranks.within(deadline.left, "close", partial(self._ranks.collective, "close", work))

    def _rescue_orders(self, last: CommitResult) -> dict[str, Any]:
        return {"rescue": last.id, "hurry": True} if self._shared and last.tier not in self._shared else {}

    def record_end(self, last: CommitResult, outcome: str, deadline: Deadline, *, is_last: bool) -> None:
        """Comes before the last copies are made, so that their loss shows if the job is killed meanwhile.

        With `is_last`, the mark names the checkpoint as the one with which training ended.
        """
        generation = layout.parse_id(last.id)[1].generation
        mark = Finish(generation=generation, checkpoint=last.id if is_last else None, outcome=outcome)

        def record() -> None:
            try:
                self._run.tiers[last.tier].add_mark(mark)
            except Error as error:
                log.warning("the end of the job could not be recorded: %s", error)

        if self._ranks.is_first:
            self._end = last, mark
            wait([spawn(record)], deadline.left)

    def record_failure(self) -> None:
        """`close` is raising. Marks never change, so a second one overrules what the first has said."""
        if self._end and self._end[1].outcome != "failed":
            last, mark = self._end
            self.record_end(last, "failed", Deadline(_TIME_TO_RECORD), is_last=mark.checkpoint is not None)
            self._node.order(afresh=True)

    def report_outcome(self) -> None:
        """For a job script, since torchrun's exit status does not tell whether the ranks saved."""
        if self._end and (path := os.environ.get(_OUTCOME_FILE)):
            last, mark = self._end
            try:
                Path(path).write_text(f"{mark.outcome} {layout.parse_id(last.id)[0]}\n")
            except OSError as error:
                log.warning("%s could not be written: %s", _OUTCOME_FILE, error)

    def tidy_memory(self) -> None:
        """Once every rank has closed its pool."""
        first, *lower = self._run.policy.training_tiers
        keeper = next((self._run.tiers[tier.name] for tier in lower if tier.promote == "auto"), None)
        if first.is_memory and keeper and self._ranks.leads_node:
            with suppress(Error):
                tidy_node_tier(self._run, first.name, keeper.mark_names())

    def _turn(
        self, last: CommitResult, deadline: Deadline, orders: dict[str, Any]
    ) -> dict[str, list[str]] | None:
        if not self._ranks.leads_node:
            return None
        self._node.settle(last.id, deadline.left, **orders)
        return self._node.mover.report.shares
