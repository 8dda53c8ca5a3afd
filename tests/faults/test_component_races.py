"""A save, a prune and an archive on different machines work on the same base and the same weights."""

import os
import subprocess
from contextlib import contextmanager

import pytest

import tierctl
from support.components import bases, listing_of, new_state, steps_of_weights
from support.waiting import wait_for

pytestmark = pytest.mark.slow

SAVE = """
    import ast, sys, tierctl
    from support.components import new_state

    with tierctl.Checkpointer(sys.argv[1]) as ckpt:
        for step, seed in ast.literal_eval(sys.argv[2]).items():
            ckpt.save(step, new_state(seed)).wait()
"""
LAST = {"keep": {"last": 1}}


def on(node):
    return {"env": os.environ | {"TIERCTL_NODE": node}}


def write_policy(site, lustre=None, archive=None):
    """Without rules, lustre keeps everything."""
    lustre = {"faulty": True, **(lustre or {})}
    archive = {"faulty": True, "promote": "nightly", "keep_weights": {"last": 9}, **(archive or {})}
    site.policy({"incremental": True}, lustre=lustre, archive=archive)


@contextmanager
def running(process):
    """Lets the process run during the block, and then expects it to succeed."""
    with process:
        try:
            yield process
            assert process.wait(timeout=60) == 0
        finally:
            process.kill()


def save(site, seeds):
    """Starts a job that saves each step with the base of its seed."""
    return site.spawn(SAVE, seeds, forked=True, **on("trainer"))


def start(site, *command, node):
    return site.start(*command, stdout=subprocess.DEVNULL, **on(node))


def has_lease(site, tier, pattern):
    return any(site.root(tier).glob(f"run/leases/{pattern}"))


def assert_intact(site, step, seed):
    site.cli("verify")
    loaded = tierctl.load(site.policy_file, step, keys="model")["model"]
    assert loaded["base.weight"].equal(new_state(seed)["model"]["base"].weight)


@pytest.fixture
def two_bases(site):
    """Steps 1 and 2 have different bases, and both tiers have them. Returns the id of the first base."""
    write_policy(site)
    with running(save(site, {1: 0, 2: 1})):
        pass
    site.cli("archive")
    return next(copy.base.id for copy in listing_of(site, "lustre").copies.values() if copy.step == 1)


def test_a_save_waits_for_the_deleter_of_its_base_and_stores_it_again(site, two_bases):
    write_policy(site, lustre=LAST)
    with (
        site.fault("lustre", "hang", "delete", f"run/{two_bases}/part-*", "login") as deleting,
        running(start(site, "prune", node="login")),
    ):
        deleting.wait_until_hit()
        with running(save(site, {3: 0})):
            wait_for(lambda: has_lease(site, "lustre", "step-00000003-*_write_*"), "the save's lease")
            with site.fault("lustre", "note", "list", "run/leases", "trainer") as polling:
                wait_for(lambda: len(polling.calls) > 5, "the save to wait")
            assert site.steps("lustre") == [2]
            deleting.clear()
    assert_intact(site, 3, seed=0)


@pytest.mark.parametrize(
    "before", ["weights-*3-*/part-*", "weights-*3-*/manifest.json", "step-*3-*/manifest.json"]
)
def test_prune_and_archive_spare_what_an_unfinished_save_relies_on(site, two_bases, before):
    with (
        site.fault("lustre", "hang", "write", f"run/{before}", "trainer") as saving,
        running(save(site, {3: 0})),
    ):
        saving.wait_until_hit()
        write_policy(site, lustre=LAST)
        with running(start(site, "prune", node="login")), running(start(site, "archive", node="cron")):
            pass
        assert site.steps("lustre") == [2] and len(bases(site, "lustre")) == 2
        saving.clear()
    assert_intact(site, 3, seed=0)
    site.cli("archive")
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([3], [3])
    assert [base.name for base in bases(site, "lustre")] == [two_bases]


@pytest.mark.parametrize("late", ["[sw]*-00000003-*", "*-00000003-*/manifest.json", "step-00000003-*"])
def test_prune_spares_the_components_of_a_copy_that_it_cannot_see_yet(site, two_bases, late):
    with running(save(site, {3: 0})):
        pass
    write_policy(site, lustre=LAST, archive={"promote": "manual"})
    with site.fault("lustre", "hide", name=f"run/{late}", node="login"):
        site.cli("prune", **on("login"))
    assert site.steps("lustre") == [2, 3]
    assert_intact(site, 3, seed=0)


def test_a_copy_waits_for_the_deleter_of_its_weights(site, two_bases):
    write_policy(site, archive=LAST | {"keep_weights": {"last": 1}})
    with (
        site.fault("archive", "hang", "delete", "run/weights-00000001-*/part-*", "login") as deleting,
        running(start(site, "prune", node="login")),
    ):
        deleting.wait_until_hit()
        with running(start(site, "promote", 1, "--to", "archive", node="cron")):
            wait_for(lambda: has_lease(site, "archive", "step-00000001-*_write_*"), "the copy's lease")
            deleting.clear()
    site.wipe("lustre")
    assert_intact(site, 1, seed=0)


def test_what_a_save_killed_between_its_two_seals_left_is_deleted_in_the_end(site, two_bases):
    with site.fault("lustre", "hang", "write", "run/step-00000003-*/manifest.json") as sealing:
        with save(site, {3: 2}) as job:
            sealing.wait_until_hit()
            job.kill()
        site.wait_for_processes()
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([1, 2], [1, 2, 3])
    assert_intact(site, "latest", seed=1)
    write_policy(site, lustre=LAST, archive={"promote": "manual"})
    with running(save(site, {4: 1})):
        pass
    site.cli("prune")
    assert sorted(path.name[:4] for path in site.root("lustre").glob("run/*-*")) == ["base", "step", "weig"]


def test_a_base_whose_deleter_was_killed_is_checked_before_it_is_used(site, two_bases):
    write_policy(site, lustre=LAST)
    with (
        site.fault("lustre", "hang", "delete", f"run/{two_bases}/part-*") as deleting,
        start(site, "prune", node="login") as prune,
    ):
        deleting.wait_until_hit()
        prune.kill()
    with running(save(site, {3: 0})):
        pass
    assert_intact(site, 3, seed=0)
    site.cli("archive")
    assert len(bases(site, "lustre")) == 1 and not has_lease(site, "lustre", "*_delete_*")
