"""The journal, which records what was done to a run and why. It is for people: no decision depends on it."""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import datetime, timezone
from functools import partial
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field, FiniteFloat, ValidationInfo, field_validator

from tierctl.engine.storage.run import Run
from tierctl.errors import Corrupt, Error, Missing, NewerFormat, TierError
from tierctl.tiers import layout
from tierctl.tiers.format import document
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import Manifest, NonNegativeInt, Size, Time
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import for_each, spawn

ADDING_ACTIONS = ("save", "copy", "import")
"""The actions that put a copy on a tier."""
PAGE_LENGTH = 200
MAX_BACKLOG = 10_000
"""How many events may wait for a tier, a pipe or a callback."""
_MAX_DELAY = 5.0
"""For how many seconds a busy mover collects events for one write."""
_MAX_TEXT_LENGTH = 5000
"""Longer texts are truncated, so that a full page stays within the size that readers accept."""

Text = Annotated[
    str, AfterValidator(lambda text: text[:_MAX_TEXT_LENGTH].encode(errors="backslashreplace").decode())
]
"""Text of limited length, with invalid characters escaped. A file's name in it need not be valid Unicode."""


class Event(document.Model):
    """One entry of a run's journal, as `on_event` gets it and `tierctl log --json` prints it.

    Attributes:
        time: When the action ended, in UTC, by the clock of `node`.
        node: The node that recorded it.
        action: What was done or has failed, such as "save", "copy", "delete", "restore" or "preempt".
        checkpoint: The checkpoint's id, or None.
        tier: The tier that was written, or for a restore read, or None.
        reason: Why it was done, such as the keep rule that asked for a copy.
        error: Why it failed. It is None for a success.
        bytes: The size of a save or a copy, or how much a restore read.
        seconds: How long it took. For a save, the time from the call to the seal.
        stall: For how many seconds a save stalled the slowest rank.
        step: The training step, or None.
        components: For a save that has a base or separate weights, the size of each by its id.
    """

    time: Time = Field(default_factory=lambda: datetime.now(timezone.utc))
    node: str = Field(default_factory=node_name)
    action: str
    checkpoint: str | None = None
    tier: str | None = None
    reason: Text = ""
    error: Text | None = None
    bytes: Size | None = None
    seconds: FiniteFloat | None = None
    stall: FiniteFloat | None = None
    step: NonNegativeInt | None = Field(default=None, validate_default=True)
    components: dict[str, Size] | None = None

    @field_validator("step")
    @classmethod
    def _step_of_checkpoint(cls, step: int | None, info: ValidationInfo) -> int | None:
        id = info.data.get("checkpoint")
        return layout.parse_id(id)[0] if id and layout.is_id(layout.checkpoint_of(id)) else step


OnEvent = Callable[[Event], object]


def component_sizes(checkpoint: Manifest) -> dict[str, int]:
    """The uncompressed size of each of a checkpoint's components, by its id."""
    sizes = {checkpoint.base.id: checkpoint.base.bytes} if checkpoint.base else {}
    return sizes | (
        {layout.weights_id(checkpoint.id): checkpoint.weights.bytes} if checkpoint.weights else {}
    )


class _Page(document.Model):
    """The content of one file of the journal."""

    events: list[Event] = Field(fail_fast=True)


