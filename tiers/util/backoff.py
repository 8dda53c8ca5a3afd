"""Exponential backoff, for retries and for polling."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple


class Backoff(NamedTuple):
    """Delays in seconds that start at `first` and grow by `factor`, up to `longest`."""

    first: float
    longest: float
    factor: float = 2.0

    def delay(self, attempt: int) -> float:
        """The delay after attempt number `attempt`. The first attempt is 0."""
        return min(self.first * self.factor ** min(attempt, 64), self.longest)

    def delays(self) -> Iterator[float]:
        return map(self.delay, itertools.count())
