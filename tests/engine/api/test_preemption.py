"""`due` gives the same answer on all ranks, and a signal to one of them stops all at one step."""

import os
import re
import signal

import pytest

import tierctl
from support.ranks import Job, node_policy, results_of, steps_on
from support.training import filled
from support.waiting import wait_for

pytestmark = pytest.mark.slow

ON_SIGNAL = {"every": "1h", "on_signal": "SIGTERM", "grace": "60s"}
LOOP = """
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    with tierctl.Checkpointer(policy) as ckpt:
        for step in range(1, 100_000):
            dist.barrier()
            if step == 7 and rank == signalled:
                os.kill(os.getpid(), signal.SIGTERM)
            if ckpt.due(step):
                ckpt.save(step, filled(step))
            if ckpt.stopping:
                break
    result = step, bool(heard)
"""


@pytest.mark.parametrize("signalled", [0, 2])
def test_a_signal_to_one_rank_saves_one_step_on_all(site, signalled):
    node_policy(site, ON_SIGNAL, host={}, nvme={}, lustre={"every": "1000 steps"})
    steps, heard = zip(*results_of(site, "abb", LOOP, signalled=signalled), strict=True)
    assert steps[0] >= 7 and {*steps} == {*site.steps("lustre")} and len({*steps}) == 1
    assert heard == tuple(rank == signalled for rank in range(3))


@pytest.mark.parametrize("nodes", ["a", "ab"])
def test_the_grace_goes_to_the_first_tier_that_outlives_the_node(site, nodes):
    node_policy(site, ON_SIGNAL, host={}, nvme={"faulty": True}, lustre={}, archive={"faulty": True})
    stuck = [site.fault(tier, "hang", "write", "*/part-*") for tier in ("nvme", "archive")]
    with Job(site, nodes, LOOP, signalled=0) as job:
        steps = wait_for(lambda: site.steps("lustre"))
        assert not steps_on(site, "nvme", "a")
        for fault in stuck:
            fault.clear()
        assert {(outcome.error, outcome.result[0]) for outcome in job.outcomes()} == {(None, *steps)}
    assert site.steps("archive") == steps


def test_a_grace_that_runs_out_is_an_error(site):
    site.policy(ON_SIGNAL | {"grace": "0.5s"}, host={}, lustre={"faulty": True})
    with site.fault("lustre", "hang", "write", "*/part-*"):
        ckpt = tierctl.Checkpointer(site.policy_file)
        os.kill(os.getpid(), signal.SIGTERM)
        assert ckpt.due(1) and ckpt.stopping
        ckpt.save(1, filled(1)).wait("host")
        with pytest.raises(tierctl.Timeout, match="step 1"):
            ckpt.close()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    site.wait_for_processes()
    assert site.steps("lustre") == [1]


def test_due_by_the_clock_is_the_same_on_ranks_that_drift_apart(site):
    node_policy(site, {"every": "0.05s"}, host={}, lustre={"keep": {"last": 1}})
    program = """
        import itertools, random
        result = []
        with tierctl.Checkpointer(policy) as ckpt:
            for step in itertools.count(1):
                time.sleep(random.Random(f"{rank} {step}").random() / 100)
                if ckpt.due(step):
                    ckpt.save(step, filled(step))
                    result.append(step)
                if len(result) == 5:
                    break
    """
    first, *others = results_of(site, "abb", program)
    assert others == [first, first] and site.steps("lustre") == first[-1:]


def test_due_waits_for_no_rank_that_is_behind(site):
    node_policy(site, ON_SIGNAL, lustre={})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            for turn in range(size):
                if turn == rank:
                    result = [ckpt.due(step) for step in range(1, 20)]
                dist.barrier()
    """
    assert results_of(site, "ab", program) == [[False] * 19] * 2


def test_a_failed_rank_that_is_told_to_end_does_not_wait_for_a_dead_one(site):
    node_policy(site, ON_SIGNAL | {"grace": "1s"}, host={}, lustre={})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            dist.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            ckpt.save(1, filled(1))
            os.kill(os.getpid(), signal.SIGTERM)
            raise RuntimeError("the collective has failed")
    """
    with Job(site, "ab", program) as job:
        survivor, _ = job.outcomes(timeout=45)  # A silent rank is given 60 s.
    assert re.search("step 1 was (not sealed on any tier within|sealed on no tier)", survivor.warnings[0])
    assert survivor.status == 0


@pytest.mark.parametrize("stopping", [True, False])
def test_a_close_that_times_out_before_the_first_seal_still_loses_nothing(site, stopping):
    node_policy(site, ON_SIGNAL | {"grace": "0.001s"}, host={"faulty": True}, lustre={"every": "1h"})
    program = """
        ckpt = tierctl.Checkpointer(policy)
        ckpt.save(1, filled(1)).wait()
        if stopping:
            os.kill(os.getpid(), signal.SIGTERM)
            assert ckpt.due(3)
        handle = ckpt.save(3, filled(3))
        with pytest.raises(tierctl.Timeout):
            ckpt.close(None if stopping else 0)
        dist.barrier()
        fault.clear()
        handle.id
    """
    fault = site.fault("host", "hang", "write", "*/step-00000003-*")
    results_of(site, "ab", program, stopping=stopping, fault=fault)
    site.wait_for_processes()
    assert site.steps("lustre") == [1, 3]
