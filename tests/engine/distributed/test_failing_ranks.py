"""A rank that fails, dies or disagrees gives every other one an error that names it."""

import signal

import pytest

import tierctl
from support.ranks import Job, node_policy, outcomes_of, results_of

SHORT_TIMEOUT = {"timeout": "3s"}
"""For the wait that is meant to fail. A mover can take longer than this to start, so other waits say 60."""
SAVE = """
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(filled(0))
        for step in steps:
            ckpt.save(step, filled(step) | {"own": torch.full((9,), rank)}).wait()
"""
RESTORE = """
    with tierctl.Checkpointer(policy) as ckpt:
        state = filled(0) | {"own": torch.full((9,), -1)}
        result = ckpt.restore(state).step
    assert state["weights"].eq(result).all() and state["own"].eq(rank).all()
"""
FAULTY_RANK = """
    class Faulty:
        def state_dict(self):
            return self.act("save")

        def load_state_dict(self, state):
            self.act("restore")

        def act(self, call):
            if armed and rank == culprit and call == during:
                if fault == "fails":
                    raise ValueError("broken on purpose")
                os.kill(os.getpid(), signal.SIGKILL)
            return {}

    armed, state = False, filled(1) | {"faulty": Faulty()}
    dist.barrier()
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, state).wait(timeout=60)
        ckpt.wait(timeout=60)
        dist.barrier()
        armed = True
        ckpt.save(2, state).wait() if during == "save" else ckpt.restore(state)
"""


@pytest.mark.parametrize("during", ["save", "restore"])
@pytest.mark.parametrize(("fault", "culprit"), [("fails", 0), ("fails", 2), ("dies", 0), ("dies", 2)])
def test_a_rank_that_fails_or_dies_is_named_to_the_others(site, during, fault, culprit):
    node_policy(site, SHORT_TIMEOUT if fault == "dies" else {}, host={}, lustre={})
    outcomes = outcomes_of(site, "abb", FAULTY_RANK, during=during, fault=fault, culprit=culprit)
    assert outcomes.pop(culprit).status == (-signal.SIGKILL if fault == "dies" else 0)
    for outcome in outcomes:
        assert isinstance(outcome.error, tierctl.Error), outcome
        assert f"rank {culprit}" in str(outcome.error)
        assert fault == "dies" or "broken on purpose" in str(outcome.error)
    site.wait_for_processes()
    assert site.steps("lustre") == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("ckpt.save(7 + rank, filled(7)).wait()", "rank 1 reached the save of step 8"),
        ("ckpt.restore(filled(0), 1 if rank else 'latest')", "rank 1 reached a restore of 1"),
        ("ckpt.restore(filled(0)) if rank else ckpt.save(2, filled(2)).wait()", "rank 1 reached a restore"),
    ],
)
def test_ranks_that_disagree_all_raise_and_seal_nothing(site, call, message):
    node_policy(site, host={}, lustre={})
    program = f"""
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, filled(1)).wait()
            {call}
    """
    for outcome in outcomes_of(site, "ab", program):
        assert isinstance(outcome.error, tierctl.RankFailed) and message in str(outcome.error)
    site.wait_for_processes()
    assert site.steps("lustre") == [1]


def test_a_rank_that_skips_a_save_is_named(site):
    node_policy(site, SHORT_TIMEOUT, host={}, lustre={})
    program = """
        dist.barrier()
        ckpt = tierctl.Checkpointer(policy)
        if rank != 1:
            with pytest.raises(tierctl.RankFailed) as caught:
                ckpt.save(1, filled(1)).wait()
            result = str(caught.value)
        dist.barrier()
    """
    first, _, last = results_of(site, "aab", program)
    assert "rank 1 did not reach the save of step 1" in first and "rank 1 did not reach" in last


def test_a_checkpointer_on_one_rank_alone_points_to_distributed_false(site):
    usual = node_policy(site, lustre={}).rename(site.folder / "usual.yaml")
    node_policy(site, {"timeout": "1s"}, lustre={})
    program = """
        if rank == 0:
            with pytest.raises(tierctl.RankFailed, match="rank 1 opened no .* distributed=False"):
                tierctl.Checkpointer(policy)
            with tierctl.Checkpointer(usual, distributed=False) as ckpt:
                ckpt.save(1, filled(1))
        dist.barrier()
    """
    results_of(site, "ab", program, usual=usual)
    assert site.steps("lustre") == [1]


