"""Waiting for, closing with and flushing to a tier that takes only weights."""

import pytest
import torch

import tierctl
from support.components import steps_of_weights

STATE = {"model": {"weight": torch.ones(3)}, "moments": torch.ones(3)}
WEIGHTS = {"keep_weights": {"last": 2}}


@pytest.mark.parametrize("tier", ["archive", None])
def test_a_handle_waits_for_the_weights_and_for_all_of_a_pinned_checkpoint(site, tier):
    site.policy(host={}, nvme={}, archive=WEIGHTS | {"faulty": True})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        with site.fault("archive", "hang", "write", "*/part-*"):
            handle = ckpt.save(1, STATE)
            with pytest.raises(tierctl.errors.Timeout):
                handle.wait(tier, timeout=0.5)
        handle.wait(tier)
        assert (site.steps("archive"), steps_of_weights(site, "archive")) == ([], [1])
        ckpt.save(2, STATE, pin="v1").wait(tier)
        assert site.steps("archive") == [2]


def test_a_tier_that_keeps_other_checkpoints_whole_says_that_it_took_only_the_weights(site):
    site.policy(nvme={}, archive=WEIGHTS | {"keep": {"milestones": {"step": 10}}})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        first = ckpt.save(10, STATE)
        first.wait("archive")
        second = ckpt.save(11, STATE)
        with pytest.raises(tierctl.errors.Refused, match="takes only the weights of step 11"):
            second.wait("archive")


def test_weights_that_do_not_arrive_fail_the_wait_and_the_close(site):
    site.policy(nvme={}, archive=WEIGHTS | {"faulty": True})
    site.fault("archive", "Denied", "write", "*/part-*")
    ckpt = tierctl.Checkpointer(site.policy_file)
    handle = ckpt.save(1, STATE)
    for call in (lambda: handle.wait("archive"), ckpt.wait, ckpt.close):
        with pytest.raises(tierctl.errors.SaveFailed, match='step 1 did not reach tier "archive"'):
            call()


@pytest.mark.slow
def test_a_preemption_flushes_the_whole_checkpoint_and_it_stays(site):
    site.policy({"on_signal": ["SIGTERM"]}, host={}, nvme={}, archive=WEIGHTS)
    program = """
        import os, signal, sys, torch, tierctl
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            os.kill(os.getpid(), signal.SIGTERM)
            step = next(step for step in range(1, 10**9) if ckpt.due(step))
            ckpt.save(step, {"model": {"weight": torch.ones(3)}, "moments": torch.ones(3)})
    """
    site.run(program, forked=True)
    site.wipe("host", "nvme")
    site.cli("prune")
    assert tierctl.load(site.policy_file)["moments"].eq(1).all()
