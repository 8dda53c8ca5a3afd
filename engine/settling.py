"""Sees a job's saves through to their tiers, on all nodes together."""

from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any

from tierctl.engine.cleanup import tidy_node_tier
from tierctl.engine.handle import Deadline
from tierctl.engine.landing import Landed
from tierctl.engine.node import Node
from tierctl.engine.ranks.ranks import Ranks
from tierctl.engine.run import Run, log
from tierctl.engine.terms import whole_on_all
from tierctl.errors import Error, Timeout
from tierctl.tiers import layout
from tierctl.tiers.marks import Finish
from tierctl.tiers.threads import spawn


class Settler:
    """Every rank calls each method, except where it says otherwise."""

    def __init__(self, run: Run, ranks: Ranks, node: Node) -> None:
        self._run = run
        self._ranks = ranks
        self._node = node

    def settle(self, what: str, last: Landed, deadline: Deadline, **orders: Any) -> None:
        """Many nodes take two turns, since an old copy goes only once the next is known to be on all."""
        whole = self._ranks.agree(what, partial(self._turn, last, deadline, orders), whole_on_all)
        if len(self._ranks.nodes) > 1:
            self._ranks.agree(what, partial(self._turn, last, deadline, {"whole": whole}))

    def finish(self, last: Landed, deadline: Deadline, *, release: bool) -> None:
        self.record_end(last, deadline, clean=True)
        self.settle("close", last, deadline, final=last.id)
        if release and self._run.policy.tiers[0].is_memory:
            self._ranks.agree("close", partial(self._turn, last, deadline, {"release": True}))

    def rescue(self, last: Landed, deadline: Deadline) -> None:
        """Spend the time on the first tier that outlives the nodes, and only what is left on the others."""
        self.record_end(last, deadline, clean=False)
        shared = [tier.name for tier in self._run.policy.training_tiers if not tier.per_node]
        if not shared or last.tier in shared:
            self.settle("close", last, deadline, final=last.id)
            return
        orders: dict[str, Any] = {"final": last.id, "rescue": last.id, "hurry": True}

        def reach_safety() -> None:
            if self._ranks.is_first:
                self._node.settle(last.id, deadline.left, until=shared, **orders)
            else:
                self._node.order(**orders)

        self._ranks.agree("close", reach_safety)
        with suppress(Timeout):
            self.settle("close", last, deadline, hurry=False)

    def abandon(self, last: Landed, deadline: Deadline) -> None:
        """For one rank that is failing. The others may be stuck in a collective, and wait for its exit."""
        self.record_end(last, deadline, clean=False)
        if self._ranks.size == 1:
            self._node.settle(last.id, deadline.left, final=last.id)
        else:
            self._node.order(final=last.id)

    def record_end(self, last: Landed, deadline: Deadline, *, clean: bool) -> None:
        def record() -> None:
            generation = layout.parse_id(last.id)[1].generation
            try:
                self._run.tiers[last.tier].add_mark(
                    Finish(generation=generation, checkpoint=last.id if clean else None)
                )
            except Error as error:
                log.warning("the end of the job could not be recorded: %s", error)

        if self._ranks.is_first:
            wait([spawn(record)], deadline.left)

    def tidy_memory(self) -> None:
        """Once every rank has closed its pool."""
        first, *lower = self._run.policy.training_tiers
        keeper = next((self._run.tiers[tier.name] for tier in lower if tier.promote == "auto"), None)
        if first.is_memory and keeper and self._ranks.leads_node:
            with suppress(Error):
                tidy_node_tier(self._run, first.name, keeper.mark_names())

    def _turn(self, last: Landed, deadline: Deadline, orders: dict[str, Any]) -> dict[str, list[str]] | None:
        if not self._ranks.leads_node:
            return None
        self._node.settle(last.id, deadline.left, **orders)
        return self._node.mover.report.shares
