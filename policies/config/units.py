"""Parses and formats sizes, rates, prices, counts, durations and intervals."""

import math
import re
import signal
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from tierctl.tiers.util.sizes import LARGEST, NUMBER, SIZE, quantity
from tierctl.tiers.util.sizes import parse_size as parse_size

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
_SHORTEST, _LONGEST = 1e-6, 100 * 365 * 86400

# These patterns match lower-case text. The JSON Schema reuses them, so they must be valid in JavaScript.
_DURATION_PIECE = re.compile(rf"({NUMBER})\s*({'|'.join(sorted(_SECONDS, key=len, reverse=True))})")
DURATION = re.compile(rf"(?:{_DURATION_PIECE.pattern}\s*)+")
STEPS = re.compile(rf"({NUMBER}\s*[kmb]?)\s*steps?")
COUNT = re.compile(rf"({NUMBER})\s*([kmbt]?)")
RATE = re.compile(rf"({SIZE.pattern})\s*(?:/\s*s(?:ec)?|ps)?")
PRICE = re.compile(rf"[$€£¥]?\s*({NUMBER})\s*(?:/|per)\s*([kmgtp]i?b)(?:\s*(?:[-/]|per|a)?\s*mo(?:nth)?)?")


def parse_rate(value: object) -> int:
    """Parses a rate such as 2GB/s into bytes per second."""
    match = RATE.fullmatch(quantity(value))
    if not match or re.search(r"[KMGT]b\s*/|bps", str(value)):  # Those are bits.
        raise ValueError(f'"{value}" is not a rate in bytes; write it like 2GB/s')
    return parse_size(match[1])


def parse_price(value: object) -> float:
    """Parses a price such as 23/TB into the cost of one byte for one month, in any currency."""
    if match := PRICE.fullmatch(quantity(value)):
        amount = Decimal(match[1])
        if amount and not 1 / LARGEST <= amount <= LARGEST:
            raise ValueError(f'"{value}" is out of range; a price lies between 1e-18 and 1e18')
        return float(amount / parse_size(f"1{match[2]}"))
    raise ValueError(f'"{value}" is not a price for a month; write it like 23/TB or 0.023/GB')


def spell_price(price: float) -> str:
    """Formats a price so that `parse_price` reads the same value back."""
    return f"{Decimal(repr(price)).scaleb(12):f}/TB"


def parse_count(value: object, least: int = 1) -> int:
    """Parses a whole number, such as 10_000, 1e9 or 5B."""
    match = COUNT.fullmatch(quantity(value))
    count = Decimal(match[1]) * 1000 ** (" kmbt".index(match[2] or " ")) if match else None
    if count is None or count < least or count != int(count):
        advice = "; leave out the commas" if re.search(r"[0-9],[0-9]{3}", str(value)) else ""
        raise ValueError(f'"{value}" is not a whole number of at least {least}{advice}')
    if count > LARGEST:
        raise ValueError(f'"{value}" is too large; a count is at most 1e18')
    return int(count)


def parse_number(text: str) -> int | float:
    """Parses any number, such as -3, 1.5e-4, nan or 10B. A lower-case m is refused: it could mean milli."""
    try:
        if re.fullmatch(r"\s*[+-]?[0-9_]{1,24}\s*", text):
            return int(text)
        return parse_count(text) if re.search(r"[0-9]\s*[kKMBT]\s*$", text) else float(text)
    except ValueError:
        raise ValueError(f'"{text}" is not a number; write it like 1.83, 2e-4 or 10B') from None


def parse_duration(value: object) -> float:
    """Parses a duration into seconds. Text needs a unit; an int or a float is taken as seconds."""
    if isinstance(value, timedelta):
        seconds: float = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif not DURATION.fullmatch(text := quantity(value)):
        raise ValueError(f'"{value}" is not a duration; write it with a unit, like 90s, 30m, 1.5h or 2d')
    elif re.search(r"[0-9]\s*M(?![A-Za-z])", str(value)) and not re.search(r"h.*m", text):
        # As minutes, "within: 6M" would delete half a year.
        raise ValueError(f'"{value}" could be minutes or months; write it like 30m, or 180d')
    else:
        seconds = sum(float(Decimal(n)) * _SECONDS[unit] for n, unit in _DURATION_PIECE.findall(text))
    if not _SHORTEST <= seconds <= _LONGEST:
        raise ValueError(f'"{value}" must be longer than zero, from a microsecond to 100 years')
    return float(seconds)


def parse_pause(text: str) -> float:
    """Like `parse_duration`, but also accepts zero."""
    return 0.0 if re.fullmatch(r"0+(\.0*)?\s*[a-z]*", quantity(text)) else parse_duration(text)


def parse_signal(value: object) -> str:
    """Parses a signal's name or number into its full name, such as SIGTERM."""
    name = "SIG" + quantity(value).upper().removeprefix("SIG")
    if name[3:].isdecimal():
        name = next((known.name for known in signal.Signals if known == int(name[3:])), name)
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f'"{value}" is not a signal that a program can catch; write it like SIGTERM')
    return name


class Interval(NamedTuple):
    """An interval in either steps or seconds."""

    steps: int | None = None
    seconds: float | None = None

    def __str__(self) -> str:
        return f"{self.steps} steps" if self.seconds is None else spell_duration(self.seconds)


def parse_interval(value: object) -> Interval:
    if isinstance(value, Interval):
        return value
    text = quantity(value)
    if steps := STEPS.fullmatch(text):
        return Interval(steps=parse_count(steps[1]))
    if re.fullmatch(NUMBER, text) and text.strip("0."):
        raise ValueError(f'"{value}" needs a unit; write "{value} steps", or a duration like {value}m')
    if isinstance(value, timedelta) or DURATION.fullmatch(text):
        return Interval(seconds=parse_duration(value))
    raise ValueError(f'"{value}" is not an interval; write it like 30m, 1.5h or "500 steps"')


def spell_duration(seconds: float) -> str:
    """Formats a duration exactly, so that `parse_duration` reads the same value back."""
    for unit in "dhms":
        if seconds % _SECONDS[unit] == 0:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{seconds!r}s"


def format_duration(seconds: float) -> str:
    """Formats a duration for people, rounded."""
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
