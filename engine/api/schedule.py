"""Answers `due`, alike on every rank."""

import time
from concurrent.futures import Future, wait
from contextlib import suppress

from tierctl.engine.api.auto_interval import AutoInterval
from tierctl.engine.api.preemption import Listener, Preemption
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.store_group import StoreGroup
from tierctl.engine.mover.client import MoverLink
from tierctl.engine.save.commit import CommitResult
from tierctl.errors import RankFailed
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import Interval
from tierctl.policies.planning.cadence import Cadence
from tierctl.tiers.util.log import log


class SaveSchedule(Listener):
    """Decides when to save and when to stop.

    Steps are the same everywhere, but clocks and signals are not. So at each call rank 0 says
    what the next call is to answer, and no rank waits unless it is a whole step ahead of rank 0.
    """

    def __init__(self, policy: Policy, ranks: RankGroup, mover: MoverLink) -> None:
        settings = policy.save
        self.stop_step: int | None = None
        """The step at which `due` answered a signal."""
        self.has_ended_loop = False
        """Whether `due` has raised SystemExit."""
        self._is_asked = self._loop_knows = False
        self._mover = mover if ranks.is_first else None
        self._shared = {tier.name for tier in policy.training_tiers if not tier.per_node}
        self._committing: Future[CommitResult] | None = None
        self._saved_step: int | None = None
        every = Interval(seconds=settings.min_interval) if settings.every == "auto" else settings.every
        self._cadence = Cadence(every, time.monotonic())
        self._tuner = AutoInterval(policy, mover) if settings.every == "auto" else None
        self._by_clock = every.seconds is not None
        needs_word = self._by_clock or bool(settings.on_signal)
        self._ranks = ranks if needs_word and isinstance(ranks, StoreGroup) else None
        self._calls = self._resets = 0
        self._step: int | None = None
        self._word = [False, False, 0]
        """Rank 0's for this call: whether it is time, whether to stop, and how many resets it had seen."""
        self._is_time = self._owes_save = False
        self._tidied = self._heard_by_all = self._at_last_reset = 1
        self.preemption = Preemption(settings, self)

    @property
    def stopping(self) -> bool:
        """For the training loop, which is trusted to end by itself once it has seen this true."""
        self._loop_knows = self.stop_step is not None
        return self._loop_knows

    @property
    def is_signal_unanswered(self) -> bool:
        """Whether a signal has asked for a save of a step that is still not saved."""
        return self._owes_save and self._saved_step != self.stop_step

    def is_due(self, step: int) -> bool:
        self._is_asked = True
        if self.stop_step not in (None, step) and not (self._owes_save or self._loop_knows):
            self._end_loop()
        if self._ranks is None:
            must_stop = self.preemption.since is not None
        else:
            must_stop = self._hear(self._ranks, step)
        if must_stop and self.stop_step is None:
            self.stop_step, self._owes_save = step, True
            self.preemption.note()
        if self._ranks and self._by_clock:
            return self._is_time or self._owes_save
        return self._has_come(step) or self._owes_save

    def reset(self, step: int | None, committing: Future[CommitResult] | None = None) -> None:
        """After a restore, or with `committing` after a save."""
        if committing and self._tuner:
            self._tuner.follow(committing)
        self._committing, self._saved_step = committing, step
        if committing and self.preemption.since is not None:
            committing.add_done_callback(self._flush)
        self._cadence.reset(step, time.monotonic())
        self._resets, self._is_time = self._resets + 1, False
        self._owes_save &= not committing
        # Every rank took part in the save before this one, and so is past the calls that came before it.
        self._heard_by_all, self._at_last_reset = self._at_last_reset, self._calls

    def close(self) -> None:
        self.preemption.close()
        self._ranks = None

    def on_signal(self) -> None:
        with suppress(RankFailed):
            if ranks := self._ranks:
                ranks.board.put("signalled", True)

    def on_half_time(self) -> None:
        """If the loop has made no save for the signal, the last one before it must outlive the nodes."""
        if self._committing and not self._owes_save:
            self._committing.add_done_callback(self._flush)

    def may_end(self, *, repeated: bool) -> bool:
        """A loop that calls `due` may only be in a long step, for which the scheduler may leave time."""
        if self._owes_save or (self._is_asked and not repeated):
            return False
        if committing := self._committing:
            wait([committing])
            self._flush(committing)
        return True

    def _flush(self, committing: Future[CommitResult]) -> None:
        """Has the mover send the checkpoint to a shared tier, whether or not `close` is ever called."""
        if not (self._mover and self._shared) or committing is not self._committing or committing.exception():
            return
        if committing.result().tier not in self._shared:
            self._mover.order(rescue=committing.result().id)

    def _end_loop(self) -> None:
        """With the status that the signal itself would have given, so that the job does not pass for done."""
        self.has_ended_loop = True
        if self._mover:
            log.warning(
                'step %d is saved for a signal, and the job now exits; to leave the loop yourself, add "if '
                'ckpt.stopping: break" after the save',
                self._saved_step,
            )
        raise SystemExit(128 + self.preemption.signal)

    def _has_come(self, step: int) -> bool:
        now = time.monotonic()
        is_due = self._cadence.is_due(step, now)
        return self._tuner.is_due(now - self._cadence.since_time) if is_due and self._tuner else is_due

    def _hear(self, ranks: StoreGroup, step: int) -> bool:
        """Returns whether to stop. A second call for the same step is the same call."""
        if step == self._step:
            return self.stop_step is not None
        if self._calls and not ranks.is_first:
            self._word = ranks.await_first(f"due/{self._calls}", "its call of due")
        is_time, must_stop, resets = self._word
        self._is_time |= bool(is_time) and resets == self._resets
        self._step, self._calls = step, self._calls + 1
        if ranks.is_first:
            self._speak(ranks, step)
        return bool(must_stop)

    def _speak(self, ranks: StoreGroup, step: int) -> None:
        is_time = self._by_clock and self._has_come(step)
        self._word = [
            is_time,
            self.preemption.since is not None or ranks.board.has("signalled"),
            self._resets,
        ]
        ranks.board.put(f"due/{self._calls}", self._word)
        for old in range(self._tidied, min(self._tidied + 2, self._heard_by_all)):
            ranks.board.delete(f"due/{old}")
            self._tidied = old + 1
