"""Sizes, rates, durations and counts, as people write and read them."""

import math
import re
import signal
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from tierctl.tiers.sizes import NUMBER
from tierctl.tiers.sizes import parse_size as parse_size

_DURATION_PIECE = re.compile(rf"\s*({NUMBER})\s*([a-z]+)")
_STEPS = re.compile(rf"({NUMBER}\s*[kmb]?)\s*steps?")
_PRICE = re.compile(rf"[$€£¥]?\s*({NUMBER})\s*(?:/|per)\s*([kmgtp]i?b)(?:\s*(?:[-/]|per|a)?\s*mo(?:nth)?)?")
_COUNT = re.compile(rf"({NUMBER})\s*([kmbt]?)")

_SECONDS = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}
_LONGEST = 100 * 365 * 86400


def _text(value: object) -> str:
    return "" if isinstance(value, bool) else str(value).strip().lower()


def parse_rate(value: object) -> int:
    """Bytes a second."""
    try:
        if re.search(r"[KMGT]b(/s|ps|it)", str(value)):
            raise ValueError("bits")
        return parse_size(_text(value).removesuffix("/s"))
    except ValueError:
        raise ValueError(f'"{value}" is not a rate in bytes; write it like 2GB/s') from None


def parse_price(value: object) -> float:
    """For a byte and a month, in whatever currency."""
    if match := _PRICE.fullmatch(_text(value)):
        with suppress(ValueError):
            return float(Decimal(match[1]) / parse_size(f"1{match[2]}"))
    raise ValueError(f'"{value}" is not a price for a month; write it like 23/TB or 0.023/GB')


def spell_price(price: float) -> str:
    return f"{Decimal(repr(price)).scaleb(12):f}/TB"


def parse_count(value: object) -> int:
    """A positive whole number, such as 10_000, 1e9 or 5B."""
    match = _COUNT.fullmatch(_text(value))
    count = Decimal(match[1]) * 1000 ** (" kmbt".index(match[2] or " ")) if match else Decimal(0)
    if count < 1 or count != int(count):
        raise ValueError(f'"{value}" is not a whole number of at least 1')
    return int(count)


def parse_duration(value: object) -> float:
    """Seconds. A number that is not text is taken as seconds; text needs its unit."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(value)
    else:
        if re.search(r"[0-9]\s*M\b", str(value)):  # As minutes, "within: 6M" would delete half a year.
            raise ValueError(f'"{value}" could be minutes or months; write it like 30m, or 180d')
        text = _text(value)
        pieces = _DURATION_PIECE.findall(text)
        if not pieces or _DURATION_PIECE.sub("", text) or any(unit not in _SECONDS for _, unit in pieces):
            raise ValueError(f'"{value}" is not a duration; write it with a unit, like 90s, 30m, 1.5h or 2d')
        seconds = sum(float(Decimal(number)) * _SECONDS[unit] for number, unit in pieces)
    if not 0 < seconds <= _LONGEST:
        raise ValueError(f'"{value}" must be longer than zero, and at most 100 years')
    return seconds


def parse_signal(value: object) -> str:
    """Its name, such as SIGTERM."""
    name = "SIG" + _text(value).upper().removeprefix("SIG")
    if name[3:].isdecimal():
        name = next((known.name for known in signal.Signals if known == int(name[3:])), name)
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f'"{value}" is not a signal that a program can catch; write it like SIGTERM')
    return name


class Interval(NamedTuple):
    """So many steps, or so many seconds."""

    steps: int | None = None
    seconds: float | None = None

    def __str__(self) -> str:
        return f"{self.steps} steps" if self.seconds is None else spell_duration(self.seconds)


def parse_interval(value: object) -> Interval:
    if isinstance(value, Interval):
        return value
    text = _text(value)
    if steps := _STEPS.fullmatch(text):
        return Interval(steps=parse_count(steps[1]))
    if re.fullmatch(NUMBER, text):
        raise ValueError(f'"{value}" needs a unit; write "{value} steps", or a duration like {value}m')
    try:
        return Interval(seconds=parse_duration(value))
    except ValueError:
        raise ValueError(f'"{value}" is not an interval; write it like 30m, 1.5h or "500 steps"') from None


def spell_duration(seconds: float) -> str:
    """Exactly, so that it reads back the same."""
    for unit in "dhms":
        if seconds % _SECONDS[unit] == 0:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{seconds!r}s"


def format_duration(seconds: float) -> str:
    """Roughly, for people."""
    for unit, smallest in (("d", 172800), ("h", 5400), ("min", 90)):
        if seconds >= smallest:
            return f"{seconds / _SECONDS[unit]:.1f} {unit}".replace(".0 ", " ")
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def format_rate(rate: float) -> str:
    return f"{format_size(rate)}/s"


def format_size(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    power = min(int(math.log10(size / 0.9995)) // 3, 5)
    return f"{size / 1000**power:.3g} {' kMGTP'[power]}B"
