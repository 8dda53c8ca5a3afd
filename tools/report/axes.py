"""Maps times to positions in a chart, and chooses round times and values for the labels."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

WIDTH = 840
"""The width of every plot, in SVG units, which are about pixels."""

_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_TIME_STEPS = (
    *(n * unit for unit in (1, _MINUTE) for n in (1, 2, 5, 10, 15, 30)),
    *(n * _HOUR for n in (1, 2, 3, 6, 12)),
    *(n * _DAY for n in (1, 2, 7, 14, 28, 91)),
)
_MAX_TICKS = 9
_MIN_SECONDS = 2.0
_MARGIN = 0.02
"""The fraction by which the axis extends past the end, so that the newest copy's line has a length."""


class Tick(NamedTuple):
    """A label at a position on an axis."""

    at: float
    label: str


class TimeAxis:
    """The horizontal axis that all charts of a run share."""

    def __init__(self, start: datetime, end: datetime, zone: tzinfo) -> None:
        self._start = start.timestamp()
        self._seconds = max(_MIN_SECONDS, end.timestamp() - self._start) * (1 + _MARGIN)
        self._zone = zone
        self.ticks = list(self._ticks())

    def x(self, time: datetime | None) -> float:
        """Returns the position of a time, or the right edge for None."""
        return WIDTH if time is None else min(WIDTH, max(0, self._x(time.timestamp())))

    def seconds(self, width: float) -> float:
        """Returns the time that this width covers."""
        return self._seconds * width / WIDTH

    def _x(self, timestamp: float) -> float:
        return (timestamp - self._start) / self._seconds * WIDTH

    def _ticks(self) -> Iterator[Tick]:
        """Yields the ticks. Steps of a day or more follow the wall clock; shorter ones use elapsed time."""
        least = self._seconds / _MAX_TICKS
        step = next((s for s in _TIME_STEPS if s >= least), math.ceil(least / 365 / _DAY) * 365 * _DAY)
        first = datetime.fromtimestamp(self._start, self._zone)
        midnight = first.replace(hour=0, minute=0, second=0, microsecond=0)
        passed = int((self._start - midnight.timestamp()) // step)
        for index in range(passed, passed + _MAX_TICKS + 2):
            if step >= _DAY:
                time = midnight + timedelta(seconds=index * step)
            else:
                time = datetime.fromtimestamp(midnight.timestamp() + index * step, self._zone)
            if 0 <= (x := self._x(time.timestamp())) <= WIDTH:
                yield Tick(round(x, 1), _time_label(time, step))


def _time_label(time: datetime, step: int) -> str:
    if step < _MINUTE:
        return f"{time:%H:%M:%S}"
    if step < _DAY and (time.hour or time.minute):
        return f"{time:%H:%M}"
    return f"{time:%b} {time.day}" if step <= 28 * _DAY else f"{time:%Y-%m-%d}"


def round_values(low: float, high: float, least_step: float = 0) -> list[float]:
    """Returns at most four round values from `low` to `high`."""
    rough = max((high - low) / 3.5, least_step) or 1
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= rough)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
