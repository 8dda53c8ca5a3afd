"""Shows things. Reports go to stdout, and warnings and errors to stderr. Users' text stays text."""

import json
import logging
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from tierctl.policies.config.schema import Policy


def plain(text: object) -> str:
    """Without the control characters by which a name could move the cursor or forge a line."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def line(text: object = "") -> None:
    print(plain(text), flush=True)


def warning(text: object) -> None:
    print(f"tierctl: warning: {plain(text)}", file=sys.stderr, flush=True)


def note(text: object) -> None:
    print(f"tierctl: note: {plain(text)}", file=sys.stderr, flush=True)


def error(text: object) -> None:
    """The faults of a policy come one to a line; the indent shows where a message goes on."""
    lines = "\n  ".join(map(plain, str(text).split("\n")))
    print(f"tierctl: error: {lines}", file=sys.stderr, flush=True)


def show_warnings(log: logging.Logger) -> None:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warning(record.getMessage())

    log.addHandler(Handler(logging.WARNING))


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """One line a row, never wrapped or cut, for grep. A column with nothing in it is left out."""
    cells = [["" if cell is None else plain(cell) for cell in row] for row in rows]
    columns = [column for column in zip(header, *cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("  ".join((cell or "-").ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def as_json(value: object) -> None:
    print(json_text(value))


def json_text(value: object) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def strict(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(strict, value))
        if isinstance(value, datetime):
            return value.isoformat()
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(value), indent=2)


def moment(time: datetime, policy: Policy) -> str:
    """In the policy's time zone, so that it agrees with the calendar rules."""
    return f"{time.astimezone(policy.zone):%Y-%m-%d %H:%M:%S}"


def metrics(values: Mapping[str, float]) -> str:
    return " ".join(f"{name}={v}" if isinstance(v, int) else f"{name}={v:.5g}" for name, v in values.items())


def count(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
