"""A follower yields each event once, at a cost that does not grow with the journal."""

from contextlib import closing
from datetime import datetime, timedelta, timezone

import pytest

from support.waiting import wait_for
from tierctl.engine.storage import journal_follower
from tierctl.engine.storage.journal import PAGE_LENGTH, Event, Journal
from tierctl.engine.storage.journal_follower import REREADS, TierPoller, follow_journal
from tierctl.engine.storage.locate import open_run


@pytest.fixture(autouse=True)
def _fast_polls(monkeypatch):
    for name in ("_INTERVAL", "_TICK"):
        monkeypatch.setattr(journal_follower, name, 0.01)


def write(journal, steps, action="copy", hours_ago=0):
    time = datetime.now(timezone.utc) - timedelta(hours=hours_ago)
    for step in steps:
        journal.record(Event(action=action, step=step, time=time))
    journal.flush(60)
    return journal


def read(batches, count):
    steps = []
    wait_for(lambda: steps.extend(event.step for event in next(batches)) or len(steps) >= count)
    return steps


def test_each_event_comes_once_across_pages_tiers_and_an_outage(site, caplog):
    policy = site.policy(host={}, nvme={}, lustre={"faulty": True})
    journal = Journal(open_run(policy))
    with closing(follow_journal(open_run(policy))) as batches:
        assert next(batches) == []
        write(journal, range(150))
        assert read(batches, 150) == list(range(150))
        with site.fault("lustre", "Unreachable", "list") as outage, site.fault("lustre", "Full", "write"):
            write(journal, range(150, 250))
            assert sorted(read(batches, 100)) == list(range(150, 250))
            wait_for(lambda: len(outage.calls) > 3)
        write(journal, range(250, 450))
        assert sorted(read(batches, 200)) == list(range(250, 450))
        listed = site.fault("lustre", "note", "list")
        wait_for(lambda: len(listed.calls) > 2)
        assert next(batches) == []
    assert caplog.text.count("injected Unreachable") == 1


def test_a_hung_tier_delays_no_other_and_catches_up(site, monkeypatch):
    monkeypatch.setattr(journal_follower, "LISTING_TIMEOUT", 0.1)
    policy = site.policy(nvme={"faulty": True}, lustre={"faulty": True})
    with site.fault("lustre", "Full", "write"):
        write(Journal(open_run(policy)), [1])
    write(Journal(open_run(policy)), [2])
    with closing(follow_journal(open_run(policy))) as batches:
        with site.fault("nvme", "hang"):
            assert read(batches, 1) == [2]
        assert read(batches, 1) == [1]


def test_a_poll_of_a_long_journal_reads_few_pages_and_misses_none(site):
    run = open_run(site.policy(lustre={"faulty": True}))
    write(Journal(run), range(2 * PAGE_LENGTH))
    job = write(Journal(run), [1], "save", hours_ago=9)
    silent = write(Journal(run), [2], hours_ago=2)
    for _ in range(5 * REREADS):
        write(Journal(run), [3], "annotate", hours_ago=1)
    poller = TierPoller(run.home)
    assert len(poller.poll()) == 4 + 5 * REREADS

    def last_steps():
        return [events[-1].step for events in poller.poll().values()]

    write(job, [4])
    with site.fault("lustre", "note", "got") as reads, site.fault("lustre", "note", "list") as listings:
        assert last_steps() == [4]
        assert (len(listings.calls), len(reads.calls)) == (1, REREADS)
    write(silent, [5])
    assert wait_for(last_steps) == [5]


def test_a_damaged_page_is_reported_once_and_read_when_it_is_rewritten(site, caplog):
    run = open_run(site.policy(lustre={}))
    journal, poller = write(Journal(run), [1]), TierPoller(run.home)
    [page] = (site.root("lustre") / "run/journal").iterdir()
    page.write_bytes(page.read_bytes()[:50])
    assert not any(events for _ in range(3) for events in poller.poll().values())
    assert caplog.text.count("does not match its checksum") == 1
    write(journal, [2])
    assert [event.step for event in poller.poll()[page.name]] == [1, 2]
