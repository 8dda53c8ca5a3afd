"""Generations: which job's checkpoints count."""

import pytest

import tierctl
from support.training import assert_same, filled
from support.waiting import wait_for


def run_job(policy, *steps, start=None, offset=0):
    with tierctl.Checkpointer(policy) as ckpt:
        if start is not None:
            ckpt.restore(filled(0), start)
        for step in steps:
            ckpt.save(step, filled(step + offset))


def test_a_job_that_did_not_restore_may_only_save_above_the_latest_step(site):
    policy = site.policy(host={}, nvme={})
    run_job(policy, 10)
    with tierctl.Checkpointer(policy) as ckpt:
        for step in (1, 10):
            with pytest.raises(tierctl.Refused, match=r"already at step 10.*restore.*rollback.*another"):
                ckpt.save(step, filled(step))
        ckpt.save(11, filled(11))
    assert site.steps("nvme") == [10, 11]


def test_a_job_is_refused_even_if_the_run_began_after_it_opened(site):
    policy = site.policy(host={}, nvme={})
    late = tierctl.Checkpointer(policy)
    run_job(policy, 10)
    late.save(1, filled(1))
    with pytest.raises(tierctl.Refused, match="already at step 10"):
        late.close()
    assert site.steps("nvme") == [10]


def test_latest_and_its_fallback_follow_the_line_of_the_job_that_went_back(site):
    policy = site.policy(nvme={})
    run_job(policy, 500, 700)
    run_job(policy, 550, start=500)
    assert tierctl.load(policy)["step"] == 550
    site.flip("nvme", 550)
    assert tierctl.load(policy)["step"] == 500


def test_a_job_can_go_back_without_closing(site):
    policy = site.policy(host={}, nvme={"keep": {"last": 2}})
    with tierctl.Checkpointer(policy) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step)).wait()
        ckpt.restore(filled(0), 1)
        ckpt.save(2, filled(102))
    assert site.steps("nvme") == [1, 2]
    assert_same(tierctl.load(policy), filled(102))


def test_a_step_that_is_saved_again_supersedes_the_earlier_on_every_tier(site):
    policy = site.policy(host={}, nvme={}, lustre={})
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(20, filled(1)).wait()
        ckpt.save(20, filled(2))
    for tier in ("nvme", "lustre"):
        assert_same(tierctl.load(site.root(tier) / "run", 20), filled(2))


@pytest.mark.parametrize("first", ["host", "nvme"])
def test_a_replaced_job_cannot_save_until_it_restores(site, first):
    policy = site.policy(**{first: {}}, lustre={})
    with tierctl.Checkpointer(policy) as old, tierctl.Checkpointer(policy) as new:
        old.save(1, filled(1)).wait()
        new.restore(filled(0))
        new.save(2, filled(2)).wait()
        with pytest.raises(tierctl.Replaced, match="has taken over"):
            old.save(3, filled(3)).wait()
        new.close()
        assert old.restore(filled(0)).step == 2
        old.save(3, filled(103))
    assert_same(tierctl.load(policy), filled(103))


def test_a_job_that_is_replaced_from_another_node_deletes_nothing_more(site):
    elsewhere = tierctl.load_policy(site.policy(lustre={}))
    old = tierctl.Checkpointer(site.policy(host={}, lustre={"keep": {"last": 1}}))
    old.save(1, filled(1)).wait()
    run_job(elsewhere, 2, 3, start="latest")
    with pytest.raises(tierctl.Replaced):
        old.save(4, filled(4))
        old.wait()  # Unlike a handle's wait, this lists the tiers again.
    for call in (lambda: old.save(5, filled(5)), old.wait, old.close):
        with pytest.raises(tierctl.Replaced):
            call()
    assert site.steps("lustre")[:3] == [1, 2, 3]
    assert tierctl.load(site.policy_file)["step"] == 3


def test_while_home_is_down_saves_go_on_nothing_shared_is_deleted_and_marks_follow(site, caplog):
    last = {"keep": {"last": 1}}
    policy = site.policy(nvme=last, lustre={"faulty": True, **last}, archive=last)
    run_job(policy, 1)
    with tierctl.Checkpointer(policy) as ckpt:
        with site.fault("lustre", "Unreachable"):
            assert ckpt.restore(filled(0)).step == 1
            for step in (2, 3):
                ckpt.save(step, filled(step)).wait("archive")
            with pytest.raises(tierctl.SaveFailed, match='step 3 did not reach tier "lustre"'):
                ckpt.wait()
            assert site.steps("archive") == [1, 2, 3]
        wait_for(lambda: site.steps("lustre") == site.steps("archive") == [3], "the mover to catch up")
        assert len(list(site.root("lustre").glob("run/marks/start-*"))) == 2
    assert 'tier "lustre"' in caplog.text
