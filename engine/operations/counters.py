"""A run's journal in brief: its totals and its recent events, brought up to date page by page."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial

from pydantic import BaseModel, ConfigDict

from tierctl.engine.operations.health import committed_on
from tierctl.engine.storage.journal import PAGE_LENGTH, Event, read_pages
from tierctl.engine.storage.run import Run
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import Time
from tierctl.tiers.util.urls import without_password

_RECENT = 64
_QUIET_AFTER = timedelta(days=1)
_QUIET_READ_EVERY = timedelta(hours=1)


class Totals(BaseModel):
    model_config = ConfigDict(defer_build=True)

    saves: int = 0
    stall: float = 0
    failed_saves: int = 0
    copies: int = 0
    bytes: int = 0
    seconds: float = 0
    errors: int = 0


class _Bookmark(document.Model):
    length: int
    last_event: Time
    read: Time

    def is_due(self, now: datetime) -> bool:
        """A full page never changes, and nothing tells whether a shorter one's process has ended."""
        is_quiet = now - self.last_event > _QUIET_AFTER
        return self.length < PAGE_LENGTH and not (is_quiet and abs(now - self.read) < _QUIET_READ_EVERY)


class Counters(document.Model):
    """A page only grows and each event is added once, so no total falls, whichever tiers are down."""

    home: str
    """Where its run lies."""
    is_complete: bool = False
    """Whether home's pages have ever been read to the end. Until then, the totals are too low."""
    totals: Mapping[str, Totals] = {}
    """By tier, with what belongs to no tier under ""."""
    recent: tuple[Event, ...] = ()
    """Oldest first: the last few of each action on each tier, and as many that failed."""
    bookmarks: Mapping[str, _Bookmark] = {}

    @classmethod
    def empty(cls, run: Run) -> "Counters":
        return cls(home=f"{without_password(run.policy.home.path)}/{run.policy.run}")

    def of(self, tier: str) -> Totals:
        return self.totals.get(tier) or Totals()

    def is_due(self, page: str, now: datetime) -> bool:
        return page not in self.bookmarks or self.bookmarks[page].is_due(now)

    def having(self, pages: Mapping[str, list[Event]], now: datetime) -> "Counters":
        bookmarks, new = dict(self.bookmarks), list[Event]()
        for name, events in pages.items():
            seen = bookmarks[name].length if name in bookmarks else 0
            if events and len(events) >= seen:
                new += events[seen:]
                bookmarks[name] = _Bookmark(length=len(events), last_event=events[-1].time, read=now)
        events = [*self.recent, *new]
        totals = _added(self.totals, new, [event for event in events if event.action == "save"])
        return self.model_copy(update={"totals": totals, "recent": _recent(events), "bookmarks": bookmarks})


def catch_up(ledger: Counters, run: Run, tiers: list[str], now: datetime, timeout: float | None) -> Counters:
    """With whatever those tiers give within `timeout`."""
    pages = read_pages(run, tiers, partial(ledger.is_due, now=now), timeout)
    is_complete = ledger.is_complete or run.home.name in pages.finished
    return ledger.having(pages.by_name, now).model_copy(update={"is_complete": is_complete})


def _added(before: Mapping[str, Totals], events: list[Event], saves: list[Event]) -> dict[str, Totals]:
    totals = defaultdict(Totals, {tier: each.model_copy() for tier, each in before.items()})
    # Of a copy to the tiers of many nodes, the journal has only the first node's share.
    sizes = {(save.checkpoint, save.node): save.bytes for save in saves if not save.error}
    for event in events:
        if event.action == "save" and not event.error:
            totals[""].saves += 1
            totals[""].stall += event.stall or 0
        elif event.action == "save" and not event.tier:
            totals[""].failed_saves += 1
        if event.tier and committed_on(event, event.tier):
            totals[event.tier].copies += 1
            totals[event.tier].bytes += sizes.get((event.checkpoint, event.node)) or event.bytes or 0
            totals[event.tier].seconds += event.seconds or 0
        elif event.tier and event.error and event.action != "drill":
            totals[event.tier].errors += 1
    return dict(totals)


def _recent(events: Iterable[Event]) -> tuple[Event, ...]:
    kinds: dict[object, deque[Event]] = defaultdict(lambda: deque(maxlen=_RECENT))
    for event in sorted(events, key=lambda event: event.time):
        kinds[event.action, event.tier, bool(event.error)].append(event)
    return tuple(sorted((event for kind in kinds.values() for event in kind), key=lambda event: event.time))
