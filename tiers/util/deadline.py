"""One `timeout` over several waits."""

import math
import time

from tierctl.errors import UsageError

_LONGEST_WAIT = 1e9


class Deadline:
    """Without a timeout, each wait has its own limit on a lack of progress."""

    def __init__(self, timeout: float | None) -> None:
        if not (timeout is None or (isinstance(timeout, int | float) and not math.isnan(timeout))):
            raise UsageError(f"a timeout is a number of seconds, not {timeout!r:.60}")
        self._end = None if timeout is None else time.monotonic() + min(timeout, _LONGEST_WAIT)

    @property
    def left(self) -> float | None:
        return None if self._end is None else max(0.0, self._end - time.monotonic())
