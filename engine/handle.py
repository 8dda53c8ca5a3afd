"""What `save` returns."""

import math
import time
from concurrent.futures import Future, wait

from tierctl.engine.guard import Guard
from tierctl.engine.landing import Landed
from tierctl.engine.node import Node
from tierctl.engine.run import Run
from tierctl.engine.state.fence import Fence
from tierctl.errors import Timeout, UsageError

_LONGEST_WAIT = 1e9


class Deadline:
    """One `timeout` over several waits. Without one, each wait has its own limit on a lack of progress."""

    def __init__(self, timeout: float | None) -> None:
        if not (timeout is None or (isinstance(timeout, int | float) and not math.isnan(timeout))):
            raise UsageError(f"a timeout is a number of seconds, not {timeout!r:.60}")
        self._end = None if timeout is None else time.monotonic() + min(timeout, _LONGEST_WAIT)

    @property
    def left(self) -> float | None:
        return None if self._end is None else max(0.0, self._end - time.monotonic())


class Handle:
    """One save, on its way down the tiers."""

    def __init__(
        self, step: int, landing: Future[Landed], run: Run, node: Node, fence: Fence | None, guard: Guard
    ) -> None:
        self.step = step
        self.landing = landing
        self._run = run
        self._node = node
        self._fence = fence
        self._guard = guard

    @property
    def id(self) -> str:
        """Waits until the checkpoint has its first copy."""
        return self.landed().id

    def landed(self, timeout: float | None = None) -> Landed:
        """Landing ends by itself, since every wait for a tier or a rank has a deadline."""
        if self._fence:
            self._fence.wait()
        if not wait([self.landing], timeout).done:
            raise Timeout(f"step {self.step} was not sealed on any tier within {timeout:g} s")
        return self.landing.result()

    def wait(self, tier: str | None = None, timeout: float | None = None) -> None:
        """Block until the copy is sealed on `tier`; by default, on every `auto` tier that takes it.

        One rank may call it without the others. Of the tiers that each node has, it then knows its own.
        """
        if tier is not None:
            self._run.tier(tier)
        with self._guard.entering("wait"):
            deadline = Deadline(timeout)
            landed = self.landed(deadline.left)
            if tier != landed.tier:
                self._node.await_copy(landed.id, landed.tier, tier, deadline.left)
