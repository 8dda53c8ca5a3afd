"""Decides when a job saves, and when it stops for a preemption signal."""

import math
import time
from concurrent.futures import Future, wait

from tierctl.engine.api.auto_interval import AutoInterval
from tierctl.engine.api.preemption import Listener, Preemption
from tierctl.engine.api.reentrancy import ReentrancyGuard
from tierctl.engine.distributed.agreement import STOP, CallAgreement
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.engine.mover.client import MoverClient
from tierctl.engine.save.commit import CommitResult
from tierctl.engine.storage.journal import Event
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import Interval
from tierctl.policies.planning.cadence import Cadence
from tierctl.tiers.util.log import ignoring, log


class SaveSchedule(Listener):
    """Answers `Checkpointer.due`, with the same answer on every rank.

    Steps are the same on all ranks, but clocks and signals are not. Where those matter, the ranks
    agree in the background on the call at which rank 0's interval ends or a signal counts.
    """

    def __init__(self, policy: Policy, group: RankGroup, mover: MoverClient, guard: ReentrancyGuard) -> None:
        settings = policy.save
        every = Interval(seconds=settings.min_interval) if settings.every == "auto" else settings.every
        self._cadence = Cadence(every, time.monotonic())
        self._auto_interval = AutoInterval(policy, mover) if settings.every == "auto" else None
        self._uses_clock = every.seconds is not None
        self._mover = mover
        self._guard = guard
        self._is_first = group.is_first
        self.shared_tiers = {tier.name for tier in policy.training_tiers if not tier.per_node}
        self._committing: Future[CommitResult] | None = None
        self._saved_step: int | None = None

        self._agreement: CallAgreement | None = None
        """None if this rank can decide alone."""
        if isinstance(group, StoreGroup) and (self._uses_clock or settings.on_signal):
            self._agreement = CallAgreement(group)
        self._is_time = False
        self._last_step: int | None = None
        self._calls, self._counted_since = 0, self._cadence.since_time
        """The calls since the interval began, or since its end was last proposed."""
        self._propose_at = -math.inf
        self._interval = 0
        """The number of this interval, and the event for its end. A save or restore starts the next."""

        self.has_ended_loop = False
        """Whether `due` has raised SystemExit."""
        self._stop_step: int | None = None
        """The step at which `due` first reported a signal."""
        self._needs_signal_save = self._loop_calls_due = self._loop_saw_stopping = False
        self.preemption = Preemption(settings, self)

    @property
    def is_preempted(self) -> bool:
        """Whether `due` has reported a signal."""
        return self._stop_step is not None

    @property
    def stopping(self) -> bool:
        """`is_preempted`, for the training loop. Once the loop has read True, `due` raises no SystemExit."""
        if self._guard.is_in_callback:
            return self.is_preempted
        self._loop_saw_stopping = self.is_preempted
        return self._loop_saw_stopping

    @property
    def is_signal_unanswered(self) -> bool:
        """Whether a signal has asked for a save of a step that is still not saved."""
        return self._needs_signal_save and self._saved_step != self._stop_step

    def is_due(self, step: int) -> bool:
        """Whether to save now. Raises SystemExit if the loop continues after its save for a signal."""
        self._guard.refuse_in_callback("due")
        self._loop_calls_due = True
        if self._stop_step not in (None, step) and not (self._needs_signal_save or self._loop_saw_stopping):
            self._end_loop()
        agreement = self._agreement
        must_stop = self._count_call(agreement, step) if agreement else self.preemption.has_signal
        if must_stop and not self.is_preempted:
            self._stop_step = step
            self._needs_signal_save = True
            self.preemption.start_grace()
            if self._is_first:
                self._report_preemption(step)
        is_time = self._is_time if agreement and self._uses_clock else self._has_interval_passed(step)
        return is_time or self._needs_signal_save

    def reset(self, step: int | None, committing: Future[CommitResult] | None = None) -> None:
        """Starts the next interval: after a restore, or with `committing` after a save."""
        self._committing = committing
        self._saved_step = step
        if committing:
            self._needs_signal_save = False
            if self._auto_interval:
                self._auto_interval.follow(committing)
            if self.preemption.has_signal:
                committing.add_done_callback(self._flush)
        self._cadence.reset(step, time.monotonic())
        self._interval += 1
        self._calls, self._counted_since = 0, self._cadence.since_time
        self._is_time, self._propose_at = False, -math.inf

    def close(self) -> None:
        self.preemption.close()
        self._agreement = None

    def _has_interval_passed(self, step: int) -> bool:
        now = time.monotonic()
        if not self._cadence.is_due(step, now):
            return False
        return not self._auto_interval or self._auto_interval.is_due(now - self._cadence.since_time)

    def _count_call(self, agreement: CallAgreement, step: int) -> bool:
        """Applies the call's events, and returns whether to stop. Calls for the same step count as one."""
        if step == self._last_step:
            return self.is_preempted
        now = time.monotonic()
        is_overdue = self._uses_clock and not self._is_time and self._cadence.is_due(step, now)
        events = agreement.next_call(has_signal=self.preemption.has_signal, is_overdue=is_overdue)
        self._last_step = step
        self._calls += 1
        self._is_time |= self._interval in events
        may_propose = is_overdue and self._is_first and not self._is_time and now >= self._propose_at
        if may_propose and self._has_interval_passed(step):
            self._propose_end(agreement, now)
        return STOP in events

    def _propose_end(self, agreement: CallAgreement, now: float) -> None:
        """Proposes to end the interval as many calls ahead as the agreement takes, so that no rank waits.

        If the steps then turn out to be much slower, a second proposal brings the end forward.
        """
        seconds = agreement.expected_seconds
        lead = int(self._calls * seconds / max(now - self._counted_since, seconds / 10))
        agreement.propose(self._interval, lead)
        self._calls, self._counted_since = 0, now
        self._propose_at = now + 3 * seconds if lead else math.inf

    # Preemption

    def on_signal(self) -> None:
        if agreement := self._agreement:
            agreement.report_signal()

    def on_half_time(self) -> None:
        """Flushes the last checkpoint, unless the loop is about to save a newer one for the signal."""
        if self._committing and not self._needs_signal_save:
            self._committing.add_done_callback(self._flush)

    def may_end(self, *, repeated: bool) -> bool:
        """Returns whether the process may end, after waiting for its last commit.

        It may not while `due` is asking for a save. A loop that calls `due` is ended only by a repeated
        signal, since it may be in a long step, and the scheduler may allow more time than the grace period.
        """
        if self._needs_signal_save or (self._loop_calls_due and not repeated):
            return False
        if committing := self._committing:
            wait([committing])
            self._flush(committing)
        return True

    def needs_flush(self, commit: CommitResult) -> bool:
        """Whether the checkpoint was committed to a per-node tier, and training can reach a shared tier."""
        return bool(self.shared_tiers) and commit.tier not in self.shared_tiers

    def _report_preemption(self, step: int) -> None:
        grace = f"{self.preemption.grace_left:.0f} s of grace left"
        log.info("preempted at step %d, with %s", step, grace)
        with ignoring(ValueError, doing="recording a preemption"):  # Unlike `save`, `due` takes any step.
            self._mover.record(Event(action="preempt", step=step, reason=grace))

    def _flush(self, committing: Future[CommitResult]) -> None:
        """Asks the mover to send the newest checkpoint to a shared tier, even if `close` is never called."""
        is_newest = committing is self._committing and not committing.exception()
        if self._is_first and is_newest and self.needs_flush(committing.result()):
            self._mover.flush(committing.result().id)

    def _end_loop(self) -> None:
        """Exits with the status that the signal would have given, so that the job does not look finished."""
        self.has_ended_loop = True
        if self._is_first:
            log.warning(
                'step %d is saved for a signal, and the job now exits; to leave the loop yourself, add "if '
                'ckpt.stopping: break" after the save',
                self._saved_step,
            )
        raise SystemExit(128 + self.preemption.signal)
