"""What the daemon collects for its `MoverStatus`: log records, progress and losses."""

import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone

from tierctl.engine.storage.transfer import Progress
from tierctl.policies.planning.scheduler import Scheduler
from tierctl.policies.planning.tasks import describe_failure
from tierctl.tiers import layout
from tierctl.tiers.util.log import MAX_QUEUED_RECORDS


class LogBuffer(logging.Handler):
    """Holds the mover's log records until a status takes them to the trainer."""

    def __init__(self) -> None:
        super().__init__()
        self._records: deque[tuple[int, str]] = deque(maxlen=MAX_QUEUED_RECORDS)
        self._prints_warnings = False

    def emit(self, record: logging.LogRecord) -> None:
        self._add(record.levelno, record.getMessage())

    def take(self) -> list[tuple[int, str]]:
        return [self._records.popleft() for _ in range(len(self._records))]

    def print_warnings(self) -> None:
        """Sends the warnings to stderr from now on, because the trainer may exit before it reads them."""
        self._prints_warnings = True
        for level, text in self.take():
            self._add(level, text)

    def _add(self, level: int, text: str) -> None:
        if self._prints_warnings and level >= logging.WARNING:
            with suppress(OSError):  # The reader of the trainer's stderr may have exited too.
                print(f"tierctl mover: {text}", file=sys.stderr, flush=True)
        else:
            self._records.append((level, text))


class ProgressCounter:
    """A number that grows while the mover gets work done. Bytes that are sent again do not count."""

    def __init__(self) -> None:
        self.value = 0
        self._furthest: dict[str, int] = {}
        """The most bytes that any attempt at an unfinished transfer has sent."""

    def add(self, amount: int) -> None:
        self.value += amount

    @contextmanager
    def meter(self, description: str, total: int) -> Iterator[Progress]:
        """Counts the bytes of one transfer. The mover's executor uses it as its `Meter`."""
        sent = 0

        def advance(size: int) -> None:
            nonlocal sent
            sent += size
            if sent > self._furthest.get(description, 0):
                self._furthest[description] = sent
                self.add(size)

        yield advance
        self._furthest.pop(description, None)


def describe_losses(scheduler: Scheduler) -> list[str]:
    """For a job that is closing, describes the checkpoints that cannot reach a tier because of damage.

    It covers the job's own checkpoints and the pinned ones. The plan leaves out a damaged checkpoint, so
    the scheduler's failures do not include these.
    """
    final, damaged = scheduler.request.final, scheduler.damaged
    if not (final and (damaged or scheduler.unrepaired)):
        return []
    pinned = scheduler.inventory.marks.labels
    generation = layout.parse_id(final)[1].generation
    losses = [
        f'{describe_failure(copy, damaged[copy.subject])}; run "tierctl verify --repair {copy.subject}"'
        for copy in scheduler.copies_despite_damage(datetime.now(timezone.utc))
        if copy.subject in damaged.keys() - {final}
        and (copy.subject in pinned or copy.checkpoint.position.generation == generation)
    ]
    gone = (id for id in damaged if id in pinned and not scheduler.inventory.holders(id))
    losses += [f"{id} is pinned, and its only copy was damaged: {damaged[id]}" for id in gone]
    unrepaired = (error for (_, id), error in scheduler.unrepaired.items() if id == final)
    return losses if final in damaged else [*losses, *map(str, unrepaired)]
