"""A job that cannot see the run's latest work neither takes its place in silence nor deletes it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import tierctl
from support.commands import restored_step, save_steps
from support.training import filled
from support.waiting import wait_for

LAST = {"keep": {"last": 1}}


def tiers(site, timeout="1s"):
    lustre = {"faulty": True, "keep": {"last": 3}, "timeout": timeout}
    return site.policy(nvme=LAST, lustre=lustre, archive={"promote": "nightly", **LAST})


@pytest.fixture
def behind(site):
    """A fresh node. The archive has step 100, and the shared tier 300 to 500."""
    tiers(site, "60s")
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(100, filled(100)).wait()
        site.cli("archive")
        for step in (300, 400, 500):
            ckpt.save(step, filled(step)).wait()
    site.wipe("nvme")


@contextmanager
def unmounted(site, tier):
    """The tier is an empty folder for a while, and what is written there is then hidden."""
    real = site.root(tier).rename(site.folder / "mounted")
    yield
    site.wipe(tier)
    real.rename(site.root(tier))


def test_restore_waits_for_the_shared_tier_and_then_says_how_to_do_without(site, behind, caplog):
    with site.fault("lustre", "Unreachable") as outage, ThreadPoolExecutor() as pool:
        policy = tiers(site, "0.5s")
        with pytest.raises(tierctl.Unreachable, match=r'step 100 on tier "archive".*checkpoint=100'):
            restored_step(site)
        with pytest.raises(tierctl.Unreachable, match="far behind"):
            tierctl.load(policy)
        site.cli("restore", "--to", "out", "--from", "archive")

        tiers(site, "60s")
        caplog.clear()
        restoring = pool.submit(restored_step, site)
        wait_for(lambda: "waiting up to" in caplog.text, "the restore to wait")
        outage.clear()
        assert restoring.result() == 500

    tiers(site, "0.5s")
    with site.fault("lustre", "Unreachable", "read", "*/part-*"), pytest.raises(tierctl.Unreachable):
        restored_step(site)


@pytest.mark.slow
def test_what_an_outage_hid_stays_until_a_command_decides(site, behind, caplog):
    outage = site.fault("lustre", "Unreachable")
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(filled(0), 100)
        ckpt.save(110, filled(110)).wait("nvme")
        outage.clear()
        for step in (600, 700, 800):
            ckpt.save(step, filled(step))
            wait_for(lambda step=step: step in site.steps("lustre"), "the mover to find the tier again")
    assert site.steps("lustre") == [300, 400, 500, 600, 700, 800]
    assert "could not see steps 300 to 500" in caplog.text

    caplog.clear()
    assert restored_step(site) == 800 and "could not see steps 300 to 500" in caplog.text
    assert "steps 300 to 500" in site.cli("status", "--max-age", "1h", status=1).stderr
    assert len(site.json("rollback", "latest", "--yes")["abandoned"]) == 3
    site.cli("prune")
    assert site.steps("lustre") == [600, 700, 800]


@pytest.mark.slow
def test_a_shared_tier_that_looked_empty_counts_as_unseen(site, behind):
    with unmounted(site, "lustre"):
        save_steps(site, [600], resume=True)
    site.cli("promote", "--to", "lustre")
    site.cli("prune")
    assert site.steps("lustre") == [300, 400, 500, 600]


def test_a_fallback_gives_up_a_damaged_checkpoint_but_not_one_that_it_could_not_read(site):
    site.policy(lustre={"faulty": True})
    save_steps(site, [1, 2, 3])
    site.flip("lustre", 3)
    site.policy(lustre={"faulty": True, **LAST})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        assert ckpt.restore(filled(0)).step == 2
        ckpt.save(4, filled(4), pin="kept").wait()
        ckpt.save(5, filled(5)).wait()
        with site.fault("lustre", "Unreachable", "read", "*/step-00000005-*/part-*"):
            assert ckpt.restore(filled(0)).step == 4
        ckpt.save(6, filled(6))
    assert site.steps("lustre") == [4, 5, 6]


def test_going_back_on_purpose_deletes_what_it_leaves_and_warns_of_nothing(site, caplog):
    site.policy(host={}, lustre=LAST)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1), pin="good").wait()
        ckpt.save(500, filled(500)).wait()
        ckpt.restore(filled(0), "good")
        ckpt.save(2, filled(2))
    assert site.steps("lustre") == [1, 2] and not caplog.text


def test_a_new_run_says_once_where_it_looked_and_which_runs_are_there(site, caplog):
    for run in ("llama-7b", "unrelated"):
        site.policy(run=run, host={}, lustre={})
        save_steps(site, [1])
    with tierctl.Checkpointer(site.policy(run="lama-7b", lustre={})) as ckpt:
        assert not ckpt.has_checkpoint() and ckpt.restore(filled(0)) is None
    (warning,) = caplog.messages
    assert f"{site.root('lustre')}/lama-7b" in warning and warning.endswith('similar names: "llama-7b"')


@pytest.mark.parametrize("choice", ["rollback from another machine", "named restore"])
def test_two_unrelated_histories_are_an_error_until_one_is_chosen(site, choice):
    site.policy(nvme=LAST, lustre=LAST)
    save_steps(site, [500])
    site.wipe("nvme")
    with unmounted(site, "lustre"):
        for step in (2, 3, 4):  # Each restart takes a higher generation.
            save_steps(site, [step], resume=True)
    (real,), (stray,) = site.copies("lustre"), site.copies("nvme")
    with pytest.raises(tierctl.Refused, match=f"{real.name}.*{stray.name}.*tierctl rollback ID"):
        restored_step(site)

    if choice == "named restore":
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            ckpt.restore(filled(0), stray.name)
            ckpt.save(5, filled(5))
        assert restored_step(site) == 5 and 500 in site.steps("lustre")
    else:
        node = shutil.move(site.root("nvme"), site.folder / "node")
        site.cli("rollback", real.name, "--yes", env=os.environ | {"TIERCTL_NODE": "login"})
        site.wipe("nvme")
        shutil.move(node, site.root("nvme"))
        assert restored_step(site) == 500
    assert "unrelated histories" not in site.cli("status").stderr


@pytest.mark.slow
def test_a_hung_nightly_tier_is_waited_for_only_when_it_is_needed(site, caplog, monkeypatch):
    for module in ("save.generation", "load.candidates", "load.starting_point"):
        monkeypatch.setattr(f"tierctl.engine.{module}.LISTING_TIMEOUT", 1.0)
    site.policy(lustre={}, archive={"promote": "nightly", "faulty": True, "timeout": "1h"})
    save_steps(site, [1, 2])
    site.cli("archive")
    with site.fault("archive", "hang") as hang, tierctl.Checkpointer(site.policy_file) as ckpt:
        assert ckpt.has_checkpoint() and ckpt.restore(filled(0)).step == 2
        assert len(hang.calls) == 1 and 'tier "archive" has not answered' in caplog.text

        site.flip("lustre", 2)
        with ThreadPoolExecutor() as pool:
            restoring = pool.submit(ckpt.restore, filled(0))
            wait_for(lambda: len(hang.calls) > 1, "the restore to ask the archive")
            hang.clear()
            assert restoring.result().step == 2


def test_a_checkpoint_that_moves_down_while_the_tiers_are_listed_is_found(site):
    site.policy(nvme={"faulty": True}, lustre={"faulty": True, "promote": "manual"})
    save_steps(site, [1])
    (copy,) = site.copies("nvme")
    listed = site.fault("lustre", "note", "listed", "run")
    with site.fault("nvme", "hang", "list") as hang, ThreadPoolExecutor() as pool:
        loading = pool.submit(tierctl.load, site.policy_file)
        listed.wait_until_hit()
        shutil.move(copy, site.root("lustre") / "run")
        hang.clear()
        assert loading.result()["step"] == 1
