"""Decides when a job saves, and when it stops for a preemption signal."""

import time
from concurrent.futures import Future, wait
from typing import NamedTuple

from tierctl.engine.api.auto_interval import AutoInterval
from tierctl.engine.api.preemption import Listener, Preemption
from tierctl.engine.api.reentrancy import ReentrancyGuard
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.engine.mover.client import MoverClient
from tierctl.engine.save.commit import CommitResult
from tierctl.engine.storage.journal import Event
from tierctl.errors import RankFailed
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import Interval
from tierctl.policies.planning.cadence import Cadence
from tierctl.tiers.util.log import ignoring, log


class _Decision(NamedTuple):
    """What rank 0 has decided for one call of `due`."""

    is_time: bool = False
    must_stop: bool = False
    resets: int = 0
    """How many saves and restores rank 0 had seen. A later save or restore invalidates `is_time`."""


class SaveSchedule(Listener):
    """Answers `Checkpointer.due`, with the same answer on every rank.

    Steps are the same on all ranks, but clocks and signals are not. Where those matter, each call on rank 0
    publishes the decision for the next call, so no rank waits unless it is a whole step ahead of rank 0.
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

        needs_decisions = self._uses_clock or bool(settings.on_signal)
        self._group = group if needs_decisions and isinstance(group, StoreGroup) else None
        """None if this rank can decide alone."""
        self._decision = _Decision()
        self._is_time = False
        self._last_step: int | None = None
        self._calls = self._resets = 0
        # The decisions in the store are numbered by call. Those before `_read_by_all` can be deleted.
        self._oldest_stored = self._read_by_all = self._calls_at_last_reset = 1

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
        group = self._group
        must_stop = self._apply_decision(group, step) if group else self.preemption.since is not None
        if must_stop and not self.is_preempted:
            self._stop_step = step
            self._needs_signal_save = True
            self.preemption.start_grace()
            if self._is_first:
                self._report_preemption(step)
        is_time = self._is_time if group and self._uses_clock else self._has_interval_passed(step)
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
        self._resets += 1
        self._is_time = False
        # Every rank took part in the previous save, and so has read the decisions that preceded it.
        self._read_by_all, self._calls_at_last_reset = self._calls_at_last_reset, self._calls

    def close(self) -> None:
        self.preemption.close()
        self._group = None

    def _has_interval_passed(self, step: int) -> bool:
        now = time.monotonic()
        if not self._cadence.is_due(step, now):
            return False
        return not self._auto_interval or self._auto_interval.is_due(now - self._cadence.since_time)

    # Rank 0's decisions

    def _apply_decision(self, group: StoreGroup, step: int) -> bool:
        """Applies rank 0's decision, and returns whether to stop. Calls for the same step count as one."""
        if step == self._last_step:
            return self.is_preempted
        if self._calls and not group.is_first:
            self._decision = _Decision(*group.wait_for_rank_0(f"due/{self._calls}", "its call of due"))
        decision = self._decision
        self._is_time |= decision.is_time and decision.resets == self._resets
        self._last_step = step
        self._calls += 1
        if group.is_first:
            self._publish_next_decision(group, step)
        return decision.must_stop

    def _publish_next_decision(self, group: StoreGroup, step: int) -> None:
        is_time = self._uses_clock and self._has_interval_passed(step)
        must_stop = self.preemption.has_signal or group.store.has("signalled")
        self._decision = _Decision(is_time, must_stop, self._resets)
        group.store.put(f"due/{self._calls}", self._decision)
        for call in range(self._oldest_stored, min(self._oldest_stored + 2, self._read_by_all)):
            group.store.delete(f"due/{call}")
            self._oldest_stored = call + 1

    # Preemption

    def on_signal(self) -> None:
        if group := self._group:
            with ignoring(RankFailed, doing="telling rank 0 of a signal"):
                group.store.put("signalled", True)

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
