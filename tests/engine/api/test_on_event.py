"""What `on_event` is called with, where, and that it cannot harm the job."""

import os
import signal
import subprocess
import threading
import time

import pytest

import tierctl
from support.commands import save_steps, stored
from support.ranks import Job, node_policy, outcomes_of, results_of
from support.training import filled
from support.waiting import wait_for


def outline(events):
    return [(event.action, event.step, event.tier) for event in events]


def test_the_callback_gets_the_journals_events_in_order_on_one_thread(site):
    policy = site.policy(save={"on_signal": "SIGUSR1"}, host={}, lustre={"keep": {"last": 1}})
    save_steps(site, [1])
    earlier, events, threads = len(site.json("log")), [], set()

    def slowly(event):
        time.sleep(0.05)
        threads.add(threading.current_thread())
        events.append(event)

    with tierctl.Checkpointer(policy, on_event=slowly) as ckpt:
        ckpt.restore(filled(0))
        signal.raise_signal(signal.SIGUSR1)
        assert ckpt.due(2) and ckpt.due(2)
        ckpt.save(2, filled(2))
    assert outline(events[:4]) == [
        ("restore", 1, "lustre"),
        ("preempt", 2, None),
        ("save", 2, "host"),
        ("copy", 2, "lustre"),
    ]
    assert sorted(outline(events[4:])) == [("delete", 1, "lustre"), ("delete", 2, "host")]
    restore, _, save, copy, *_ = events
    assert isinstance(save, tierctl.Event) and save.checkpoint == site.copies("lustre", 2)[0].name
    assert save.bytes == copy.bytes > restore.bytes >= 4000 and save.stall > 0 and copy.seconds > 0
    as_printed = [dict(e) | {"time": e.time.isoformat()} for e in sorted(events, key=lambda e: e.time)]
    assert site.json("log")[earlier:] == as_printed
    assert len(threads) == 1 and threading.current_thread() not in threads
    assert "preempted at step 2: " in site.cli("log").stdout
    wait_for(lambda: not threads.copy().pop().is_alive(), "the callback's thread to end")


def test_a_run_without_a_journal_has_events(site):
    events = []
    with tierctl.Checkpointer(site.policy(host={"keep": {"last": 1}}), on_event=events.append) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step)).wait()
    assert outline(events) == [("save", 1, "host"), ("save", 2, "host"), ("delete", 1, "host")]


def test_a_job_that_only_restores_has_events_and_stores_nothing(site):
    policy, events = site.policy(lustre={}), []
    save_steps(site, [1])
    before = stored(site)
    with tierctl.Checkpointer(policy, on_event=events.append) as ckpt:
        with pytest.raises(tierctl.NotFound) as raised:
            ckpt.restore(filled(0), 7)
        ckpt.restore(filled(0))
        assert not site.processes()
    assert [(e.action, e.step, e.error) for e in events] == [
        ("restore", None, str(raised.value)),
        ("restore", 1, None),
    ]
    assert stored(site) == before


def test_a_start_from_a_source_names_no_checkpoint_of_this_run(site):
    source, events = tierctl.load_policy(site.policy(run="base", lustre={})), []
    save_steps(site, [900])
    with tierctl.Checkpointer(site.policy(lustre={}), on_event=events.append) as ckpt:
        ckpt.restore(filled(0), source=source)
    assert outline(events) == [("restore", 900, None)] and events[0].checkpoint is None


def test_failed_copies_and_saves_are_events(site):
    policy, events = site.policy(nvme={"faulty": True}, lustre={"faulty": True}), []
    site.fault("lustre", "Denied", "write", "*.safetensors")
    with pytest.raises(tierctl.SaveFailed), tierctl.Checkpointer(policy, on_event=events.append) as ckpt:
        ckpt.save(1, filled(1))
        wait_for(lambda: len(events) == 2)
        site.fault("nvme", "Full", "write", "*.safetensors")
        ckpt.save(2, filled(2))
    failed = [event for event in events if event.error]
    assert outline(failed) == [
        ("copy", 1, "lustre"),
        ("save", 2, "nvme"),
        ("save", 2, "lustre"),
        ("save", 2, None),
    ]
    assert "injected Denied" in failed[0].error and "injected Full" in failed[1].error


def test_a_save_that_a_rollback_overtakes_is_an_event(site):
    policy, events = site.policy(nvme={}, lustre={"faulty": True}), []
    save_steps(site, [1, 2])
    with (
        pytest.raises(tierctl.Replaced) as raised,
        tierctl.Checkpointer(policy, on_event=events.append) as ckpt,
    ):
        ckpt.restore(filled(0))
        with site.fault("lustre", "hang", on="list", node=""):
            ckpt.save(3, filled(3))
            site.cli("rollback", 1, "--yes", env=os.environ | {"TIERCTL_NODE": "login"})
    assert outline(events) == [("restore", 2, "nvme"), ("save", 3, None)]
    assert events[1].error == str(raised.value) and "a rollback has taken over" in events[1].error


def test_the_death_of_the_mover_is_an_event_and_its_successor_repeats_none(site):
    events = []
    with tierctl.Checkpointer(site.policy(nvme={}, lustre={}), on_event=events.append) as ckpt:
        ckpt.save(1, filled(1)).wait()
        [mover] = site.processes()
        mover.kill()
        wait_for(lambda: len(events) == 3)
        ckpt.save(2, filled(2))
    assert [event.action for event in events] == ["save", "copy", "move", "save", "copy"]
    assert events[2].error == "the mover ended with status -9"


