"""`RankGroup`: the collectives that the engine runs across the ranks of a job."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from tierctl.engine.distributed.group_timeout import SaveStall
from tierctl.engine.distributed.large_values import LargeValues

Work = Callable[[], Any]
"""Computes one rank's contribution to a collective."""
Decide = Callable[[list[Any]], Any]
"""Computes the result of a collective on rank 0, from the contributions in rank order.

It must not change them: ranks with equal contributions may share one object.
"""


@dataclass
class PerNode:
    """A decision of which each node gets only its own part. Its ranks receive `[common, parts[node]]`."""

    common: Any
    parts: Sequence[Any]


def nothing(*_: object) -> None:
    """The default `Work` and `Decide`. A collective with both defaults is a barrier."""


class RankGroup:
    """The ranks of a job. This base class stands for a single process; `StoreGroup` spans several."""

    rank = 0
    size = 1
    node = 0
    """The index of this rank's node."""
    node_count = 1
    timeout = math.inf
    """How many seconds one rank waits for another that shows no sign of working."""
    group_timeout = math.inf
    """The timeout of the training's own process group, in seconds."""

    def __init__(self) -> None:
        self.node_ranks = [0]
        """The ranks of this node. The first is the leader: it runs the node's mover and seals its copies."""
        self.nodes: list[list[int]] = [[0]]
        """The ranks of each node. Only rank 0 has this and `node_names`."""
        self.node_names: list[str] = []
        self.large_values = LargeValues()
        """Hands a large value from rank 0 to the ranks that need it."""
        self._stall: SaveStall | None = None

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, the only rank that leases, seals and deletes on shared tiers."""
        return self.rank == 0

    @property
    def leads_node(self) -> bool:
        return self.rank == self.node_ranks[0]

    def collective(
        self, what: str, work: Work = nothing, decide: Decide = nothing, *, leaders: bool = False
    ) -> Any:
        """Runs `work` on every rank and `decide` on rank 0, and returns the decision on every rank.

        All values must be JSON. `what` names the call, as in "the save of step 5". Every rank raises if
        any rank fails, dies or passes another `what`. With `leaders`, only the node leaders get the
        decision and the other ranks get None. Of a `PerNode`, each node gets only its own part.
        """
        decision = decide([work()])
        return [decision.common, decision.parts[0]] if isinstance(decision, PerNode) else decision

    def within(self, timeout: float | None, what: str, collectives: Callable[[], None]) -> None:
        """Calls `collectives`, and limits its waits for other ranks to `timeout`. Every rank calls this.

        The work inside the collectives must apply the timeout itself. If one rank raises Timeout, all do.
        """
        collectives()

    @contextmanager
    def stalling(self) -> Iterator[None]:
        """Marks a block in which `save` waits for collectives that run on another thread.

        Those collectives then fail before the other ranks can reach the process group's timeout.
        """
        self._stall = SaveStall(self.group_timeout)
        try:
            yield
        finally:
            self._stall = None

    def raise_if_lost(self) -> None:
        """Raises if a rank or the store is unresponsive. It never blocks, so a long `work` can poll it."""

    def has_open_round(self) -> bool:
        """Whether any rank has entered a collective that has no result yet."""
        return False

    @contextmanager
    def working(self, what: str | None = None) -> Iterator[None]:
        """Marks work that has its own deadlines. The other ranks wait for it without a timeout.

        If the block fails before its first collective, the other ranks raise that failure from their
        collective named `what`.
        """
        yield

    def in_callers_code(self) -> AbstractContextManager[None]:
        """Marks code inside `working` that has no deadline, such as an object's `state_dict`."""
        return nullcontext()

    def is_failing(self) -> bool:
        """Whether another rank has failed in the current collective, or has left the group.

        A `work` that waits for other ranks polls this, so that it can stop early.
        """
        return False

    def leave(self, why: str) -> None:
        """Leaves the group. A rank that then waits for this one fails at once, with `why` in its message."""
