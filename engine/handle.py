"""What `save` returns."""

import math
import time
from concurrent.futures import Future, wait

from tierctl.engine.guard import Guard
from tierctl.engine.landing import Landed
from tierctl.engine.mover_link import MoverLink
from tierctl.engine.mover_messages import Report
from tierctl.engine.run import Run
from tierctl.engine.state.fence import Fence
from tierctl.errors import Refused, Replaced, SaveFailed, Timeout, UsageError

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
        self,
        step: int,
        landing: Future[Landed],
        run: Run,
        mover: MoverLink,
        fence: Fence | None,
        guard: Guard,
    ) -> None:
        self.step = step
        self._landing = landing
        self._run = run
        self._mover = mover
        self._fence = fence
        self._guard = guard

    @property
    def id(self) -> str:
        """Waits until the checkpoint has its first copy."""
        return self.landed().manifest.id

    def landed(self, timeout: float | None = None) -> Landed:
        """Landing ends by itself, since every call to a tier has a deadline."""
        if self._fence:
            self._fence.wait()
        if not wait([self._landing], timeout).done:
            raise Timeout(f"step {self.step} was not sealed on any tier within {timeout:g} s")
        return self._landing.result()

    def wait(self, tier: str | None = None, timeout: float | None = None) -> None:
        """Block until the copy is sealed on `tier`; by default, on every `auto` tier that takes it."""
        if tier is not None:
            self._run.tier(tier)
        with self._guard.entering("wait"):
            deadline = Deadline(timeout)
            landed = self.landed(deadline.left)

            def has_arrived() -> bool:
                return tier == landed.tier or tier in landed.arrivals

            if not (has_arrived() or self._mover.is_stopped):
                serial, id = self._mover.order(afresh=True), landed.manifest.id
                self._mover.wait(
                    lambda now: has_arrived() or (now.serial >= serial and all(_pending(now, id, tier))),
                    f"step {self.step} to reach " + (f'tier "{tier}"' if tier else "its tiers"),
                    deadline.left,
                )
            if not has_arrived():
                self._raise_unless_done(self._mover.report, landed, tier)

    def _raise_unless_done(self, report: Report, landed: Landed, tier: str | None) -> None:
        id = landed.manifest.id
        pending = _pending(report, id, tier)
        if failures := list(filter(None, [*pending, report.damaged.get(id), report.blind])):
            raise SaveFailed("; ".join(failures))
        if report.replaced == list(landed.manifest.position.generation):
            raise Replaced(
                f"step {self.step} no longer counts: another job or a rollback has taken over the run"
            )
        if self._mover.is_stopped and (pending or not self._mover.is_done):
            raise SaveFailed(
                f'close did not see step {self.step} through; "tierctl ls" shows how far it has come'
            )
        if tier is not None:
            raise Refused(
                f'tier "{tier}" does not take step {self.step}, by its promote, every and keep; '
                f'"tierctl promote {self.step} --to {tier}" copies it there'
            )


def _pending(report: Report, checkpoint: str, tier: str | None) -> list[str | None]:
    """For each copy that is still to be made, its failure, or None while it is under way."""
    return [failure for id, to, failure in report.pending if id == checkpoint and tier in (None, to)]
