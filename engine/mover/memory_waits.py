"""Waits until the mover has evicted a checkpoint whose memory a save needs."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.group_timeout import SaveStall
from tierctl.engine.memory.slots import residents_of
from tierctl.engine.mover.process import MoverProcess
from tierctl.engine.mover.protocol import MoverStatus
from tierctl.engine.storage.run import Run
from tierctl.errors import Full, Timeout


@dataclass
class MemoryWaits:
    """The waits of all of a node's ranks, one at a time. They run on the rank that leads the node."""

    _run: Run
    _ranks: RankGroup
    _process: MoverProcess
    _send: Callable[..., int]
    """Sends a request that also names the job's generation."""
    _flush: Callable[[str], None]
    """Asks node 0's mover to copy a checkpoint to a shared tier."""
    _raise_if_replaced: Callable[[], None]
    _evicting: threading.Lock = field(default_factory=threading.Lock)
    _last_stall: tuple[int, float, SaveStall] | None = None
    """The step, the end time and the timer of the last wait."""

    def evict(self, residents: list[str], step: int) -> None:
        """Waits until one of `residents` has left memory."""
        memory, *lower = self._run.tiers.values()
        what = f'step {step} to get memory on tier "{memory.name}"'
        has_asked_for_flush = False

        def has_room() -> bool:
            self._raise_if_replaced()
            return not set(residents) <= set(residents_of(memory))

        def is_done(status: MoverStatus) -> bool:
            if has_room() or (status.needs_flush == residents[0] and not has_asked_for_flush):
                return True
            if not lower and status.is_drained(serial):
                raise Full(
                    f'tier "{memory.name}" has no room for step {step}, and no other tier could take '
                    f"{residents[0]}; raise its capacity, keep fewer checkpoints, or add a tier"
                )
            went_on = stall.seconds > 0.1 and self._ranks.has_open_round()
            if message := stall.check(status.explain(what), others_are_training=went_on):
                raise Timeout(message)
            return False

        with self._evicting:
            if has_room():
                return
            stall = self._stall_of(step)
            serial = self._send(evict=residents[0], commit_tier=memory.name, incoming=None)
            try:
                self._process.wait(is_done, what, None)
                while not has_room():
                    has_asked_for_flush = True
                    self._flush(residents[0])
                    self._process.wait(is_done, what, None)
            finally:
                self._last_stall = step, time.monotonic(), stall
                self._process.send(evict=None)

    def _stall_of(self, step: int) -> SaveStall:
        """Returns the timer that all of one save's waits for memory share, across ranks and evictions."""
        if (last := self._last_stall) and last[0] == step and time.monotonic() - last[1] < 1:
            return last[2]
        return SaveStall(self._ranks.group_timeout)
