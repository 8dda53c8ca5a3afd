"""The executor's checks before a deletion, when the plan has gone out of date."""

import shutil
from datetime import datetime, timezone

import pytest

import tierctl
from support.training import filled
from tierctl.engine.mover.executor import Executor
from tierctl.engine.storage.locate import open_run
from tierctl.engine.storage.reader import Reader
from tierctl.policies.planning.actions import Delete, Sweep
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.tasks import Postponed
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.marks import Pin


@pytest.fixture
def run(site):
    """A run with steps 1 and 2, of which the policy keeps only the later."""
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step))
    return open_run(site.policy(lustre={"keep": {"last": 1}}))


def planned(run, kind):
    """Plans now, and returns a function that performs the plan's only action of that kind."""
    inventory = run.list_tiers()
    actions = plan(run.policy, inventory, datetime.now(timezone.utc)).actions
    (action,) = (action for action in actions if isinstance(action, kind))
    return lambda: Executor(run).perform(action, inventory)


def test_a_copy_stays_for_as_long_as_it_is_read(site, run):
    delete = planned(run, Delete)
    with Reader(run.find(run.list_tiers(), 1), [run.home]) as reader:
        reader.record(0)
        with pytest.raises(Postponed, match="in use"):
            delete()
        assert site.steps("lustre") == [1, 2]
    assert not run.home.leases(), "a sweep would follow, and report an interruption"
    delete()
    assert site.steps("lustre") == [2]


def test_a_copy_stays_if_it_was_pinned_meanwhile(site, run):
    delete = planned(run, Delete)
    run.add_marks([Pin(checkpoint=site.copies("lustre", 1)[0].name, label="late")])
    with pytest.raises(Postponed, match="new marks"):
        delete()
    assert site.steps("lustre") == [1, 2] and not run.home.leases()


def test_a_copy_stays_if_the_one_that_replaces_it_has_gone(site, run):
    delete = planned(run, Delete)
    shutil.rmtree(site.copies("lustre", 2)[0])
    with pytest.raises(Postponed, match="is gone"):
        delete()
    assert site.steps("lustre") == [1]


def test_a_copy_stays_if_the_one_that_replaces_it_was_found_damaged_meanwhile(site, run):
    delete = planned(run, Delete)
    site.flip("lustre", 2)
    site.cli("verify", status=1)
    with pytest.raises(Postponed, match="is damaged"):
        delete()
    assert site.steps("lustre") == [1, 2]


def test_a_copy_stays_if_the_one_above_it_was_found_damaged_meanwhile(site):
    with tierctl.Checkpointer(site.policy(lustre={}, archive={})) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step)).wait()
    delete = planned(
        open_run(site.policy(lustre={"keep": {"last": 2}}, archive={"keep": {"last": 1}})), Delete
    )
    site.flip("lustre", 1)
    site.cli("verify", status=1)
    with pytest.raises(Postponed, match='can repair the copy on "lustre"'):
        delete()
    site.cli("verify", "--repair")
    delete()
    assert site.steps("archive") == [2]


def test_a_deletion_is_only_postponed_by_another_tier_that_has_gone_down(site):
    tiers = {name: {"driver": "shared", "faulty": True} for name in ("lustre", "vault", "archive")}
    with tierctl.Checkpointer(site.policy(**tiers)) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step)).wait()
    for pruned, down in [("archive", "vault"), ("vault", "archive"), ("vault", "lustre")]:
        changes = {pruned: tiers[pruned] | {"keep": {"last": 1}}, down: tiers[down] | {"timeout": "1s"}}
        for effect in ("Unreachable", "hang"):
            delete = planned(open_run(site.policy(**tiers | changes)), Delete)
            with site.fault(down, effect), pytest.raises(Postponed, match=f'tier "{down}"'):
                delete()
            assert site.steps(pruned) == [1, 2]


@pytest.mark.parametrize("sealed_meanwhile", [False, True])
def test_an_empty_folder_is_swept_up_unless_it_has_become_a_copy(site, run, sealed_meanwhile):
    (folder,) = site.copies("lustre", 1)
    aside = folder.rename(site.folder / "aside")
    folder.mkdir()
    sweep = planned(run, Sweep)
    if sealed_meanwhile:
        aside.rename(folder)
    sweep()
    assert (folder.exists(), 1 in site.steps("lustre")) == (sealed_meanwhile, sealed_meanwhile)


@pytest.mark.parametrize(
    ("purpose", "is_sealed", "reason"),
    [
        ("write", False, "left unsealed"),
        ("delete", False, "its deletion was interrupted"),
        ("read", True, "work on this sealed copy was interrupted"),
    ],
)
def test_a_sweep_says_what_was_left(site, run, purpose, is_sealed, reason):
    (folder,) = site.copies("lustre", 1)
    run.home.add_lease(Lease(folder.name, purpose, expires=0))
    if not is_sealed:
        (folder / "manifest.json").unlink()
    actions = plan(run.policy, run.list_tiers(), datetime.now(timezone.utc)).actions
    assert [action.reason for action in actions if isinstance(action, Sweep)] == [reason]
