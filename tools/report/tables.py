"""Turns a history into the rows of the page's tables, with the most useful rows first."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from tierctl.policies.capacity.history import CopyLifetime, History, Incident
from tierctl.policies.config.schema import TierPolicy
from tierctl.tiers.layout import checkpoint_of, parse_id
from tierctl.tools.report.content import Checkpoint, Content, TierState

_VARIABLE_PARTS = re.compile(r"step-\S+|tierctl-\w+|\d+")
"""Matches the ids, names and numbers that differ between two messages about the same kind of failure."""


class TierRow(NamedTuple):
    """One row of the table of tiers."""

    tier: TierPolicy
    status: TierState
    copies: int
    bytes: float
    """For a per-node tier, the bytes on one node."""
    newest: int | None


class Kept(NamedTuple):
    """A checkpoint with the copies that it still has."""

    checkpoint: Checkpoint
    copies: list[CopyLifetime]


class Deleted(NamedTuple):
    """All copies that were deleted from one tier for one reason."""

    tier: str
    reason: str
    copies: int
    bytes: int
    last: datetime


class FailureGroup(NamedTuple):
    """Failures of the same kind on the same tier."""

    times: int
    first: datetime
    last: Incident


def tiers(content: Content) -> Iterator[TierRow]:
    for tier in content.policy.tiers:
        own = [stay for stay in content.history.stays if stay.tier == tier.name and not stay.ended]
        live = (stay for stay in own if content.checkpoints[checkpoint_of(stay.checkpoint)].is_live)
        newest = max(live, key=lambda stay: parse_id(stay.checkpoint)[1], default=None)
        size = content.history.left(tier.name) / content.instances(tier)
        yield TierRow(tier, content.tiers[tier.name], len(own), size, newest.step if newest else None)


def kept(content: Content) -> list[Kept]:
    """Returns the newest checkpoint, then the pinned ones, then the others from new to old."""
    copies: dict[str, list[CopyLifetime]] = defaultdict(list)
    for stay in content.history.stays:
        if not stay.ended:
            copies[checkpoint_of(stay.checkpoint)].append(stay)
    rows = [
        Kept(content.checkpoints[id], sorted(own, key=lambda stay: content.history.tiers.index(stay.tier)))
        for id, own in sorted(copies.items(), key=lambda item: parse_id(item[0])[1], reverse=True)
    ]
    return rows[:1] + sorted(rows[1:], key=lambda row: not row.checkpoint.pins)


def deleted(history: History) -> list[CopyLifetime]:
    """Returns the deleted copies, the most recently deleted first."""
    gone = (stay for stay in history.stays if stay.ended)
    return sorted(gone, key=lambda stay: stay.ended or history.end, reverse=True)


def reasons(history: History) -> list[Deleted]:
    """Groups the deleted copies by tier and reason."""
    groups: dict[tuple[str, str], list[CopyLifetime]] = defaultdict(list)
    for stay in deleted(history):
        groups[stay.tier, stay.fate].append(stay)
    rows = (
        Deleted(*key, len(own), sum(map(_own_bytes, own)), own[0].ended or history.end)
        for key, own in groups.items()
    )
    return sorted(rows, key=lambda row: (history.tiers.index(row.tier), -row.copies))


def _own_bytes(stay: CopyLifetime) -> int:
    """What deleting the copy frees at once. Its components stay, or are deleted later."""
    return stay.folders[stay.checkpoint]


def failures(history: History) -> list[FailureGroup]:
    """Groups the failures, with the most recent group first."""
    groups: dict[tuple[str | None, str], list[Incident]] = defaultdict(list)
    for incident in history.incidents:
        groups[incident.tier, _VARIABLE_PARTS.sub("", incident.what)].append(incident)
    rows = (FailureGroup(len(own), own[0].time, own[-1]) for own in groups.values())
    return sorted(rows, key=lambda row: row.last.time, reverse=True)
