"""What the journal records, and that it loses no event during an outage."""

import pytest

import tierctl
from support.training import filled
from tierctl.engine.storage.journal import Event, Journal, read_journal
from tierctl.engine.storage.locate import open_run
from tierctl.tiers.layout import parse_id


def journal_of(site):
    run = open_run(site.policy_file)
    return read_journal(run, list(run.tiers))


def outline(events):
    return [(e.action, e.checkpoint and parse_id(e.checkpoint)[0], e.tier) for e in events]


def test_every_first_sealing_copy_and_deletion_is_recorded_with_its_reason(site):
    with tierctl.Checkpointer(site.policy(host={}, lustre={"keep": {"last": 1}})) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step))
            ckpt.wait()
    events = journal_of(site)
    verbs = [("save", "host"), ("copy", "lustre"), ("delete", "host")]
    expected = [(verb, step, tier) for step in (1, 2) for verb, tier in verbs] + [("delete", 1, "lustre")]
    assert sorted(outline(events)) == sorted(expected)
    assert outline(events)[:2] == expected[:2]
    assert all(event.reason and not event.error for event in events)
    assert events[0].bytes == events[1].bytes > 4000


@pytest.mark.parametrize(
    ("on", "name", "failed"),
    [
        ("write", "*.safetensors", ("copy", 1)),
        ("write", "*/marks/*", ("copy", None)),
        ("list", "*", ("list", None)),
    ],
)
def test_a_failure_is_recorded_with_its_cause(site, on, name, failed):
    policy = site.policy(host={}, nvme={"faulty": True}, lustre={})
    with tierctl.Checkpointer(policy) as ckpt, site.fault("nvme", "Denied", on, name):
        ckpt.save(1, filled(1))
        for _ in range(2):
            with pytest.raises(tierctl.SaveFailed):
                ckpt.wait()
    failures = [event for event in journal_of(site) if event.error]
    assert outline(failures) == [(*failed, "nvme")]
    assert "injected Denied" in failures[0].error


def test_a_save_that_no_tier_took_is_recorded(site):
    policy = site.policy(nvme={"faulty": True})
    site.fault("nvme", "Full", on="write", name="*.safetensors")
    with pytest.raises(tierctl.SaveFailed), tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, filled(1))
    assert outline(e for e in journal_of(site) if e.error) == [("save", 1, "nvme"), ("save", None, None)]


def test_no_event_is_lost_or_doubled_across_pages_and_an_outage_of_home(site):
    journal = Journal(open_run(site.policy(nvme={}, lustre={"faulty": True})))

    def record(numbers):
        for number in numbers:
            journal.record(Event(action="note", bytes=number))
        journal.flush(60)

    record(range(150))
    with site.fault("lustre", "Unreachable"):
        record(range(150, 250))
    record(range(250, 450))
    assert [event.bytes for event in journal_of(site)] == list(range(450))


def test_events_wait_while_no_tier_takes_them(site):
    journal = Journal(open_run(site.policy(lustre={"faulty": True})))
    with site.fault("lustre", "Unreachable"):
        for number in range(250):
            journal.record(Event(action="note", bytes=number))
        journal.flush(60)
    journal.flush(60)
    assert [event.bytes for event in journal_of(site)] == list(range(250))
