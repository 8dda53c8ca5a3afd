"""The record of what was done to a run, and why. Nothing depends on it but people."""

import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial

from pydantic import Field

from tierctl.engine.run import Run, log
from tierctl.errors import Corrupt, Error, Missing, NewerFormat, TierError
from tierctl.tiers import document, layout
from tierctl.tiers.leases import node_name
from tierctl.tiers.manifest import Time
from tierctl.tiers.threads import pipeline, spawn
from tierctl.tiers.tier import Tier

_PAGE_LENGTH = 200


class Event(document.Model):
    time: Time = Field(default_factory=lambda: datetime.now(timezone.utc))
    node: str = Field(default_factory=node_name)
    action: str
    checkpoint: str | None = None
    tier: str | None = None
    reason: str = ""
    error: str | None = None
    bytes: int | None = None
    seconds: float | None = None


class _Page(document.Model):
    events: list[Event]


class Journal:
    """Drivers cannot append, so each process rewrites a short page of its own, in the background."""

    def __init__(self, run: Run) -> None:
        self._tiers = [
            run.home,
            *(t for t in run.tiers.values() if t is not run.home and not t.driver.in_memory),
        ]
        self._enabled = not run.home.driver.in_memory
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._written = 0
        self._name = _page_name()
        self._writer: Future[None] | None = None

    def record(self, event: Event) -> None:
        with self._lock:
            self._events += [event] if self._enabled else []
            idle, self._writer = self._writer is None, self._writer or Future()
        if idle:
            spawn(self._write_pending)

    def flush(self, patience: float = 10) -> None:
        if writer := self._writer:
            wait([writer], patience)

    def _write_pending(self) -> None:
        while True:
            with self._lock:
                page = self._events[:_PAGE_LENGTH]
                if len(page) == self._written:
                    assert self._writer
                    self._writer.set_result(None)
                    self._writer = None
                    return
            for tier in self._tiers:
                with suppress(TierError):
                    tier.write(self._name, document.encode(_Page(events=page)))
                    break
            with self._lock:
                self._written = len(page) % _PAGE_LENGTH
                if not self._written:
                    del self._events[:_PAGE_LENGTH]
                    self._name = _page_name()


def _page_name() -> str:
    return f"{layout.JOURNAL}/{datetime.now(timezone.utc):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}.json"


def read_journal(run: Run, tiers: list[str]) -> list[Event]:
    """Oldest first. A page may lie on any tier, since home may have been down."""
    pages: dict[str, list[Event]] = {}
    for name in tiers:
        try:
            for page, events in _pages(run.tiers[name]):
                pages[page] = max(events, pages.get(page, []), key=len)
        except Error as error:
            log.warning("%s", error)
    return sorted((event for events in pages.values() for event in events), key=lambda event: event.time)


def _pages(tier: Tier) -> Iterator[tuple[str, list[Event]]]:
    names = [
        f"{layout.JOURNAL}/{e.name}" for e in tier.list_folder(layout.JOURNAL) if e.name.endswith(".json")
    ]
    return zip(names, pipeline(partial(_read_page, tier), names, tier.driver.parallelism), strict=True)


def _read_page(tier: Tier, name: str) -> list[Event]:
    try:
        return document.decode(_Page, tier.read(name), tier.describe(name)).events
    except (Missing, Corrupt, NewerFormat) as error:
        log.warning("%s", error)
        return []
