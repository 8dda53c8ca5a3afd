"""Ends a job: its last save is carried through, and then all that it holds is let go."""

from concurrent.futures import Future, wait
from functools import partial

from tierctl.engine.api.drain import Drainer
from tierctl.engine.api.handle import LastSave
from tierctl.engine.api.schedule import SaveSchedule
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.mover.node import Node
from tierctl.engine.save.commit import CommitResult
from tierctl.engine.save.saver import Saver
from tierctl.errors import RankFailed, Refused, Replaced, SaveFailed, Timeout
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.threads import spawn

_MOVER_EXIT_TIMEOUT = 10.0
_TIME_TO_LEAVE = 4.0
"""For a close that has run out of time, whose store may be what does not answer."""


class Shutdown:
    def __init__(
        self,
        ranks: RankGroup,
        node: Node,
        saver: Saver,
        drainer: Drainer,
        schedule: SaveSchedule,
        last: LastSave,
    ) -> None:
        self._ranks = ranks
        self._node = node
        self._saver = saver
        self._drainer = drainer
        self._schedule = schedule
        self._last = last

    def close(self, deadline: Deadline, failure: str | None) -> None:
        """Once on each rank. `failure` tells the others why this one goes, if it has not ended well."""
        handle, timeout = self._last.handle, _MOVER_EXIT_TIMEOUT
        if self._schedule.has_ended_loop:
            deadline, failure = Deadline(self._schedule.preemption.grace_left), None
        try:
            if handle:
                self._finish(deadline, clean=failure is None)
        except BaseException as error:
            self._drainer.record_failure()
            timeout = 0 if isinstance(error, Timeout) else timeout
            raise
        finally:
            self._drainer.report_outcome()
            self._schedule.close()
            if self._is_preempted:
                timeout = min(timeout, deadline.left or 0)
            if handle and failure is None and not handle.committing.done():
                handle.committing.add_done_callback(self._close_late)
            else:
                self._release(failure, timeout)
        if self._node.is_settled:
            self._drainer.tidy_memory()

    @property
    def _is_preempted(self) -> bool:
        return self._schedule.stop_step is not None

    def _finish(self, deadline: Deadline, *, clean: bool) -> None:
        """If the last save was lost, the one before it is seen through, and then the loss is raised."""
        lost = None
        try:
            if not clean and self._ranks.size > 1:
                self._schedule.preemption.wait_for(self._last.await_commit)
            self._last.await_commit(deadline.left)
        except (SaveFailed, Refused, Replaced, RankFailed) as error:
            lost = error
        self._saver.lower_fence()
        if committed := self._last.committed:
            has_failed = lost or not clean or self._schedule.is_signal_unanswered
            outcome = "failed" if has_failed else "preempted" if self._is_preempted else "finished"
            self._drainer.record_end(committed, outcome, deadline, is_last=clean and not self._is_preempted)
            try:
                if not clean:
                    self._drainer.abandon(committed, deadline)
                elif self._drainer.finish(committed, deadline, release=not lost, rescue=self._is_preempted):
                    self._ranks.collective("close", self._saver.close)
                    self._node.is_settled = not lost
            except (SaveFailed, RankFailed) as error:
                if lost and str(error) not in str(lost):
                    raise type(error)(f"{lost}; {error}") from None
                raise (lost or error) from None
        if lost:
            raise lost

    def _close_late(self, committing: Future[CommitResult]) -> None:
        """`close` has timed out, but a save that has returned is still carried through."""
        if not committing.exception():
            self._drainer.record_end(committing.result(), "failed", Deadline(None), is_last=False)
            self._drainer.hand_over(committing.result(), rescue=self._is_preempted)
        self._release(None, 0)

    def _release(self, failure: str | None, timeout: float) -> None:
        leave = partial(self._ranks.leave, failure or "has closed its Checkpointer")
        if timeout:
            leave()
        else:
            wait([spawn(leave)], _TIME_TO_LEAVE)
        self._node.mover.stop(timeout)
        self._node.network.close()
        self._saver.close()
