"""Closes a Checkpointer: completes the last save, records how the job ended, and releases what it holds."""

import atexit
import os
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from tierctl.engine.api.runtime import Runtime
from tierctl.engine.distributed.group import Work
from tierctl.engine.mover.cleanup import tidy_node_tier
from tierctl.engine.save.commit import CommitResult
from tierctl.engine.storage.run import LISTING_TIMEOUT
from tierctl.errors import Error, RankFailed, Refused, Replaced, SaveFailed, Timeout
from tierctl.tiers import layout
from tierctl.tiers.format.marks import Finish
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import spawn

_OUTCOME_FILE = "TIERCTL_OUTCOME_FILE"
_MOVER_EXIT_TIMEOUT = 10.0
_LEAVE_TIMEOUT = 4.0
"""How long a close that has run out of time waits to leave the group, whose store may not answer."""
_MARK_TIMEOUT = 1.0
"""How long a close that has failed waits for the mark that records the failure."""
_EVENTS_TIMEOUT = 10.0
"""How long a close waits for a slow `on_event`."""
_HURRIED_EVENTS_TIMEOUT = 1.0
"""The same for a job that is preempted, and the least that a close which has run out of time allows."""


class Shutdown:
    """Closes one rank's `Runtime`, on request or when the process exits."""

    def __init__(self, runtime: Runtime) -> None:
        self.warning: str | None = None
        """Says that the restored checkpoint never reached a safer tier. Logged if the job never saves."""
        self._runtime = runtime
        self._is_registered = False
        self._recorded: tuple[CommitResult, Finish] | None = None
        """On rank 0: the job's last commit, and the last finish mark that was written for it."""

    def register_at_exit(self) -> None:
        if not self._is_registered:
            self._is_registered = True
            atexit.register(self.close_after_failure)

    def close_after_failure(self, failure: str = "ended without closing its Checkpointer") -> None:
        """Closes without raising. The saves are completed, but the memory copy stays for a quick restart."""
        try:
            self.close(Deadline(None), failure)
        except Error as error:
            log.warning("%s", error)

    def close(self, deadline: Deadline, failure: str | None) -> None:
        """Closes, once. `failure` tells the other ranks why this one leaves; it is None for a clean close."""
        runtime = self._runtime
        if runtime.calls.is_closed or runtime.calls.is_forked:
            return
        with runtime.calls.exclusive("close"):
            runtime.calls.is_closed = True
            runtime.state_to_warm_up = None
            atexit.unregister(self.close_after_failure)
            if self.warning and not runtime.last_save:
                log.warning("%s", self.warning)
            if runtime.schedule.has_ended_loop:  # The SystemExit that `due` raised is not a failure.
                deadline, failure = Deadline(runtime.schedule.preemption.grace_left), None
            try:
                self._close(deadline, failure)
            finally:
                runtime.mover.events.close(self._time_for_events(deadline))

    def _time_for_events(self, deadline: Deadline) -> float:
        if self._runtime.schedule.preemption.has_signal:
            return _HURRIED_EVENTS_TIMEOUT
        left = _EVENTS_TIMEOUT if deadline.left is None else deadline.left
        return max(_HURRIED_EVENTS_TIMEOUT, min(left, _EVENTS_TIMEOUT))

    def _close(self, deadline: Deadline, failure: str | None) -> None:
        runtime = self._runtime
        mover_timeout = _MOVER_EXIT_TIMEOUT
        try:
            if runtime.last_save:
                self._complete_saves(deadline, is_clean=failure is None)
            elif failure is None and not runtime.schedule.is_preempted:
                runtime.rebuild.close(deadline)
        except BaseException as error:
            self._record_failure()
            mover_timeout = 0 if isinstance(error, Timeout) else mover_timeout
            raise
        finally:
            self._write_outcome_file()
            runtime.schedule.close()
            if runtime.schedule.is_preempted:
                mover_timeout = min(mover_timeout, deadline.left or 0)
            if runtime.last_save and failure is None and not runtime.last_save.committing.done():
                runtime.last_save.committing.add_done_callback(self._close_after_commit)
            else:
                self._release(failure, mover_timeout)
        if runtime.mover.is_drained:
            self._tidy_memory_tier()

    def _complete_saves(self, deadline: Deadline, *, is_clean: bool) -> None:
        """Drains the newest commit. If the last save failed, drains the one before it, and then raises."""
        runtime, schedule = self._runtime, self._runtime.schedule
        lost = None
        try:
            if not is_clean and runtime.group.size > 1:
                schedule.preemption.wait_unless_signalled(runtime.wait_for_commit)
            runtime.wait_for_commit(deadline.left)
        except (SaveFailed, Refused, Replaced, RankFailed) as error:
            lost = error
        runtime.saver.remove_fence()
        if last := runtime.last_commit:
            has_failed = lost or not is_clean or schedule.is_signal_unanswered
            outcome = "failed" if has_failed else "preempted" if schedule.is_preempted else "finished"
            self._record_outcome(last, outcome, deadline, is_final=is_clean and not schedule.is_preempted)
            try:
                if is_clean:
                    self._drain_together(last, deadline, release_memory=not lost)
                    self._record_drained(deadline)
                elif runtime.group.size == 1:
                    runtime.mover.finish(last.id, deadline)
                else:  # The other ranks may be stuck in a collective until this one exits.
                    runtime.mover.hand_over(last.id, flush=False)
            except (SaveFailed, RankFailed) as error:
                if lost and str(error) not in str(lost):
                    raise type(error)(f"{lost}; {error}") from None
                raise (lost or error) from None
        if lost:
            raise lost

    def _drain_together(self, last: CommitResult, deadline: Deadline, *, release_memory: bool) -> None:
        """Runs the collectives of a clean close.

        A preempted job first flushes to a shared tier. A timeout after that is not an error.
        """
        runtime, schedule = self._runtime, self._runtime.schedule

        def on_all_ranks(work: Work) -> None:
            runtime.group.within(deadline.left, "close", partial(runtime.group.collective, "close", work))

        def flush() -> None:
            runtime.mover.hand_over(last.id, flush=True)
            runtime.mover.wait_for_flush(last.id, deadline)

        if schedule.is_preempted and schedule.needs_flush(last):
            on_all_ranks(flush)
        ignored = [Timeout] if schedule.is_preempted and schedule.shared_tiers else []
        with ignoring(*ignored, doing="draining a checkpoint that a shared tier already has"):
            runtime.drain("close", last, deadline, is_final=True)
            if release_memory and runtime.run.policy.tiers[0].is_memory:
                on_all_ranks(partial(runtime.mover.release_memory, last.id, deadline))
            runtime.group.collective("close", runtime.saver.close)
            runtime.mover.is_drained = release_memory

    def _close_after_commit(self, committing: Future[CommitResult]) -> None:
        """Ends a close that timed out during a commit, since a save that has returned must be completed."""
        if not committing.exception():
            last, schedule = committing.result(), self._runtime.schedule
            self._record_outcome(last, "failed", Deadline(None), is_final=False)
            self._runtime.mover.hand_over(last.id, flush=schedule.is_preempted and schedule.needs_flush(last))
        self._release(None, mover_timeout=0)

    def _release(self, failure: str | None, mover_timeout: float) -> None:
        leave = partial(self._runtime.group.leave, failure or "has closed its Checkpointer")
        if mover_timeout:
            leave()
        else:
            wait([spawn(leave)], _LEAVE_TIMEOUT)
        self._runtime.mover.close(mover_timeout)
        self._runtime.saver.close()

    def _tidy_memory_tier(self) -> None:
        """Removes what is left of the run in memory. Every rank must have closed its pool."""
        run = self._runtime.run
        first, *lower = run.policy.training_tiers
        below = next((run.tiers[tier.name] for tier in lower if tier.promote == "auto"), None)
        if first.is_memory and below and self._runtime.group.leads_node:
            with ignoring(Error, doing=f'tidying tier "{first.name}"'):
                tidy_node_tier(run, first.name, below.mark_names())

    # The job's outcome

    def _record_outcome(
        self, last: CommitResult, outcome: str, deadline: Deadline, *, is_final: bool
    ) -> None:
        """Writes the finish mark. With `is_final`, the mark names `last` as the end of training.

        The mark is written before the last copies are made, so that their absence can be detected if the
        job is killed meanwhile.
        """
        generation = layout.parse_id(last.id)[1].generation
        mark = Finish(generation=generation, checkpoint=last.id if is_final else None, outcome=outcome)

        def write() -> None:
            try:
                self._runtime.run.tiers[last.tier].add_mark(mark)
            except Error as error:
                log.warning("the end of the job could not be recorded: %s", error)

        if self._runtime.group.is_first:
            self._recorded = last, mark
            wait([spawn(write)], deadline.left)

    def _record_drained(self, deadline: Deadline) -> None:
        """Records on the tiers that a finished job has filled that no further copy will come."""
        if not (self._recorded and self._recorded[1].outcome == "finished"):
            return
        (last, end), run = self._recorded, self._runtime.run
        mark = Finish(
            generation=end.generation, checkpoint=last.id, outcome=end.outcome, time=end.time, drained=True
        )
        filled = [t.name for t in run.policy.training_tiers if t.promote == "auto" and not t.is_memory]

        def write(tier: str) -> None:
            with ignoring(Error, doing="recording that the job's copies are made"):
                run.tiers[tier].add_mark(mark)

        writes = [spawn(partial(write, tier)) for tier in filled or [last.tier]]
        wait(writes, LISTING_TIMEOUT if deadline.left is None else min(deadline.left, LISTING_TIMEOUT))

    def _record_failure(self) -> None:
        """Records that `close` raises. Marks never change, so a second mark overrides the first."""
        if self._recorded and self._recorded[1].outcome != "failed":
            last, mark = self._recorded
            self._record_outcome(last, "failed", Deadline(_MARK_TIMEOUT), is_final=bool(mark.checkpoint))
            self._runtime.mover.retry()

    def _write_outcome_file(self) -> None:
        """Writes the outcome for a job script. torchrun's exit status does not show that the ranks saved."""
        if self._recorded and (path := os.environ.get(_OUTCOME_FILE)):
            last, mark = self._recorded
            try:
                Path(path).write_text(f"{mark.outcome} {layout.parse_id(last.id)[0]}\n")
            except OSError as error:
                log.warning("%s could not be written: %s", _OUTCOME_FILE, error)
