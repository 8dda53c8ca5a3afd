"""`every: auto` adapts the interval between saves to what they cost."""

import time

import pytest
from pytest import approx

import tierctl
from support.ranks import results_of
from support.training import filled
from support.waiting import wait_for
from tierctl.policies.planning.cadence import daly

pytestmark = pytest.mark.slow

AUTO = {"every": "auto", "mtbf": "10ms", "min_interval": "1ms"}


class Slow:
    def __init__(self, seconds):
        self.seconds = seconds

    def state_dict(self):
        time.sleep(self.seconds)  # What a save costs.
        return {}

    def load_state_dict(self, state):
        pass


def test_the_interval_follows_what_saves_cost(site):
    with tierctl.Checkpointer(site.policy(AUTO | {"mtbf": "2s"}, host={}, lustre={})) as ckpt:
        wait_for(lambda: ckpt.due(1), "the first save, which shows the cost")
        for step, cost in enumerate([0, 0.25, 0.25], 1):
            ckpt.save(step, {"slow": Slow(cost)})
        saved = time.monotonic()
        wait_for(lambda: ckpt.due(4), "Daly's interval")
        assert time.monotonic() - saved >= daly(0.25, 2) - 0.01
    pacing = site.json("status")["pacing"]
    assert pacing["cost_seconds"] >= 0.25 and pacing["daly_seconds"] == approx(
        daly(pacing["cost_seconds"], 2)
    )
    assert pacing["interval_seconds"] == max(pacing["daly_seconds"], pacing["drain_seconds"])
    assert "(auto); a save costs" in site.cli("status").stdout


def test_no_save_is_due_while_the_last_drains_but_a_dead_or_thinned_tier_holds_up_none(site):
    policy = site.policy(AUTO, host={}, lustre={"faulty": True}, archive={"faulty": True, "every": "1h"})
    with tierctl.Checkpointer(policy) as ckpt, site.fault("archive", "hang", "write", "*.safetensors"):
        with site.fault("lustre", "hang", "write", "*.safetensors") as fault:
            ckpt.save(1, filled(1))
            saved = time.monotonic()
            fault.wait_until_hit()
            wait_for(lambda: ckpt.due(2) or time.monotonic() - saved > 0.5, "far more than Daly's interval")
            assert not ckpt.due(2)
        wait_for(lambda: ckpt.due(2), "the drain to end")
        assert site.steps("lustre") == [1]
        with site.fault("lustre", "Unreachable"):
            ckpt.save(2, filled(2))
            wait_for(lambda: ckpt.due(3), "the copy to fail")


def test_max_interval_wins_over_a_slow_drain(site, caplog):
    policy = site.policy(AUTO | {"max_interval": "0.3s"}, host={}, lustre={"faulty": True})
    with tierctl.Checkpointer(policy) as ckpt, site.fault("lustre", "hang", "write", "*.safetensors"):
        ckpt.save(1, filled(1))
        wait_for(lambda: ckpt.due(2), "the bound")
        assert "within save.max_interval" in caplog.text


def test_all_ranks_save_at_the_same_steps_and_the_slowest_sets_the_cost(site):
    site.policy(AUTO, host={}, lustre={})
    program = """
        import itertools, time
        class Slow:
            state_dict = lambda self: time.sleep(0.2 * rank) or {}
            load_state_dict = print
        result = []
        with tierctl.Checkpointer(policy) as ckpt:
            for step in itertools.takewhile(lambda _: len(result) < 3, itertools.count(1)):
                dist.barrier()
                if ckpt.due(step):
                    result.append(ckpt.save(step, {"slow": Slow()}).step)
    """
    first, second = results_of(site, "aa", program)
    assert first == second == site.steps("lustre")
    assert site.json("status")["pacing"]["cost_seconds"] >= 0.2


def test_status_shows_the_mtbf_seen_so_far(site):
    policy = site.policy(lustre={})
    for step in (1, 2):
        with pytest.raises(ZeroDivisionError), tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(step, filled(step))
            raise ZeroDivisionError
    program = """
        import os, sys, tierctl
        tierctl.Checkpointer(sys.argv[1]).save(3, {}).wait()
        os._exit(0)
    """
    site.run(program, forked=True)
    before = site.json("status")["pacing"]
    assert before["failures"] == 3
    waited = time.monotonic()
    wait_for(lambda: time.monotonic() - waited > 3 * before["mtbf_seen_seconds"], "a wait in the queue")
    resumed = time.monotonic()
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(4, filled(4)).wait()
        ckpt.restore(filled(4))
        ckpt.save(5, filled(5))
    ran, pacing = time.monotonic() - resumed, site.json("status")["pacing"]
    assert (
        pacing["failures"] == 3 and 0 < pacing["mtbf_seen_seconds"] <= before["mtbf_seen_seconds"] + ran / 3
    )
    assert "3 failures so far, an MTBF of" in site.cli("status").stdout


@pytest.mark.parametrize(
    ("save", "words"),
    [
        ({"every": "Auto"}, "add one like mtbf"),
        ({"every": "1h", "max_interval": "2h"}, "bound of every: auto"),
        ({"every": "auto", "mtbf": "1d", "max_interval": "30s"}, "min_interval is 1m"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(site, save, words):
    with pytest.raises(tierctl.PolicyError, match=words):
        tierctl.load_policy(site.policy(save, lustre={}))
