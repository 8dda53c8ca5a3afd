"""Ends a job: its last save is carried through, and then all that it holds is let go."""

from concurrent.futures import Future, wait
from functools import partial

from tierctl.engine.api.drain import Settler
from tierctl.engine.api.handle import LastSave
from tierctl.engine.api.schedule import Pacemaker
from tierctl.engine.distributed.group import Ranks
from tierctl.engine.mover.node import Node
from tierctl.engine.save.commit import Landed
from tierctl.engine.save.saver import Saver
from tierctl.errors import RankFailed, Refused, Replaced, SaveFailed, Timeout
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.threads import spawn

_MOVER_EXIT_PATIENCE = 10.0
_TIME_TO_LEAVE = 4.0
"""For a close that has run out of time, whose store may be what does not answer."""


class Closer:
    def __init__(
        self, ranks: Ranks, node: Node, saver: Saver, settler: Settler, pacemaker: Pacemaker, last: LastSave
    ) -> None:
        self._ranks = ranks
        self._node = node
        self._saver = saver
        self._settler = settler
        self._pacemaker = pacemaker
        self._last = last

    def close(self, deadline: Deadline, failure: str | None) -> None:
        """Once on each rank. `failure` tells the others why this one goes, if it has not ended well."""
        handle, patience = self._last.handle, _MOVER_EXIT_PATIENCE
        if self._pacemaker.has_ended_loop:
            deadline, failure = Deadline(self._pacemaker.preemption.grace_left), None
        try:
            if handle:
                self._finish(deadline, clean=failure is None)
        except BaseException as error:
            self._settler.record_failure()
            patience = 0 if isinstance(error, Timeout) else patience
            raise
        finally:
            self._settler.report_outcome()
            self._pacemaker.close()
            if self._is_preempted:
                patience = min(patience, deadline.left or 0)
            if handle and failure is None and not handle.landing.done():
                handle.landing.add_done_callback(self._close_late)
            else:
                self._release(failure, patience)
        if self._node.is_settled:
            self._settler.tidy_memory()

    @property
    def _is_preempted(self) -> bool:
        return self._pacemaker.stop_step is not None

    def _finish(self, deadline: Deadline, *, clean: bool) -> None:
        """If the last save was lost, the one before it is seen through, and then the loss is raised."""
        lost = None
        try:
            if not clean and self._ranks.size > 1:
                self._pacemaker.preemption.outwait(self._last.await_landing)
            self._last.await_landing(deadline.left)
        except (SaveFailed, Refused, Replaced, RankFailed) as error:
            lost = error
        self._saver.lower_fence()
        if landed := self._last.landed:
            has_failed = lost or not clean or self._pacemaker.is_signal_unanswered
            outcome = "failed" if has_failed else "preempted" if self._is_preempted else "finished"
            self._settler.record_end(landed, outcome, deadline, is_last=clean and not self._is_preempted)
            try:
                if not clean:
                    self._settler.abandon(landed, deadline)
                elif self._settler.finish(landed, deadline, release=not lost, rescue=self._is_preempted):
                    self._ranks.agree("close", self._saver.close)
                    self._node.is_settled = not lost
            except (SaveFailed, RankFailed) as error:
                if lost and str(error) not in str(lost):
                    raise type(error)(f"{lost}; {error}") from None
                raise (lost or error) from None
        if lost:
            raise lost

    def _close_late(self, landing: Future[Landed]) -> None:
        """`close` has timed out, but a save that has returned is still carried through."""
        if not landing.exception():
            self._settler.record_end(landing.result(), "failed", Deadline(None), is_last=False)
            self._settler.hand_over(landing.result(), rescue=self._is_preempted)
        self._release(None, 0)

    def _release(self, failure: str | None, patience: float) -> None:
        leave = partial(self._ranks.leave, failure or "has closed its Checkpointer")
        if patience:
            leave()
        else:
            wait([spawn(leave)], _TIME_TO_LEAVE)
        self._node.mover.stop(patience)
        self._node.network.close()
        self._saver.close()
