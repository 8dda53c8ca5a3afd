"""Turns a history into SVG shapes. Shapes on the same pixels are merged, which bounds a chart's size."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from tierctl.policies.capacity.history import CopyLifetime, History, Incident, Stall
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.config.units import format_duration, format_size
from tierctl.tools.render import count, moment
from tierctl.tools.report.axes import WIDTH, Tick, TimeAxis, round_values
from tierctl.tools.report.content import Content

_MAX_SEPARATE = 200
"""If a tier has had at most this many copies, each is drawn separately, with a tooltip."""
BAR = 5
"""The width within which stalls, failures or sizes are combined into one bar."""

_COPIES_HEIGHT, _HEIGHT, _FAILURES_HEIGHT, _MARK_HEIGHT = 78, 60, 24, 10
_HEADROOM = 1.15
_TIME_UNITS = ((86_400, 600_000), (3600, 20_000), (60, 300), (1, 0))
"""The units of the stall chart's labels, as (unit, lowest axis maximum that uses it), both in seconds."""
_MAX_CAPACITY_RATIO = 5
"""A capacity above this multiple of the peak is not drawn, since it would flatten the chart."""

_Scale = Callable[[float], float]
_Sizes = list[float]


class Shape(NamedTuple):
    """An SVG path with its CSS class."""

    style: str
    path: str
    tooltip: str = ""


@dataclass
class Lane:
    """One plot along the time axis."""

    name: str
    details: list[str]
    height: int
    color: int | None = None
    """The tier's index in the policy."""
    ticks: list[Tick] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    capacity: float | None = None


def timeline(content: Content, axis: TimeAxis) -> Iterator[Lane]:
    """Yields a lane with all failures, and then one for each tier with its copies over time."""
    history, policy = content.history, content.policy
    if history.incidents:
        bars = list(_failures(history.incidents, axis, policy, _FAILURES_HEIGHT, _FAILURES_HEIGHT))
        yield Lane(count(len(history.incidents), "failure"), [], _FAILURES_HEIGHT, shapes=bars)
    steps = [stay.step for stay in history.stays] or [0]
    low, high = min(steps), max(steps)
    margin = (high - low) * 0.08 or 0.5
    y = _scale(low - margin, high + margin, _COPIES_HEIGHT)
    labelled_steps = round_values(max(0, low - margin), high + margin, 1)
    ticks = [Tick(y(step), _short(round(step))) for step in labelled_steps]
    rollbacks = "".join(
        f"M{x} 0V{_COPIES_HEIGHT}" for x in sorted({round(axis.x(t)) for t in content.rollbacks})
    )
    for color, tier in enumerate(history.tiers):
        stays = [stay for stay in history.stays if stay.tier == tier]
        incidents = (incident for incident in history.incidents if incident.tier == tier)
        has_many = len(stays) > _MAX_SEPARATE
        shapes = list(_merged_copies(stays, axis, y) if has_many else _each_copy(stays, axis, y, policy))
        shapes += _failures(incidents, axis, policy, _COPIES_HEIGHT, _MARK_HEIGHT)
        shapes += [Shape("rollback", rollbacks, "a rollback")] if rollbacks else []
        made, kept = sum(bool(stay.sealed) for stay in stays), sum(not stay.ended for stay in stays)
        yield Lane(tier, [f"{made:,} made, {kept:,} kept"], _COPIES_HEIGHT, color, ticks, shapes)


def stalls(content: Content, axis: TimeAxis) -> Lane:
    """Returns the lane with the median and the longest stall in each bar."""
    bars: dict[int, list[Stall]] = defaultdict(list)
    for stall in content.history.stalls:
        bars[_bar_of(axis, stall.time)].append(stall)
    seconds = [stall.seconds for stall in content.history.stalls]
    top = max(seconds) * _HEADROOM or 1
    y, shapes = _scale(0, top, _HEIGHT), []
    for x, own in bars.items():
        worst = max(own, key=lambda stall: stall.seconds)
        usual = median(stall.seconds for stall in own)
        tooltip = f"step {worst.step:,} at {moment(worst.time, content.policy)}: "
        tooltip += format_duration(worst.seconds) + (f", the longest of {len(own):,}" if len(own) > 1 else "")
        if worst.seconds > usual:
            shapes.append(Shape("high", _bar(x, y(worst.seconds), _HEIGHT), tooltip))
        shapes.append(Shape("low", _bar(x, y(usual), _HEIGHT), tooltip))
    unit = next(unit for unit, least in _TIME_UNITS if top >= least)
    ticks = [Tick(y(n * unit), format_duration(n * unit)) for n in round_values(0, top / unit)]
    details = [f"{format_duration(sum(seconds))} in all"]
    return Lane(count(len(seconds), "save"), details, _HEIGHT, None, ticks, shapes)


def occupancies(content: Content, axis: TimeAxis) -> list[Lane]:
    """Returns a lane for each tier with its mean and peak occupancy in each bar."""
    return [_occupancy(content, axis, tier) for tier in content.policy.tiers]