def test_a_callback_cannot_call_the_checkpointer(site):
    refused, handles = [], []

    def call_back(event):
        wait_for(lambda: handles)
        calls = ckpt.wait, ckpt.close, handles[0].wait, lambda: ckpt.due(9), lambda: ckpt.save(9, {})
        for call in (*calls, lambda: ckpt.restore({})):
            with pytest.raises(tierctl.Refused, match="was called during on_event"):
                call()
        refused.append(event.step)

    with tierctl.Checkpointer(site.policy(lustre={}), on_event=call_back) as ckpt:
        handles.append(ckpt.save(1, filled(1)))
        wait_for(lambda: refused)
        ckpt.save(2, filled(2))
    assert refused[0] == 1 and site.steps("lustre") == [1, 2]


def test_a_callback_that_reads_stopping_does_not_answer_for_the_loop(site):
    policy, seen = site.policy(save={"on_signal": "SIGUSR1"}, lustre={}), []
    with tierctl.Checkpointer(policy, on_event=lambda event: seen.append(ckpt.stopping)) as ckpt:
        signal.raise_signal(signal.SIGUSR1)
        assert ckpt.due(1)
        ckpt.save(1, filled(1))
        assert wait_for(lambda: seen)[0]
        with pytest.raises(SystemExit):
            ckpt.due(2)


async def coroutine(event):
    pass


def generator(event):
    yield


class AsyncLogger:
    __call__ = coroutine


@pytest.mark.parametrize(
    ("callback", "cause"),
    [("log.txt", "not a str"), (coroutine, "be async"), (AsyncLogger(), "be async"), (generator, "yield")],
)
def test_what_could_never_be_called_is_refused(site, callback, cause):
    with pytest.raises(tierctl.UsageError, match=cause):
        tierctl.Checkpointer(site.policy(lustre={}), on_event=callback)


@pytest.mark.slow
def test_a_hung_callback_stops_no_save_restore_preemption_or_exit(site):
    site.policy(save={"on_signal": "SIGUSR1"}, host={}, lustre={})
    program = """
        import logging, signal, sys, threading, tierctl
        from support.training import filled
        logging.basicConfig(level=logging.INFO)
        with tierctl.Checkpointer(sys.argv[1], on_event=lambda event: threading.Event().wait()) as ckpt:
            ckpt.save(1, filled(1)).wait()
            ckpt.restore(filled(0))
            signal.raise_signal(signal.SIGUSR1)
            assert ckpt.due(2)
            ckpt.save(2, filled(2))
    """
    output = site.run(program, forked=True, stderr=subprocess.STDOUT)
    assert site.steps("lustre") == [1, 2]
    assert 'copied step 2 to tier "lustre"' in output and "on_event was too slow" in output


@pytest.mark.slow
def test_a_script_that_never_closes_has_had_its_events_when_it_exits(site):
    site.policy(lustre={})
    save_steps(site, [1])
    program = """
        import sys, time, tierctl
        from support.training import filled
        slowly = lambda event: (time.sleep(0.3), print(event.action))
        tierctl.Checkpointer(sys.argv[1], on_event=slowly).restore(filled(0))
    """
    assert site.run(program) == "restore\n"


RANKS = """
    result = []
    with tierctl.Checkpointer(policy, on_event=result.append if rank in listening else None) as ckpt:
        ckpt.save(1, {"weights": torch.full((100,), float(rank))})
        if restores:
            ckpt.wait()
            ckpt.restore({"weights": torch.zeros(100)})
"""


@pytest.mark.slow
def test_only_rank_0_is_called_and_gets_each_event_once(site):
    node_policy(site, nvme={}, lustre={})
    first, *others = results_of(site, "aab", RANKS, listening=[0, 1, 2], restores=True)
    assert outline(first) == [("save", 1, "nvme"), ("copy", 1, "lustre"), ("restore", 1, "nvme")]
    assert others == [[], []]


@pytest.mark.slow
def test_rank_0_gets_the_failure_of_a_node_that_has_no_callback_before_close_raises(site):
    node_policy(site, host={}, nvme={"faulty": True})
    site.fault("nvme", "Full", "write", "*.safetensors", node="b")
    first, _ = outcomes_of(site, "ab", RANKS, listening=[0], restores=False)
    assert isinstance(first.error, tierctl.SaveFailed), first.traceback
    [failure] = [event for event in first.result if event.error]
    assert (failure.node, *outline([failure])) == ("b", ("copy", 1, "nvme"))
    assert "injected Full" in failure.error


@pytest.mark.long
@pytest.mark.slow
def test_a_save_that_is_lost_with_a_rank_is_an_event_and_is_in_the_journal(site):
    site.policy(lustre={"faulty": True})
    program = """
        result = []
        with tierctl.Checkpointer(policy, on_event=result.append) as ckpt:
            for step in (1, 2):
                ckpt.save(step, {"weights": torch.full((100,), float(rank))})
    """
    writing = site.fault("lustre", "hang", "write", "*/step-00000002-*/part-00001*")
    with Job(site, "ab", program) as job, writing:
        writing.wait_until_hit()
        job.processes[1].kill()
        first, _ = job.outcomes()
    assert isinstance(first.error, tierctl.RankFailed), first.traceback
    [lost] = [event for event in first.result if event.error]
    assert outline([lost]) == [("save", 2, None)] and "rank 1" in lost.error
    site.wait_for_processes()
    assert lost.error in [event["error"] for event in site.json("log")]
