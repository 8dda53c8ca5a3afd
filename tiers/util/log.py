"""The `tierctl` logger, and helpers that log an ignored error or keep a handler from stalling a save."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress

from tierctl.tiers.util.threads import spawn

log = logging.getLogger("tierctl")

MAX_QUEUED_RECORDS = 10_000
"""The capacity of a queue of log records. When a slow reader lets it fill up, the oldest are dropped."""
_HANDLER_TIMEOUT = 1.0


@contextmanager
def ignoring(*kinds: type[Exception], doing: str) -> Iterator[None]:
    """Like `contextlib.suppress`, but logs the error at DEBUG. `doing` reads like "removing a lease"."""
    try:
        yield
    except kinds as error:
        log.debug("ignored an error while %s: %s", doing, error)


class LogRelay:
    """Logs on another thread, so that a user's handler that blocks or raises cannot stop the caller."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque(maxlen=MAX_QUEUED_RECORDS)
        self._running = threading.Lock()

    def submit(self, *calls: Callable[[], None]) -> None:
        """Run the logging calls in order. Wait briefly for them, unless earlier ones are still running."""
        if calls:
            self._calls.extend(calls)
            wait([spawn(self._run)], _HANDLER_TIMEOUT)

    def _run(self) -> None:
        while self._calls and self._running.acquire(blocking=False):
            with suppress(Exception):  # A failure of logging cannot itself be logged.
                self._calls.popleft()()
            self._running.release()