def _occupancy(content: Content, axis: TimeAxis, tier: TierPolicy) -> Lane:
    instances = content.instances(tier)
    means, peaks = _means_and_peaks(content.history, axis, tier.name, instances)
    peak, capacity = max(peaks), tier.capacity or 0
    shows_capacity = capacity and (not peak or capacity <= peak * _MAX_CAPACITY_RATIO)
    top = max(peak, capacity if shows_capacity else 0) * _HEADROOM or 1
    y = _scale(0, top, _HEIGHT)
    shares = [f"{peak / capacity:.0%} of {format_size(capacity)}"] if capacity else []
    return Lane(
        name=tier.name,
        details=[f"peak {format_size(peak)}{' a node' * (instances > 1)}", *shares],
        height=_HEIGHT,
        color=content.history.tiers.index(tier.name),
        ticks=[Tick(y(size), format_size(size)) for size in round_values(0, top - 1, 1)],
        shapes=[Shape("high", _area(map(y, peaks))), Shape("low", _area(map(y, means)))],
        capacity=y(capacity) if shows_capacity else None,
    )


def _scale(low: float, high: float, height: int) -> _Scale:
    """Returns the function that maps a value from `low` to `high` onto a y coordinate."""
    return lambda value: round(height * (high - value) / (high - low), 1)


def _short(step: int) -> str:
    return f"{step / 10**6:g}M" if step >= 10**6 and step % 10**4 == 0 else f"{step:,}"


def _each_copy(stays: list[CopyLifetime], axis: TimeAxis, y: _Scale, policy: Policy) -> Iterator[Shape]:
    for stay in sorted(stays, key=lambda stay: not stay.ended):
        until = f"to {moment(stay.ended, policy)}" if stay.ended else "on"
        yield Shape(
            ("gone" if stay.ended else "kept") + " thin" * (len(stays) > _MAX_SEPARATE // 5),
            f"M{axis.x(stay.began):.1f} {y(stay.step)}H{axis.x(stay.ended):.1f}",
            f"step {stay.step:,}, from {moment(stay.began, policy)} {until}: {stay.fate}",
        )


def _merged_copies(stays: list[CopyLifetime], axis: TimeAxis, y: _Scale) -> Iterator[Shape]:
    """Yields one shape for the deleted copies and one for the kept, joining lines that touch."""
    for style, is_kept in (("gone", False), ("kept", True)):
        own = (stay for stay in stays if (not stay.ended) == is_kept)
        lines: list[list[int]] = []
        pixels = {(round(y(s.step)), round(axis.x(s.began)), round(axis.x(s.ended))) for s in own}
        for row, left, right in sorted(pixels):
            if lines and lines[-1][0] == row and left <= lines[-1][2] + 1:
                lines[-1][2] = max(lines[-1][2], right)
            else:
                lines.append([row, left, right])
        yield Shape(style, "".join(f"M{left} {row}H{right}" for row, left, right in lines))


def _failures(
    incidents: Iterable[Incident], axis: TimeAxis, policy: Policy, floor: int, tallest: int
) -> Iterator[Shape]:
    """Yields a bar wherever there were failures. Its height shows their number."""
    bars: dict[int, list[Incident]] = defaultdict(list)
    for incident in incidents:
        bars[_bar_of(axis, incident.time)].append(incident)
    most = max(map(len, bars.values()), default=0)
    for x, own in bars.items():
        what, repeats = Counter(incident.what for incident in own).most_common(1)[0]
        times = f"{len(own):,} failures, {repeats:,} like this: " * (len(own) > 1)
        top = floor - max(4, round(tallest * len(own) / most))
        yield Shape("failure", _bar(x, top, floor), f"{moment(own[0].time, policy)}: {times}{what}")


def _bar_of(axis: TimeAxis, time: datetime) -> int:
    return min(WIDTH - BAR, int(axis.x(time) // BAR * BAR))


def _bar(x: int, top: float, floor: int) -> str:
    return f"M{x} {floor}V{min(top, floor - 1)}h{BAR - 1}V{floor}z"


def _means_and_peaks(history: History, axis: TimeAxis, tier: str, nodes: int) -> tuple[_Sizes, _Sizes]:
    """Returns the mean and the peak bytes per node, for each bar."""
    means, peaks = [0.0] * (WIDTH // BAR), [0.0] * (WIDTH // BAR)
    changes = [(axis.x(time) / BAR, size / nodes) for time, size in history.occupancy(tier)]
    for (left, size), (right, _) in pairwise([*changes, (len(means), 0)]):
        for bar in range(int(left), math.ceil(right)):
            means[bar] += size * (min(right, bar + 1) - max(left, bar))
            peaks[bar] = max(peaks[bar], size)
    return means, peaks


def _area(tops: Iterable[float]) -> str:
    runs = (f"V{top}h{len(list(bars)) * BAR}" for top, bars in groupby(tops))
    return f"M0 {_HEIGHT}{''.join(runs)}V{_HEIGHT}z"