class Journal:
    """Writes this process's events in the background, to the first tier that accepts them, home first.

    Drivers cannot append, so each process rewrites its own file, called a page, until the page has
    `PAGE_LENGTH` events. It then starts a new page.
    """

    def __init__(self, run: Run) -> None:
        durable = (tier for tier in run.tiers.values() if not tier.driver.in_memory)
        self._tiers = sorted(durable, key=lambda tier: tier is not run.home)
        self.failures_only = False
        self.collects = False
        """Whether successes wait for `write_collected`, so that one write stores several."""
        self._collecting_since: float | None = None
        self.on_record: OnEvent | None = None
        """Called with each event that is recorded, also if the run has no tier that could store it."""
        self._lock = threading.Lock()
        self._events: list[Event] = []
        """The events from the start of the current page on. The first `_written` of them are stored."""
        self._written = 0
        self._name = _page_name()
        self._writer: Future[None] | None = None

    def record(self, event: Event, *, is_unique: bool = False) -> None:
        """Pass an event to `on_record`, and queue it. `failures_only` does not drop one that `is_unique`."""
        if event.error or is_unique or not self.failures_only:
            if self.on_record:
                self.on_record(event)
            self.append(event)

    def append(self, event: Event) -> None:
        """Queue an event that another process has recorded."""
        with self._lock:
            if self._tiers and len(self._events) < MAX_BACKLOG:
                self._events.append(event)
            if self.collects and not event.error:
                self._collecting_since = self._collecting_since or time.monotonic()
                return
        self._start_writing()

    def write_collected(self, *, expects_more: bool) -> None:
        """Start to write the collected events, unless more are expected and none has waited long."""
        since = self._collecting_since
        if since and not (expects_more and time.monotonic() < since + _MAX_DELAY):
            self._start_writing()

    def flush(self, timeout: float = 10) -> None:
        """Wait for the queued events to be written, for up to `timeout` seconds per attempt."""
        for _ in range(2):  # A write that was under way may have begun before a tier came back.
            if wait([self._start_writing()], timeout).not_done:
                return

    def _start_writing(self) -> Future[None]:
        with self._lock:
            self._collecting_since = None
            if self._writer:
                return self._writer
            writer = self._writer = Future()
        spawn(self._write_pending).add_done_callback(lambda _: writer.set_result(None))
        return writer

    def _write_pending(self) -> None:
        """Write pages until all events are stored. A failed write is retried at the next event or flush."""
        is_working = True
        while True:
            with self._lock:
                page = self._events[:PAGE_LENGTH]
                if len(page) == self._written or not is_working:
                    self._writer = None
                    return
            if is_working := self._store(document.encode(_Page(events=page))):
                with self._lock:
                    self._written = len(page) % PAGE_LENGTH
                    if not self._written:
                        del self._events[:PAGE_LENGTH]
                        self._name = _page_name()

    def _store(self, page: bytes) -> bool:
        for tier in sorted(self._tiers, key=lambda tier: tier.watchdog.is_stuck):
            with ignoring(TierError, doing="writing the journal"):
                tier.write(self._name, page)
                return True
        return False


def _page_name() -> str:
    return f"{layout.JOURNAL}/{datetime.now(timezone.utc):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}.json"


def read_journal(run: Run, tiers: list[str]) -> list[Event]:
    """Read all events from these tiers, oldest first."""
    pages = read_pages(run, tiers).by_name
    return sorted((event for name in sorted(pages) for event in pages[name]), key=lambda event: event.time)


class Pages(NamedTuple):
    """The pages of the journal that could be read."""

    by_name: dict[str, list[Event]]
    finished: set[str]
    """The tiers that were read to the end."""


def read_pages(
    run: Run,
    tiers: list[str],
    is_wanted: Callable[[str], bool] = lambda name: True,
    timeout: float | None = None,
) -> Pages:
    """Read the journal's pages from these tiers, newest first, for up to `timeout` seconds.

    A page may be on several tiers, since home may have been down. Pages only grow, so the longest is used.
    """
    found: dict[str, dict[str, list[Event]]] = {name: {} for name in tiers}
    readers = {name: spawn(partial(_read_tier, run.tiers[name], is_wanted, found[name])) for name in tiers}
    wait(readers.values(), timeout)
    pages = Pages({}, set())
    for tier, reader in readers.items():
        if not reader.done():
            log.warning('tier "%s" timed out before all of its journal was read', tier)
        elif reader.result():
            pages.finished.add(tier)
        for name, events in found[tier].copy().items():  # A late reader is still adding to it.
            pages.by_name[name] = max(events, pages.by_name.get(name, []), key=len)
    return pages


def _read_tier(tier: Tier, is_wanted: Callable[[str], bool], into: dict[str, list[Event]]) -> bool:
    """Read a tier's pages into `into`. Returns whether all were read."""

    def read(name: str) -> None:
        into[name] = read_page(tier, name)

    try:
        names = sorted(filter(is_wanted, page_names(tier)), reverse=True)
        for_each(read, names, min(tier.driver.parallelism, len(names)))
    except Error as error:
        log.warning("%s", error)
        return False
    return True


def page_names(tier: Tier) -> list[str]:
    return [entry.name for entry in tier.list_folder(layout.JOURNAL) if entry.name.endswith(".json")]


def read_page(
    tier: Tier, name: str, warn: Callable[[Error], None] = lambda error: log.warning("%s", error)
) -> list[Event]:
    """The events of one page. An unreadable page gives a call of `warn` and no events."""
    path = f"{layout.JOURNAL}/{name}"
    try:
        return document.decode(_Page, tier.read(path), tier.describe(path)).events
    except (Missing, Corrupt, NewerFormat) as error:
        warn(error)
        return []
