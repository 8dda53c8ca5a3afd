"""Every release must open the run stored in format 2. Fix the product, never the stored run."""

import pytest
from release import stored_run
from release.stored_run import STORED, tuned_state

import tierctl
from support.components import bases, steps_of_weights
from support.training import assert_same


@pytest.fixture
def old(site):
    stored_run.copy_to(site, STORED / "format-2", archive={"training_access": True})
    return site


def test_it_is_listed_and_intact(old):
    listed = [(entry["step"], entry["tiers"], entry["weights_only"]) for entry in old.json("ls")]
    assert listed == [(60, ["lustre"], []), (50, ["lustre", "archive"], []), (40, [], ["lustre"])]
    assert not old.cli("verify").stderr


@pytest.mark.parametrize("step", [40, 50, 60])
def test_the_weights_of_every_step_are_loaded(old, step):
    loaded = tierctl.load(old.policy_file, step, keys="model")["model"]
    assert_same(dict(loaded), dict(tuned_state(step)["model"].state_dict()))


def test_a_job_resumes_and_goes_on_with_the_same_base(old):
    state = tuned_state(0, blank=True)
    lustre = {"compress": "zstd", "keep": {"last": 1}, "keep_weights": {"last": 3}}
    with tierctl.Checkpointer(old.policy({"incremental": True}, lustre=lustre)) as ckpt:
        assert ckpt.restore(state).step == 60
        ckpt.save(70, state)
    assert_same(state["moments"], tuned_state(60)["moments"])
    assert_same(state["model"].state_dict(), tuned_state(60)["model"].state_dict())
    assert (old.steps("lustre"), steps_of_weights(old, "lustre")) == ([70], [50, 60, 70])
    assert len(bases(old, "lustre")) == 1
