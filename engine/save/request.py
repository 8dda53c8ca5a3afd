"""The validated arguments of one call of `save` or `save_dir`."""

import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from time import monotonic
from typing import Any

from tierctl.engine.save.tags import as_tags
from tierctl.errors import UsageError
from tierctl.tiers.format.manifest import Metrics
from tierctl.tiers.format.marks import check_label
from tierctl.tiers.util.sizes import parse_size


@dataclass
class SaveRequest:
    """The time and the arguments of one save. It also measures how long the save stalls training."""

    step: int
    time: datetime
    metrics: Metrics
    pin: str | None
    tags: dict[str, str] = field(default_factory=dict)
    renames: tuple[str, ...] = ()
    """As in the manifest."""
    stall_at_fence: float = 0.0
    """For how many seconds an optimizer step has waited for a lazy snapshot."""
    _called: float = field(default_factory=monotonic)
    _returned: float | None = None

    @classmethod
    def of(
        cls, step: Any, metrics: Mapping[str, Any] | None, pin: str | None, tags: Mapping[str, str] | None
    ) -> "SaveRequest":
        """Builds a request from the caller's arguments. Raises `UsageError` for an invalid one."""
        label = None if pin is None else check_label(pin)
        return cls(_as_step(step), datetime.now(timezone.utc), as_metrics(metrics), label, as_tags(tags))

    @property
    def call(self) -> str:
        """The name of this save's collectives. It has the step, so ranks that disagree get an error."""
        return f"the save of step {self.step}"

    @property
    def age(self) -> float:
        """The seconds since the call."""
        return monotonic() - self._called

    @property
    def stall(self) -> float:
        """For how many seconds the save has stalled training so far."""
        return (self._returned or monotonic()) - self._called + self.stall_at_fence

    def end_stall(self) -> None:
        self._returned = monotonic()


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


def as_metrics(metrics: Mapping[str, Any] | None) -> Metrics:
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f'metrics are a dict, like {{"loss": loss}}, not a {type(metrics).__name__}')
    numbers: Metrics = {}
    for name, value in (metrics or {}).items():
        with suppress(AttributeError, RuntimeError, ValueError):  # Not a one-element tensor.
            value = value.item()
        if not (isinstance(name, str) and name.isprintable() and isinstance(value, int | float)):
            raise UsageError(f"a metric is a printable name with one number; {name!r} is {value!r:.60}")
        numbers[name] = int(value) if isinstance(value, int) else float(value)
    return numbers
