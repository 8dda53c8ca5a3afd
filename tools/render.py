"""Prints results on stdout, and notes, warnings and errors on stderr, with control characters escaped."""

import json
import logging
import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from tierctl.policies.config.schema import Policy
from tierctl.tiers.util.log import log
from tierctl.tiers.util.urls import censored


def plain(text: object) -> str:
    """Escapes control characters, so that a name cannot move the cursor or forge a line of output."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def line(text: object = "") -> None:
    print(plain(text), flush=True)


def warning(text: object) -> None:
    _to_stderr("warning", text)


def note(text: object) -> None:
    _to_stderr("note", text)


def error(text: object) -> None:
    """Prints an error. Lines after the first, such as one per mistake in a policy, are indented."""
    _to_stderr("error", *str(text).split("\n"))


def log_to_stderr(secrets: Collection[str]) -> None:
    """Prints the records of the `tierctl` logger on stderr, one line each and without `secrets`."""

    class Handler(logging.Handler):
        """Prints each record on stderr."""

        def emit(self, record: logging.LogRecord) -> None:
            _to_stderr(record.levelname.lower(), censored(record.getMessage(), secrets))

    log.addHandler(Handler())
    log.propagate = False  # A library may give the root logger a handler, which would repeat each line.


def _to_stderr(kind: str, *lines: object) -> None:
    print(f"tierctl: {kind}: " + "\n  ".join(map(plain, lines)), file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints one line per row, never wrapped or cut, so that grep works. Empty columns are left out."""
    cells = [["" if cell is None else plain(cell) for cell in row] for row in rows]
    columns = [column for column in zip(header, *cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        print("  ".join((cell or "-").ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def as_json(value: object) -> None:
    print(json_text(value))


def json_line(value: object) -> None:
    print(json_text(value, indent=None), flush=True)


def json_text(value: object, indent: int | None = 2) -> str:
    """Returns strict JSON, in which NaN and the infinities are null."""
    return json.dumps(_finite(value), indent=indent, default=datetime.isoformat)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def moment(time: datetime, policy: Policy) -> str:
    """Formats a time in the policy's time zone, which the calendar keep rules also use."""
    return f"{time.astimezone(policy.zone):%Y-%m-%d %H:%M:%S}"


def metrics(values: Mapping[str, float]) -> str:
    return " ".join(f"{name}={v}" if isinstance(v, int) else f"{name}={v:.5g}" for name, v in values.items())


def count(number: int, one: str, many: str | None = None) -> str:
    """Returns the number with its noun, as in "1 copy" or "1,200 copies"."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"
