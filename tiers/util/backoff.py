"""Exponential backoff, for retries and for polling."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple


class Backoff(NamedTuple):
    """Delays in seconds that start at `first` and double, up to `longest`."""

    first: float
    longest: float

    def delay(self, attempt: int) -> float:
        """The delay after that attempt, counted from 0."""
        return min(self.first * 2.0 ** min(attempt, 64), self.longest)

    def delays(self) -> Iterator[float]:
        return map(self.delay, itertools.count())
