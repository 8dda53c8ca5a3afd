"""Sorts a history into the rows of the page's tables, the most telling first."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from tierctl.policies.capacity.history import History, Incident, Stay
from tierctl.policies.config.schema import TierPolicy
from tierctl.tiers.layout import parse_id
from tierctl.tools.report.sheet import Checkpoint, Place, Sheet

_PARTICULARS = re.compile(r"step-\S+|tierctl-\w+|\d+")
"""What differs between two messages of one trouble."""


class TierRow(NamedTuple):
    tier: TierPolicy
    place: Place
    copies: int
    bytes: float
    """Of one node on a node's tier."""
    newest: int | None


class Kept(NamedTuple):
    checkpoint: Checkpoint
    copies: list[Stay]


class Gone(NamedTuple):
    """All copies that left one tier for one reason."""

    tier: str
    reason: str
    copies: int
    bytes: int
    last: datetime


class Trouble(NamedTuple):
    """Failures that are alike."""

    times: int
    first: datetime
    last: Incident


def tiers(sheet: Sheet) -> Iterator[TierRow]:
    for tier in sheet.policy.tiers:
        own = [stay for stay in sheet.history.stays if stay.tier == tier.name and not stay.ended]
        live = (stay for stay in own if sheet.checkpoints[stay.checkpoint].is_live)
        newest = max(live, key=lambda stay: parse_id(stay.checkpoint)[1], default=None)
        size = sum(stay.bytes for stay in own) / sheet.units(tier)
        yield TierRow(tier, sheet.places[tier.name], len(own), size, newest.step if newest else None)


def kept(sheet: Sheet) -> list[Kept]:
    """The newest, then those with a pin, then the others from new to old."""
    copies: dict[str, list[Stay]] = defaultdict(list)
    for stay in sheet.history.stays:
        if not stay.ended:
            copies[stay.checkpoint].append(stay)
    rows = [
        Kept(sheet.checkpoints[id], sorted(own, key=lambda stay: sheet.history.tiers.index(stay.tier)))
        for id, own in sorted(copies.items(), key=lambda item: parse_id(item[0])[1], reverse=True)
    ]
    return rows[:1] + sorted(rows[1:], key=lambda row: not row.checkpoint.pins)


def deleted(history: History) -> list[Stay]:
    """The last to go first."""
    gone = (stay for stay in history.stays if stay.ended)
    return sorted(gone, key=lambda stay: stay.ended or history.end, reverse=True)


def reasons(history: History) -> list[Gone]:
    groups: dict[tuple[str, str], list[Stay]] = defaultdict(list)
    for stay in deleted(history):
        groups[stay.tier, stay.fate].append(stay)
    rows = (
        Gone(*key, len(own), sum(stay.bytes for stay in own), own[0].ended or history.end)
        for key, own in groups.items()
    )
    return sorted(rows, key=lambda row: (history.tiers.index(row.tier), -row.copies))


def troubles(history: History) -> list[Trouble]:
    """The most recent first."""
    groups: dict[tuple[str | None, str], list[Incident]] = defaultdict(list)
    for incident in history.incidents:
        groups[incident.tier, _PARTICULARS.sub("", incident.what)].append(incident)
    rows = (Trouble(len(own), own[0].time, own[-1]) for own in groups.values())
    return sorted(rows, key=lambda row: row.last.time, reverse=True)