def test_a_state_that_fits_on_one_rank_only_changes_on_none(site):
    node_policy(site, lustre={})
    results_of(site, "ab", SAVE, steps=[1])
    program = """
        state = filled(0, 1000 + rank)
        with tierctl.Checkpointer(policy) as ckpt, pytest.raises(tierctl.Mismatch, match="rank 1: weights"):
            ckpt.restore(state)
        assert not state["weights"].any() and state["step"] == 0
    """
    results_of(site, "ab", program)


def test_ranks_fall_back_together_past_each_others_damage(site):
    node_policy(site, host={}, nvme={}, lustre={})
    results_of(site, "ab", SAVE, steps=[1, 2, 3])

    def damage(step, part):
        files = list(site.folder.rglob(f"step-{step:08d}-*/part-{part:05d}.safetensors"))
        assert len(files) == 2
        for file in files:
            data = file.read_bytes()
            file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))

    damage(3, 0)
    damage(2, 1)
    for outcome in outcomes_of(site, "ab", RESTORE):
        assert outcome.result == 1 and not outcome.error
        assert all(any(f"step {step} cannot" in text for text in outcome.warnings) for step in (2, 3))
    damage(1, 1)
    assert [type(outcome.error) for outcome in outcomes_of(site, "ab", RESTORE)] == [tierctl.Corrupt] * 2


def test_a_full_disk_at_the_seal_reaches_all_ranks_and_blocks_no_restart(site):
    node_policy(site, lustre={"faulty": True})
    with site.fault("lustre", "Full", "write", "*/step-00000020-*/manifest.json"):
        for outcome in outcomes_of(site, "ab", SAVE, steps=[10, 20]):
            assert isinstance(outcome.error, tierctl.SaveFailed)
            assert "step 20" in str(outcome.error) and "injected Full" in str(outcome.error)
    assert results_of(site, "ab", RESTORE) == [10, 10]
    results_of(site, "ab", SAVE, steps=[20, 30])
    assert site.steps("lustre") == [10, 20, 30]
    site.cli("verify")


@pytest.mark.parametrize("passes", [True, False])
def test_files_that_one_node_cannot_see_never_split_the_ranks(site, passes):
    node_policy(site, lustre={"faulty": True})
    results_of(site, "ab", SAVE, steps=[1, 2])
    fault = site.fault("lustre", "Missing", "read", "*/step-00000002-*", node="b")
    with Job(site, "ab", RESTORE) as job:
        if passes:
            fault.wait_until_hit()
            fault.clear()
        outcomes = job.outcomes()
    assert [(o.result, bool(o.warnings)) for o in outcomes] == [(2, False) if passes else (1, True)] * 2


@pytest.mark.parametrize("during", ["save", "restore"])
def test_a_rank_that_hangs_in_the_states_own_code_is_named(site, during):
    node_policy(site, SHORT_TIMEOUT, host={}, lustre={})
    program = FAULTY_RANK.replace("os.kill(os.getpid(), signal.SIGKILL)", "wait_for(told.exists)")
    told = site.folder / "told"
    with Job(site, "ab", program, during=during, fault="hangs", culprit=1, told=told) as job:
        job.processes[0].join(60)
        assert job.processes[0].exitcode == 0
        told.touch()
        assert "rank 1 did not reach" in str(job.outcomes()[0].error)


def test_a_save_is_committed_while_a_rank_waits_on_the_store(site):
    node_policy(site, host={}, lustre={})
    program = """
        store = dist.distributed_c10d._get_default_store()
        with tierctl.Checkpointer(policy) as ckpt:
            handle = ckpt.save(1, filled(1))
            if rank == 0:
                handle.wait()
                store.set("go", "on")
            store.get("go")
    """
    results_of(site, "ab", program)
    assert site.steps("lustre") == [1]
