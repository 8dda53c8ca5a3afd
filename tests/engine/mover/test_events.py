"""The queue between a job and its callback."""

import logging
import threading

import pytest

from support.waiting import wait_for
from tierctl.engine.mover import events
from tierctl.engine.mover.events import EventQueue
from tierctl.engine.storage.journal import MAX_BACKLOG, Event


def put(queue, steps):
    for step in steps:
        queue.put(Event(action="save", step=step))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_full_backlog_drops_the_oldest_and_warns(caplog):
    seen, release = [], threading.Event()
    queue = EventQueue(lambda event: (seen.append(event.step), release.wait()))
    put(queue, [0])
    wait_for(lambda: seen)
    put(queue, range(1, MAX_BACKLOG + 6))
    wait_for(lambda: warnings_in(caplog))
    release.set()
    wait_for(lambda: len(seen) > 1)
    queue.close(60)
    assert seen == [0, *range(6, MAX_BACKLOG + 6)]
    behind, missed = warnings_in(caplog)
    assert "10000 events behind" in behind and "too slow for 5 of the events" in missed


@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt])
def test_a_failing_callback_gets_every_event_and_few_warnings(caplog, kind):
    seen = []

    def fail(event):
        seen.append(event.step)
        raise kind("the tracker is down")

    queue = EventQueue(fail)
    put(queue, range(150))
    queue.close(60)
    assert seen == list(range(150))
    assert [text.rpartition("failure ")[2] for text in warnings_in(caplog)] == ["1)", "10)", "100)"]
    assert "the tracker is down" in caplog.text


@pytest.mark.parametrize(("hung_after", "timeout"), [(0.05, 1e6), (1e6, 0.05)])
def test_close_gives_up_and_no_call_begins_afterwards(caplog, monkeypatch, hung_after, timeout):
    monkeypatch.setattr(events, "HUNG_AFTER", hung_after)
    threads, release = [], threading.Event()
    queue = EventQueue(lambda event: (threads.append(threading.current_thread()), release.wait()))
    put(queue, range(3))
    wait_for(lambda: threads)
    queue.close(timeout)
    put(queue, [3])
    release.set()
    threads[0].join()
    assert len(threads) == 1
    wait_for(lambda: "too slow for 3 of the events" in caplog.text)
