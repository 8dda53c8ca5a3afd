"""A summary of a run's journal, with totals and recent events, that is updated page by page."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from pydantic import BaseModel, ConfigDict

from tierctl.engine.operations.health import is_new_copy
from tierctl.engine.storage.journal import PAGE_LENGTH, Event, read_pages
from tierctl.engine.storage.run import Run
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import Time
from tierctl.tiers.util.urls import without_password

_RECENT_EVENTS = 64
_IDLE_AFTER = timedelta(days=1)
_IDLE_READ_INTERVAL = timedelta(hours=1)


class Totals(BaseModel):
    """The sums over the events of one tier, or of the run as a whole."""

    model_config = ConfigDict(defer_build=True)

    saves: int = 0
    stall: float = 0
    failed_saves: int = 0
    copies: int = 0
    bytes: int = 0
    seconds: float = 0
    errors: int = 0


class _Bookmark(document.Model):
    """How far one page of the journal has been counted, and when it was read."""

    length: int
    last_event: Time
    read: Time

    def is_due(self, now: datetime) -> bool:
        """Whether to read the page again.

        A full page never changes. A shorter one may still grow, since its process may still be running. If
        it has had no event for a day, it is read only once an hour.
        """
        is_idle = now - self.last_event > _IDLE_AFTER
        return self.length < PAGE_LENGTH and not (is_idle and abs(now - self.read) < _IDLE_READ_INTERVAL)


class Counters(document.Model):
    """The summary of a journal.

    A page only grows and each event is counted once, so no total ever falls, whichever tiers are down.
    """

    home: str
    """The run's folder on its home tier, which identifies the run."""
    is_complete: bool = False
    """Whether the home tier's pages have ever all been read. Until then, the totals are too low."""
    totals: Mapping[str, Totals] = {}
    """By tier. The key "" has the totals of the saves."""
    recent: tuple[Event, ...] = ()
    """The last successes and the last failures of each action on each tier, oldest first."""
    bookmarks: Mapping[str, _Bookmark] = {}

    @classmethod
    def empty(cls, run: Run) -> "Counters":
        return cls(home=f"{without_password(run.policy.home.path)}/{run.policy.run}")

    def of(self, tier: str) -> Totals:
        return self.totals.get(tier) or Totals()

    def updated(self, run: Run, tiers: list[str], now: datetime, timeout: float | None) -> "Counters":
        """Returns these counters plus the new events that can be read from `tiers` within `timeout`."""
        bookmarks, new = dict(self.bookmarks), list[Event]()
        known = self.bookmarks
        pages = read_pages(run, tiers, lambda page: page not in known or known[page].is_due(now), timeout)
        for name, events in pages.by_name.items():
            counted = known[name].length if name in known else 0
            if events and len(events) >= counted:
                new += events[counted:]
                bookmarks[name] = _Bookmark(length=len(events), last_event=events[-1].time, read=now)
        events = [*self.recent, *new]
        changed = {
            "totals": _added(self.totals, new, events),
            "recent": _recent(events),
            "bookmarks": bookmarks,
        }
        is_complete = self.is_complete or run.home.name in pages.finished
        return self.model_copy(update={**changed, "is_complete": is_complete})


def _added(before: Mapping[str, Totals], events: list[Event], known: list[Event]) -> dict[str, Totals]:
    """Adds `events` to the totals. The sizes of checkpoints are looked up in the `known` events."""
    totals = defaultdict(Totals, {tier: each.model_copy() for tier, each in before.items()})
    # For a copy to a tier of many nodes, the journal has only the first node's share; a save has the total.
    # With components, only the event of a copy says how much the tier lacked.
    saves = (e for e in known if e.action == "save" and not (e.error or e.components))
    sizes = {(e.checkpoint, e.node): e.bytes for e in saves}
    for event in events:
        if event.action == "save" and not event.error:
            totals[""].saves += 1
            totals[""].stall += event.stall or 0
        elif event.action == "save" and not event.tier:
            totals[""].failed_saves += 1
        if event.tier and is_new_copy(event, event.tier):
            totals[event.tier].copies += 1
            totals[event.tier].bytes += sizes.get((event.checkpoint, event.node)) or event.bytes or 0
            totals[event.tier].seconds += event.seconds or 0
        elif event.tier and event.error and event.action != "drill":
            totals[event.tier].errors += 1
    return dict(totals)


def _recent(events: Iterable[Event]) -> tuple[Event, ...]:
    kinds: dict[object, deque[Event]] = defaultdict(lambda: deque(maxlen=_RECENT_EVENTS))
    for event in sorted(events, key=lambda event: event.time):
        kinds[event.action, event.tier, bool(event.error)].append(event)
    return tuple(sorted((event for kind in kinds.values() for event in kind), key=lambda event: event.time))
