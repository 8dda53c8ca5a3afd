"""What follows when the newest checkpoint cannot be read, for one process and for many."""

import pytest

import tierctl
from support.commands import save_steps
from support.ranks import node_policy, outcomes_of, results_of
from support.training import filled

MANY_BLOCKS = 20 << 20


def test_a_state_that_was_partly_overwritten_is_not_saved(site):
    site.policy(lustre={})
    save_steps(site, [1, 2], size=MANY_BLOCKS)
    site.flip("lustre", 2)
    state = filled(0, MANY_BLOCKS)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        with pytest.raises(tierctl.Corrupt, match=r"partly overwritten.*refuses to save"):
            ckpt.restore(state, 2)
        ckpt.restore(state, 1, only="step")
        with pytest.raises(tierctl.Refused, match=r"partly overwritten the state \(weights\)"):
            ckpt.save(3, state)
        assert ckpt.restore(state).step == 1
        ckpt.save(3, state)


def test_a_restore_that_changed_nothing_is_no_obstacle(site):
    site.policy(lustre={})
    save_steps(site, [1])
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        with pytest.raises(tierctl.Mismatch) as failure:
            ckpt.restore(filled(0, size=5))
        assert "overwritten" not in str(failure.value)
        ckpt.save(2, filled(2))


@pytest.mark.slow
def test_many_ranks_fall_back_thaw_and_refuse_as_one_process_does(site):
    node_policy(site, lustre={}, archive={"faulty": True})
    saving = """
        import torch
        with tierctl.Checkpointer(policy) as ckpt:
            for step in (1, 2):
                ckpt.save(step, {"weights": torch.full((count,), 10.0 * step + rank)}).wait()
    """
    results_of(site, "ab", saving, count=1000)
    site.flip("lustre", 2, "part-00001.safetensors")
    restoring = """
        import shutil, torch
        state, result = {"weights": torch.zeros(count)}, []

        def attempt(call, *arguments):
            try:
                result.append(call(*arguments).step)
            except tierctl.Error as error:
                result.append((type(error).__name__, "partly overwritten" in str(error)))

        with tierctl.Checkpointer(policy) as ckpt:
            attempt(ckpt.restore, state, 2)
            attempt(ckpt.save, 3, state)
            attempt(ckpt.restore, state)
            assert state["weights"].eq(10 + rank).all()
            if rank == 0:
                shutil.rmtree(damaged)
            attempt(ckpt.restore, state)
    """
    with site.fault("archive", "Frozen", "read", "*.safetensors"):
        outcomes = outcomes_of(site, "ab", restoring, count=1000, damaged=site.copies("lustre", 2)[0])
    for outcome in outcomes:
        assert outcome.result == [("Frozen", True), ("Refused", True), 1, ("Frozen", False)], (
            outcome.traceback
        )
        assert "using step 1" in outcome.warnings[0]
