"""Follows a run's journal while other processes write it."""

import heapq
import queue
import threading
import time
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tierctl.engine.storage.journal import PAGE_LENGTH, Event, page_names, read_page
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.errors import Error, Missing
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import for_each, spawn

REREADS = 8
"""How many of the pages that it has read before one poll of a tier reads again."""
_INTERVAL = 1.0
_FALLBACK_INTERVAL = 10.0
"""For a shared tier other than home. It gets pages only during an outage, and its requests may be billed."""
_TICK = 0.2

_Pages = dict[str, list[Event]]


def follow_journal(run: Run) -> Generator[list[Event], None, None]:
    """Yields the events that are stored, and then, several times a second, the new ones or an empty list.

    Each event comes once, and each list is in order of time. Every tier is polled on a thread of its own, so
    one that hangs delays no other. Closing the iterator ends the threads.
    """
    polled, stop = queue.SimpleQueue[_Pages](), threading.Event()
    pollers = [TierPoller(tier) for tier in run.tiers.values() if not tier.driver.in_memory]
    threads: list[Future[None]] = []
    yielded: dict[str, int] = {}
    try:
        for poller in pollers:
            is_fallback = not (poller.tier is run.home or poller.tier.driver.per_node)
            interval = _FALLBACK_INTERVAL if is_fallback else _INTERVAL
            threads.append(spawn(partial(poller.run, polled, interval, stop)))
        deadline = Deadline(LISTING_TIMEOUT)
        for poller in pollers:  # A tier that answers gets all the time that its journal takes to read.
            if poller.has_answered.wait(deadline.left):
                poller.has_polled.wait()
        while True:
            for thread in filter(Future.done, threads):
                thread.result()
            yield _new_events(polled, yielded)
            time.sleep(_TICK)
    finally:
        stop.set()


def _new_events(polled: queue.SimpleQueue[_Pages], yielded: dict[str, int]) -> list[Event]:
    """Takes the events past each page's count in `yielded`. A page only grows, on whichever tier it is."""
    new = []
    with suppress(queue.Empty):
        while True:
            for name, events in sorted(polled.get_nowait().items()):
                count = yielded.get(name, 0)
                new += events[count:]
                yielded[name] = max(count, len(events))
    return sorted(new, key=lambda event: event.time)


class _OpenPage(NamedTuple):
    """A page that is not full, and so may still grow. The times are monotonic."""

    length: int
    grew_at: float
    read_at: float
    has_saves: bool

    def urgency(self, now: float) -> float:
        """The time since the last read, as a share of the time since the last event."""
        return (now - self.read_at) / max(now - self.grew_at, _INTERVAL)


class TierPoller:
    """Reads what is new in one tier's journal.

    Nothing shows that a page's process has ended, so a long run has many pages that could still grow. A poll
    is therefore one listing, a read of each new page, and at most `REREADS` reads of the others. The newest
    job's page is always among those. Any other is read the less often, the longer it has been idle.
    """

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.has_answered = threading.Event()
        self.has_polled = threading.Event()
        self._open: dict[str, _OpenPage] = {}
        self._full: set[str] = set()
        self._unreadable: set[str] = set()
        self._is_down = False

    def run(self, polled: queue.SimpleQueue[_Pages], interval: float, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                if not self.tier.watchdog.is_stuck:  # Each further call would leave another thread behind.
                    polled.put(self.poll())
            finally:
                self.has_answered.set()
                self.has_polled.set()
            stop.wait(interval)

    def poll(self) -> _Pages:
        """Returns the pages that have grown. An outage is logged once, and gives what was read before it."""
        grown: _Pages = {}
        try:
            listed = set(page_names(self.tier))
            self.has_answered.set()
            names = self._to_read(listed, time.monotonic())
            for_each(partial(self._read, grown), names, min(self.tier.driver.parallelism, len(names)))
        except Error as error:
            if not self._is_down:
                log.warning("%s; its events will follow when it is back", error)
            self._is_down = True
        else:
            self._is_down = False
        return grown

    def _to_read(self, listed: set[str], now: float) -> list[str]:
        known = {name: page for name, page in self._open.items() if name in listed}
        of_jobs = (name for name, page in known.items() if page.has_saves)
        newest = max(of_jobs, key=lambda name: known[name].grew_at, default=None)
        due = heapq.nlargest(REREADS, known, key=lambda name: (name == newest, known[name].urgency(now)))
        return [*(listed - known.keys() - self._full), *due]

    def _read(self, grown: _Pages, name: str) -> None:
        events = read_page(self.tier, name, partial(self._warn_once, name))
        now, page = time.monotonic(), self._open.get(name)
        if not page or len(events) > page.length:
            idle = max(0.0, time.time() - events[-1].time.timestamp()) if events and not page else 0.0
            page = _OpenPage(len(events), now - idle, now, any(event.action == "save" for event in events))
            grown[name] = events
        self._open[name] = page._replace(read_at=now)
        if page.length >= PAGE_LENGTH:
            self._full.add(name)
            del self._open[name]

    def _warn_once(self, name: str, error: Error) -> None:
        """Warns of a damaged page. One that is missing after a listing is being replaced, as on NFS."""
        if name in self._unreadable or isinstance(error, Missing):
            log.debug("%s", error)
        else:
            self._unreadable.add(name)
            log.warning("%s", error)
