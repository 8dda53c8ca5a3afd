"""Where times and values lie in a chart, and the round ones that get a label."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

WIDTH = 840
"""Of every plot, in the units of its SVG, which are about pixels."""

_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_TIME_STEPS = (
    *(n * unit for unit in (1, _MINUTE) for n in (1, 2, 5, 10, 15, 30)),
    *(n * _HOUR for n in (1, 2, 3, 6, 12)),
    *(n * _DAY for n in (1, 2, 7, 14, 28, 91)),
)
_MOST_TIMES = 9
_SHORTEST = 2.0
_MARGIN = 0.02
"""After the end, so that the newest copy has a length."""


class Tick(NamedTuple):
    at: float
    label: str


class TimeAxis:
    def __init__(self, start: datetime, end: datetime, zone: tzinfo) -> None:
        self._start = start.timestamp()
        self._seconds = max(_SHORTEST, end.timestamp() - self._start) * (1 + _MARGIN)
        self._zone = zone
        self.ticks = list(self._ticks())

    def x(self, time: datetime | None) -> float:
        """None is the right edge."""
        return WIDTH if time is None else min(WIDTH, max(0, self._x(time.timestamp())))

    def seconds(self, width: float) -> float:
        return self._seconds * width / WIDTH

    def _x(self, timestamp: float) -> float:
        return (timestamp - self._start) / self._seconds * WIDTH

    def _ticks(self) -> Iterator[Tick]:
        """Days go by the wall clock, and shorter steps by the time that passed."""
        least = self._seconds / _MOST_TIMES
        step = next((s for s in _TIME_STEPS if s >= least), math.ceil(least / 365 / _DAY) * 365 * _DAY)
        first = datetime.fromtimestamp(self._start, self._zone)
        midnight = first.replace(hour=0, minute=0, second=0, microsecond=0)
        passed = int((self._start - midnight.timestamp()) // step)
        for index in range(passed, passed + _MOST_TIMES + 2):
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
    """At most four, between those."""
    rough = max((high - low) / 3.5, least_step) or 1
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= rough)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
