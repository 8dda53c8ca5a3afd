"""Passes a job's events to its `on_event` callback, and the other nodes' events to rank 0."""

import inspect
import logging
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial

from tierctl.engine.distributed.rpc import Client
from tierctl.engine.storage.journal import MAX_BACKLOG, Event, OnEvent
from tierctl.errors import Error, UsageError
from tierctl.tiers.util.log import LogRelay, ignoring, log
from tierctl.tiers.util.threads import spawn

HUNG_AFTER = 3.0
"""After how many seconds in one call a callback is no longer waited for."""


def check_callback(on_event: OnEvent | None) -> None:
    """Raises UsageError unless `on_event` is None, or a function that does its work when it is called."""
    if on_event is None:
        return
    if not callable(on_event):
        raise UsageError(f"on_event is a function that takes an event, not a {type(on_event).__name__}")
    for function in (on_event, type(on_event).__call__):
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("on_event is never awaited, so it cannot be async; pass a plain function")
        if inspect.isgeneratorfunction(function):
            raise UsageError("on_event is never iterated, so it cannot yield; pass a plain function")


class EventQueue:
    """Calls a callback with each event, in order, on one thread of its own. Without one, it does nothing.

    It does not share a `LogRelay`, since a callback that hangs must not stop the log.
    """

    def __init__(self, callback: OnEvent | None, name: str = "on_event") -> None:
        """`name` stands for the callback in warnings."""
        self._name = name
        self._events: deque[Event] = deque(maxlen=MAX_BACKLOG)
        self._changed = threading.Condition()
        self._is_open = callback is not None
        self._called_at: float | None = None
        """When the running call began, or None between calls."""
        self._dropped = self._failures = 0
        if callback is not None:
            threading.Thread(target=self._run, args=(callback,), name="tierctl-events", daemon=True).start()

    def put(self, event: Event) -> None:
        """Queues an event and returns at once. A full queue drops its oldest event."""
        with self._changed:
            if not self._is_open:
                return
            if len(self._events) == MAX_BACKLOG:
                self._dropped += 1
                if self._dropped == 1:
                    text = "%s is %d events behind, so the oldest are dropped"
                    spawn(partial(log.warning, text, self._name, MAX_BACKLOG))
            self._events.append(event)
            self._changed.notify_all()

    def flush(self, timeout: float) -> None:
        """Waits until the callback has returned from every event, or hangs, or `timeout` has passed."""
        end = time.monotonic() + timeout
        with self._changed:
            while self._events or self._called_at is not None:
                now = time.monotonic()
                if (left := min(end, (self._called_at or now) + HUNG_AFTER) - now) <= 0:
                    return
                self._changed.wait(left)

    def close(self, timeout: float) -> None:
        """Flushes, and drops the events that are left. No call begins afterwards."""
        try:
            self.flush(timeout)
        finally:
            with self._changed:
                missed = self._dropped + len(self._events) + (self._called_at is not None)
                self._is_open = False
                self._events.clear()
                self._changed.notify_all()
        if missed:
            text = '%s was too slow for %d of the events; "tierctl log" shows the journal'
            LogRelay().submit(partial(log.warning, text, self._name, missed))

    def _run(self, callback: OnEvent) -> None:
        while event := self._next():
            try:
                callback(event)
            except BaseException:  # SystemExit would end this thread without a word.
                self._log_failure(event)

    def _next(self) -> Event | None:
        """Ends the previous call, and waits for an event. Returns None after `close`."""
        with self._changed:
            self._called_at = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._events or not self._is_open)
            if not self._is_open:
                return None
            self._called_at = time.monotonic()
            return self._events.popleft()

    def _log_failure(self, event: Event) -> None:
        """Logs the exception that is being handled. The 1st, 10th, 100th and so on are warnings."""
        self._failures += 1
        level = logging.WARNING if str(self._failures).rstrip("0") == "1" else logging.DEBUG
        text = '%s raised an exception at a "%s" event, and is still called (failure %d)'
        with suppress(Exception):  # A failure of logging cannot itself be logged.
            log.log(level, text, self._name, event.action, self._failures, exc_info=True)


def forwarder(first_node: Client) -> EventQueue:
    """Returns a queue that sends each event to `receive` on rank 0."""

    def forward(event: Event) -> None:
        with ignoring(Error, doing="sending an event to rank 0"):
            first_node.call("event", event.model_dump(mode="json"))
            first_node.close()  # An idle connection would hold a thread of rank 0.

    return EventQueue(forward, "rank 0")


def receive(events: EventQueue, data: object) -> None:
    """Queues an event that another node's `forwarder` has sent."""
    events.put(Event.model_validate(data))
