"""`Run.watch` yields each checkpoint once, when its copy on a tier is sealed."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import tierctl
from support.commands import save_steps
from support.training import filled
from support.waiting import wait_for

FAULTY = {"faulty": True}


def steps(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints]


@contextmanager
def watching(run, *tier, count=None, **options):
    """Watches on another thread, for `count` checkpoints or to the end. Yields the list that it fills."""
    found, checkpoints = [], run.watch(*tier, **{"interval": 0.02, "timeout": 30} | options)

    def collect():
        while len(found) != count and (checkpoint := next(checkpoints, None)):
            found.append(checkpoint)

    with ThreadPoolExecutor(1) as pool:
        collecting = pool.submit(collect)
        yield found
        collecting.result(timeout=20)  # Sooner than the watch's own timeout.


def wait_for_polls(site, tier):
    with site.fault(tier, "note", on="list", name="run", node="") as polls:
        wait_for(lambda: len(polls.calls) >= 5, "some polls")


@pytest.fixture
def trainer(site, monkeypatch):
    """Gives jobs a node's name, so that a fault can tell their calls from the watcher's."""

    def train(*saved):
        program = """
            import sys, torch, tierctl
            with tierctl.Checkpointer(sys.argv[1]) as ckpt:
                for step in sys.argv[2:]:
                    ckpt.save(int(step), {"weights": torch.ones(4)})
        """
        return site.spawn(program, *saved, forked=True, env=os.environ | {"TIERCTL_NODE": "trainer"})

    monkeypatch.delenv("TIERCTL_NODE", raising=False)
    return train


def test_it_waits_for_a_new_run_and_yields_a_copy_only_once_it_is_sealed(site, trainer, caplog):
    run = tierctl.Run(site.policy(nvme={}, lustre=FAULTY))
    with watching(run, "lustre", count=1) as found:
        wait_for(lambda: 'tier "lustre" has nothing in' in caplog.text)
        with site.fault("lustre", "hang", on="write", name="*/manifest.json") as sealing:
            job = trainer(1)
            sealing.wait_until_hit()
            wait_for_polls(site, "lustre")
            assert not found and site.steps("nvme") == [1]
        job.communicate()
    assert [(checkpoint.step, checkpoint.tiers) for checkpoint in found] == [(1, ["nvme", "lustre"])]


def test_the_existing_checkpoints_come_first_unless_they_are_left_out(site):
    run = tierctl.Run(site.policy(lustre={}))
    save_steps(site, [1, 2])
    everything, only_new = run.watch(timeout=0), run.watch(existing=False, timeout=0)
    save_steps(site, [3])
    assert (steps(everything), steps(only_new)) == ([1, 2, 3], [3])


def test_a_copy_comes_once_even_if_it_is_late_or_is_made_again(site):
    run = tierctl.Run(site.policy(lustre={}, archive={"promote": "manual"}))
    save_steps(site, [1, 2, 3])
    checkpoints = run.watch("archive", timeout=0)
    run.promote(3)
    assert next(checkpoints).step == 3
    site.cli("rm", 3, "--from", "archive")
    for step in (3, 2, 1):
        run.promote(step)
    assert steps(checkpoints) == [1, 2]


def test_abandoned_and_diverged_checkpoints_come_too_and_say_so(site):
    run = tierctl.Run(site.policy(lustre={}))
    save_steps(site, [1, 2])
    run.rollback(1)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(filled(0))
        ckpt.save(2, {"model": (model := torch.nn.Linear(1, 1))})
        torch.nn.init.constant_(model.weight, torch.nan)
        ckpt.save(3, {"model": model})
    found = [(c.step, c.live, c.diverged) for c in run.watch(timeout=0)]
    assert found == [(1, True, False), (2, False, False), (2, True, False), (3, True, True)]


def test_a_slow_caller_gets_current_values_and_nothing_that_has_been_deleted(site, monkeypatch):
    monkeypatch.setattr("tierctl.engine.operations.watch._MAX_AGE", 0)
    run = tierctl.Run(site.policy(lustre={}))
    save_steps(site, [1, 2, 3])
    checkpoints = run.watch(timeout=0)
    next(checkpoints)
    site.cli("rm", 2)
    run.annotate(3, score=1)
    assert [(checkpoint.step, checkpoint.metrics) for checkpoint in checkpoints] == [(3, {"score": 1})]


def test_it_survives_an_outage_and_warns_once(site, trainer, caplog):
    run = tierctl.Run(site.policy(lustre=FAULTY, archive=FAULTY))
    with site.fault("archive", "Unreachable", node=""), watching(run, count=2) as found:
        trainer(1).communicate()
        wait_for(lambda: found)
        with site.fault("lustre", "Unreachable", node="") as outage:
            trainer(2).communicate()
            wait_for(lambda: len(outage.calls) > 3)
            assert steps(found) == [1]
    assert steps(found) == [1, 2] and caplog.text.count("watching continues") == 1


def test_a_timeout_during_an_outage_raises_and_a_hung_tier_costs_one_thread(site):
    run = tierctl.Run(site.policy(lustre=FAULTY | {"timeout": "0.1s"}))
    threads = threading.active_count()
    with site.fault("lustre", "hang"):
        with pytest.raises(tierctl.Unreachable, match="no answer"):
            list(run.watch(timeout=0.6, interval=0.01))
        assert threading.active_count() <= threads + 1


def test_a_damaged_manifest_is_left_out_until_it_is_repaired(site, caplog):
    run = tierctl.Run(site.policy(lustre=FAULTY))
    save_steps(site, [1, 2])
    site.flip("lustre", 1, "manifest.json", at=20)
    with watching(run, count=2) as found:
        wait_for(lambda: found)
        wait_for_polls(site, "lustre")
        site.flip("lustre", 1, "manifest.json", at=20)
    assert steps(found) == [2, 1] and caplog.text.count("is left out") == 1


def test_an_idle_poll_is_one_listing_and_a_new_checkpoint_rereads_few_manifests(site, trainer):
    run = tierctl.Run(site.policy(lustre=FAULTY))
    save_steps(site, range(1, 31))
    with watching(run, count=31) as found:
        wait_for(lambda: len(found) == 30)
        with site.fault("lustre", "note", node="") as noted:
            wait_for_polls(site, "lustre")
            assert {(call.operation, call.name) for call in noted.calls} == {("list", "run")}
            trainer(31).communicate()
            wait_for(lambda: len(found) == 31)
    assert len({call.name for call in noted.calls if call.name.endswith("manifest.json")}) <= 8


@pytest.mark.slow
def test_it_ends_when_the_job_has_finished_and_the_older_copies_have_followed(site):
    run = tierctl.Run(site.policy(lustre={}, archive=FAULTY | {"promote": "manual"}))
    save_steps(site, [1, 2])
    run.promote(2)
    sealing = site.fault("archive", "hang", on="write", name="*/manifest.json")
    with site.start("promote", 1):
        sealing.wait_until_hit()
        polls = site.fault("archive", 0.1, on="list", name="run/leases")
        with watching(run, "archive", until_finished=True) as found, sealing, polls:
            wait_for(lambda: len(polls.calls) > 25, "longer than an idle tier is watched")
    assert steps(found) == [2, 1]


@pytest.mark.slow
def test_it_waits_for_an_older_copy_that_the_closing_job_is_slow_to_begin(site, trainer):
    run = tierctl.Run(site.policy(nvme={}, lustre=FAULTY))
    with watching(run, until_finished=True) as found:
        with site.fault("lustre", "Unreachable", node="trainer"):
            program = """
                import sys, torch, tierctl
                with tierctl.Checkpointer(sys.argv[1]) as ckpt:
                    for step in (1, 2):
                        ckpt.save(step, {"weights": torch.ones(4)}).wait("nvme")
                    print("saved")
                    sys.stdin.read()
            """
            environment = os.environ | {"TIERCTL_NODE": "trainer"}
            job = site.spawn(program, forked=True, env=environment, stdin=subprocess.PIPE)
            job.stdout.readline()
            beginning = site.fault("lustre", "hang", on="write", name="*/leases/step-00000001-*_write_*")
        with beginning:
            job.stdin.close()
            wait_for(lambda: steps(found) == [2] and list(site.root("lustre").glob("run/marks/finish-*")))
            with site.fault("lustre", 0.1, on="list", name="run/marks", node="") as polls:
                wait_for(lambda: len(polls.calls) > 25, "longer than an idle tier is watched")
    with job.stdout:
        assert steps(found) == [2, 1] and job.wait() == 0


@pytest.mark.parametrize("missing", ["the mark that all copies are made", "the last checkpoint"])
def test_what_will_never_come_is_given_up_once_the_tier_has_been_idle(site, monkeypatch, missing):
    run = tierctl.Run(site.policy(lustre=FAULTY))
    save_steps(site, [1, 2])
    if missing == "the last checkpoint":
        site.cli("rm", 2)
    else:
        [drained] = (m for m in site.root("lustre").glob("run/marks/finish-*") if "drained" in m.read_text())
        drained.unlink()
    with watching(run, until_finished=True) as found:
        wait_for_polls(site, "lustre")
        monkeypatch.setattr("tierctl.engine.operations.watch.LIFETIME", 0)
    assert steps(found) == site.steps("lustre")


@pytest.mark.slow
def test_a_job_that_failed_has_not_finished(site):
    run = tierctl.Run(site.policy(lustre=FAULTY))
    with pytest.raises(ZeroDivisionError), tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1))
        raise ZeroDivisionError
    with watching(run, until_finished=True) as found:
        with site.fault("lustre", 0.1, on="list", name="run/marks") as polls:
            wait_for(lambda: len(polls.calls) > 25, "longer than an idle tier is watched")
        save_steps(site, [2], resume=True)
    assert steps(found) == [1, 2]


@pytest.mark.slow
def test_it_watches_a_url_on_s3_before_the_run_exists(site, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    site.policy(nvme={}, archive=(tier := s3.tier()))
    with watching(tierctl.Run(f"{tier['path']}/run"), count=2) as found:
        save_steps(site, [1, 2])
    assert steps(found) == [1, 2]


def test_bad_arguments_and_another_nodes_tier_are_refused(site, trainer):
    run = tierctl.Run(site.policy(nvme={}, lustre={}))
    for arguments in ({"tier": "luster"}, {"interval": 0}, {"timeout": "1h"}):
        with pytest.raises(tierctl.UsageError, match=next(iter(arguments))):
            run.watch(**arguments)
    trainer(1).communicate()
    with pytest.raises(tierctl.UsageError, match="watch a shared tier"):
        next(run.watch("nvme"))
