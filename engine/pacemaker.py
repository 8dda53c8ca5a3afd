"""Answers `due`, alike on every rank."""

import time
from concurrent.futures import Future
from contextlib import suppress

from tierctl.engine.landing import Landed
from tierctl.engine.mover_link import MoverLink
from tierctl.engine.preemption import Preemption
from tierctl.engine.ranks.many import ManyRanks
from tierctl.engine.ranks.ranks import Ranks
from tierctl.engine.tuner import Tuner
from tierctl.errors import RankFailed
from tierctl.policies.cadence import Cadence
from tierctl.policies.schema import Policy
from tierctl.policies.units import Interval


class Pacemaker:
    """Steps are the same everywhere, but clocks and signals are not. So at each call rank 0 says
    what the next call is to answer, and no rank waits unless it is a whole step ahead of rank 0."""

    def __init__(self, policy: Policy, ranks: Ranks, mover: MoverLink) -> None:
        settings = policy.save
        self.stopping = False
        every = Interval(seconds=settings.min_interval) if settings.every == "auto" else settings.every
        self._cadence = Cadence(every, time.monotonic())
        self._tuner = Tuner(policy, mover) if settings.every == "auto" else None
        self._by_clock = every.seconds is not None
        needs_word = self._by_clock or bool(settings.on_signal)
        self._ranks = ranks if needs_word and isinstance(ranks, ManyRanks) else None
        self._calls = self._resets = 0
        self._step: int | None = None
        self._word = [False, False, 0]
        """Rank 0's for this call: whether it is time, whether to stop, and how many resets it had seen."""
        self._is_time = self._owes_save = False
        self._tidied = self._heard_by_all = self._at_last_reset = 1
        self.preemption = Preemption(settings, self._announce)

    def is_due(self, step: int) -> bool:
        if self._ranks is None:
            must_stop = self.preemption.since is not None
        else:
            must_stop = self._hear(self._ranks, step)
        if must_stop and not self.stopping:
            self.stopping = self._owes_save = True
            self.preemption.note()
        if self._ranks and self._by_clock:
            return self._is_time or self._owes_save
        return self._has_come(step) or self._owes_save

    def reset(self, step: int | None, landing: Future[Landed] | None = None) -> None:
        """After a restore, or with `landing` after a save."""
        if landing and self._tuner:
            self._tuner.follow(landing)
        self._cadence.reset(step, time.monotonic())
        self._resets, self._is_time = self._resets + 1, False
        self._owes_save &= not landing
        # Every rank took part in the save before this one, and so is past the calls that came before it.
        self._heard_by_all, self._at_last_reset = self._at_last_reset, self._calls

    def close(self) -> None:
        self.preemption.close()
        self._ranks = None

    def _has_come(self, step: int) -> bool:
        now = time.monotonic()
        is_due = self._cadence.is_due(step, now)
        return self._tuner.is_due(now - self._cadence.since_time) if is_due and self._tuner else is_due

    def _hear(self, ranks: ManyRanks, step: int) -> bool:
        """Returns whether to stop. A second call for the same step is the same call."""
        if step == self._step:
            return self.stopping
        if self._calls and not ranks.is_first:
            self._word = ranks.await_first(f"due/{self._calls}", "its call of due")
        is_time, must_stop, resets = self._word
        self._is_time |= bool(is_time) and resets == self._resets
        self._step, self._calls = step, self._calls + 1
        if ranks.is_first:
            self._speak(ranks, step)
        return bool(must_stop)

    def _speak(self, ranks: ManyRanks, step: int) -> None:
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

    def _announce(self) -> None:
        with suppress(RankFailed):
            if ranks := self._ranks:
                ranks.board.put("signalled", True)
