"""The keep rules `hourly`, `daily`, `weekly` and `monthly`."""

from collections.abc import Callable, Iterator
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import ClassVar

from tierctl.policies.config.fields import Count
from tierctl.policies.config.keep_rules.rule import Estimate, KeepCandidates, KeepRule, Pick, SaveRates

_DAY = 86_400.0
_DESCRIPTION = "Keeps one checkpoint for each of the last N {} that have any."


class _Calendar(KeepRule[int]):
    """Keeps one checkpoint of each of the latest periods that have any.

    If the tier already has a live copy from a period, it takes no other checkpoint from that period.
    """

    setting = Count | None
    seconds: ClassVar[float]
    """The average length of a period."""
    label: ClassVar[str]
    """The strftime format that names a period."""
    period_of: Callable[[datetime], int]
    """Numbers the period of a local time."""

    def pick(self, candidates: KeepCandidates) -> Iterator[Pick]:
        periods = map(self.period_of, candidates.local_times)
        chosen = dict(zip(periods, candidates.by_preference, strict=True))
        for period in sorted(chosen)[-self.value :]:
            yield chosen[period], _reason(self.key, self.label, chosen[period].time, candidates.zone)

    def estimate(self, rates: SaveRates) -> Iterator[Estimate]:
        yield Estimate("periodic", self.value, max(self.seconds, rates.between_offers))


@lru_cache(4096)
def _reason(key: str, label: str, time: datetime, zone: tzinfo) -> str:
    return f"{key} {time.astimezone(zone).strftime(label)}"


class Hourly(_Calendar):
    """Keeps one checkpoint an hour. The hour that repeats when the clocks go back counts as two."""

    key = "hourly"
    description = _DESCRIPTION.format("hours")
    seconds = 3600.0
    label = "%Y-%m-%d %H:00 %Z"
    period_of = staticmethod(lambda time: int(time.timestamp()) - 60 * time.minute - time.second)


class Daily(_Calendar):
    """Keeps one checkpoint a day."""

    key = "daily"
    description = _DESCRIPTION.format("days")
    seconds = _DAY
    label = "%Y-%m-%d"
    period_of = staticmethod(datetime.toordinal)


class Weekly(_Calendar):
    """Keeps one checkpoint a week. Weeks begin on Monday."""

    key = "weekly"
    description = _DESCRIPTION.format("weeks")
    seconds = 7 * _DAY
    label = "%G-W%V"
    period_of = staticmethod(lambda time: time.toordinal() - time.weekday())


class Monthly(_Calendar):
    """Keeps one checkpoint a calendar month."""

    key = "monthly"
    description = _DESCRIPTION.format("months")
    seconds = 30.44 * _DAY
    label = "%Y-%m"
    period_of = staticmethod(lambda time: 12 * time.year + time.month)
