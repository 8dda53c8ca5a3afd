"""A deadline that several waits share."""

import math
import time

from tierctl.errors import UsageError

_LONGEST_WAIT = 1e9


class Deadline:
    """The instant at which a user's `timeout` ends.

    With None there is no deadline, and each wait applies its own limit on the time without progress.
    """

    def __init__(self, timeout: float | None) -> None:
        if not (timeout is None or (isinstance(timeout, int | float) and not math.isnan(timeout))):
            raise UsageError(f"a timeout is a number of seconds, not {timeout!r:.60}")
        self._end = None if timeout is None else time.monotonic() + min(timeout, _LONGEST_WAIT)

    @property
    def left(self) -> float | None:
        """The seconds that remain, or None if there is no deadline."""
        return None if self._end is None else max(0.0, self._end - time.monotonic())
