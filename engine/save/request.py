"""What the caller of `save` says of a checkpoint, checked."""

import operator
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from tierctl.errors import UsageError
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.format.marks import check_label
from tierctl.tiers.util.sizes import parse_size


class Stall:
    """For how long a save has held up training so far."""

    def __init__(self) -> None:
        self.at_fence = 0.0
        self._began = time.monotonic()
        self._ended: float | None = None

    def end(self) -> None:
        self._ended = time.monotonic()

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._began + self.at_fence


@dataclass(frozen=True)
class SaveRequest:
    step: int
    time: datetime
    metrics: Metrics
    pin: str | None
    stall: Stall = field(default_factory=Stall)

    @classmethod
    def of(cls, step: Any, metrics: Mapping[str, Any] | None, pin: str | None) -> "SaveRequest":
        label = None if pin is None else check_label(pin)
        return cls(_as_step(step), datetime.now(timezone.utc), _as_metrics(metrics), label)

    @property
    def call(self) -> str:
        return f"the save of step {self.step}"

    @property
    def age(self) -> float:
        return max(0.0, (datetime.now(timezone.utc) - self.time).total_seconds())


def as_size(size: int | str | None) -> int | None:
    try:
        return None if size is None else parse_size(size)
    except ValueError as error:
        raise UsageError(f"size: {error}") from None


def _as_step(step: Any) -> int:
    with suppress(TypeError):
        if not isinstance(step, bool) and 0 <= operator.index(step) < 10**18:
            return operator.index(step)
    raise UsageError(f"a step is a whole number of at least 0, not {step!r:.60}")


def _as_metrics(metrics: Mapping[str, Any] | None) -> Metrics:
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f'metrics are a dict, like {{"loss": loss}}, not a {type(metrics).__name__}')
    numbers: Metrics = {}
    for name, value in (metrics or {}).items():
        with suppress(AttributeError, RuntimeError, ValueError):
            value = value.item()
        if not (isinstance(name, str) and name.isprintable() and isinstance(value, int | float)):
            raise UsageError(f"a metric is a printable name with one number; {name!r} is {value!r:.60}")
        numbers[name] = int(value) if isinstance(value, int) else float(value)
    return numbers
