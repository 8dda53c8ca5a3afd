"""A tier that hangs does not hold up an evaluation whose scores go to a checkpoint."""

import pytest

import tierctl
from support.waiting import wait_for
from tierctl.engine.integrations import scores


@pytest.mark.parametrize("promote", ["nightly", "auto"])
def test_scores_arrive_although_the_last_tier_hangs(site, monkeypatch, promote):
    policy = site.policy(lustre={}, archive={"faulty": True, "promote": promote, "timeout": "1h"})
    with tierctl.Checkpointer(policy) as ckpt:
        handle = ckpt.save(1, {"step": 1})
    if promote == "auto":
        monkeypatch.setattr(scores, "_MAX_STALL", 0.1)
    with site.fault("archive", "hang") as fault:
        scores.add_scores(ckpt.policy, handle, {"score": 3})
        assert promote == "auto" or not fault.was_hit
    wait_for(lambda: site.json("ls")[0]["metrics"] == {"score": 3})
