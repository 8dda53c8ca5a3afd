"""What `save` returns."""

import time
from concurrent.futures import Future, wait
from typing import NamedTuple

from tierctl.engine.mover_link import MoverLink
from tierctl.engine.mover_messages import Report
from tierctl.engine.run import Run
from tierctl.engine.state.fence import Fence
from tierctl.errors import Refused, SaveFailed, Timeout
from tierctl.tiers.manifest import Manifest


class Landed(NamedTuple):
    """A checkpoint's first copy."""

    manifest: Manifest
    tier: str


class Deadline:
    """One `timeout` over several waits. Without one, each wait has its own limit on a lack of progress."""

    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else time.monotonic() + timeout

    @property
    def left(self) -> float | None:
        return None if self._end is None else max(0.0, self._end - time.monotonic())


class Handle:
    """One save, on its way down the tiers."""

    def __init__(
        self, step: int, landing: Future[Landed], run: Run, mover: MoverLink, fence: Fence | None
    ) -> None:
        self.step = step
        self._landing = landing
        self._run = run
        self._mover = mover
        self._fence = fence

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
        deadline = Deadline(timeout)
        manifest, first_tier = self.landed(deadline.left)
        if tier == first_tier or (manifest.id, tier) in self._mover.sealed:
            return
        if self._mover.is_stopped:
            outcome = self._mover.report
        else:
            serial = self._mover.order(afresh=True)

            def decided(report: Report) -> bool:
                arrived = (manifest.id, tier) in self._mover.sealed
                return arrived or (report.serial >= serial and all(_pending(report, manifest.id, tier)))

            goal = f'tier "{tier}"' if tier else "its tiers"
            outcome = self._mover.wait(decided, f"step {self.step} to reach {goal}", deadline.left)
        if (manifest.id, tier) in self._mover.sealed:
            return
        failures = [*_pending(outcome, manifest.id, tier), outcome.damaged.get(manifest.id), outcome.blind]
        if any(failures):
            raise SaveFailed("; ".join(filter(None, failures)))
        if tier is not None:
            raise Refused(
                f'tier "{tier}" does not take step {self.step}, by its promote, every and keep; '
                f'"tierctl promote {self.step} --to {tier}" copies it there'
            )


def _pending(report: Report, checkpoint: str, tier: str | None) -> list[str | None]:
    """For each copy that is still to be made, its failure, or None while it is under way."""
    return [failure for id, to, failure in report.pending if id == checkpoint and tier in (None, to)]
