"""The ranks of a job, as far as the engine needs them. This base class is a process that works alone."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tierctl.engine.distributed.group_timeout import SaveStall

Work = Callable[[], Any]
Decide = Callable[[list[Any]], Any]


def nothing(*_: object) -> None:
    return None


class RankGroup:
    rank = 0
    size = 1
    node = 0
    """The index of this rank's node in `nodes`."""
    group_timeout = math.inf
    """After so many seconds, a collective of the training gives up on a rank."""

    def __init__(self) -> None:
        self.nodes: list[list[int]] = [[0]]
        """The ranks of each node. The first leads it: it runs the mover, and seals the node's copies."""
        self.node_names: list[str] = []
        self._stall: SaveStall | None = None

    @property
    def is_first(self) -> bool:
        """Rank 0 decides, and alone leases, seals and deletes on the tiers that all nodes see."""
        return self.rank == 0

    @property
    def leads_node(self) -> bool:
        return self.rank == self.nodes[self.node][0]

    def collective(
        self, what: str, work: Work = nothing, decide: Decide = nothing, *, leaders: bool = False
    ) -> Any:
        """Every rank does its `work`, rank 0 calls `decide` on the results, and all get what that returns.

        Results are JSON. If any rank fails, dies or comes for another `what`, all raise. With
        `leaders`, the others get None, which spares the store where the decision is large.
        """
        return decide([work()])

    def within(self, timeout: float | None, what: str, rounds: Callable[[], None]) -> None:
        """Every rank calls `rounds`, which agrees on things and keeps to the timeout in its own work.

        This adds the timeout to the waits for other ranks. If one rank raises Timeout, all do.
        """
        rounds()

    @contextmanager
    def stalling(self) -> Iterator[None]:
        """While `save` waits for rounds on another thread, which must then end before `group_timeout`."""
        self._stall = SaveStall(self.group_timeout)
        try:
            yield
        finally:
            self._stall = None

    def raise_if_lost(self) -> None:
        """For `work` that waits long: raises if a rank or the store has gone silent. It never blocks."""

    def has_open_round(self) -> bool:
        """Whether some rank has entered a round that is not yet decided."""
        return False

    @contextmanager
    def working(self, what: str | None = None) -> Iterator[None]:
        """Others wait for this rank for as long as it is in here, since its own waits have deadlines.

        A failure before the first `collective` within is this rank's result for that `what`.
        """
        yield

    def in_callers_code(self) -> AbstractContextManager[None]:
        """Within `working`, for what has no deadline, such as an object's `state_dict`."""
        return nullcontext()

    @property
    def timeout(self) -> float:
        """For how long one rank waits for another that shows no sign of work."""
        return math.inf

    def is_failing(self) -> bool:
        """For `work` that waits on other ranks: whether one of them has given up on this agreement."""
        return False

    def leave(self, why: str) -> None:
        """The others then fail at once, with that reason, wherever they would have waited."""
