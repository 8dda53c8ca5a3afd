"""Each kind of parallelism resumes exactly, and its checkpoints can be restored under the others.

Starting ranks is slow, so one launch saves or resumes several runs, one after another.
"""

import shutil

import pytest

import tierctl
from support.parallel import gathered, parallel_state
from support.ranks import node_policy, results_of, steps_on, wipe_node
from support.training import assert_same

pytestmark = pytest.mark.slow

LAST = {"keep": {"last": 1}}
SAVE = """
    result = {}
    for policy, kind in runs.items():
        state, seed = parallel_state(kind), 0 if "tp" in kind else rank
        with tierctl.Checkpointer(policy) as ckpt:
            assert ckpt.restore(state) is None, kind
            for step in (1, 2, 3):
                train_on(state, [step], seed)
                ckpt.save(step, state)
            saved = gathered(state)
            train_on(state, [4, 5], seed)
        result[policy] = {"step 3": saved, "step 5": gathered(state)}
"""
RESUME = """
    result = {}
    for policy, kind in runs.items():
        state, seed = parallel_state(kind, seed=1), 0 if "tp" in kind else rank
        with tierctl.Checkpointer(policy) as ckpt:
            restored = ckpt.restore(state)
        found = gathered(state)
        train_on(state, [4, 5], seed)
        result[policy] = {"tier": restored.tier, "step 3": found, "step 5": gathered(state)}
"""


def policy_of(site, run, save=None, **tiers):
    """Writes a separate policy file for that run, and returns its path."""
    return str(
        node_policy(site, save, run=run.replace("+", "-"), **tiers).rename(site.folder / f"{run}.yaml")
    )


@pytest.mark.parametrize("kinds", [["ddp", "zero", "tp"], ["fsdp", "hsdp", "fsdp+tp"]], ids=" ".join)
def test_four_ranks_on_two_nodes_resume_exactly(site, kinds):
    tiers = {"host": {}, "nvme": LAST, "lustre": LAST}
    runs = {policy_of(site, kind, {"snapshot": "lazy"}, **tiers): kind for kind in kinds}
    control = results_of(site, "aabb", SAVE, runs=runs)
    assert (
        steps_on(site, "nvme", "a") == steps_on(site, "nvme", "b") == site.steps("lustre") == [3] * len(runs)
    )
    resumed = results_of(site, "aabb", RESUME, runs=runs)
    for policy, kind in runs.items():
        for expected, actual in zip(control, resumed, strict=True):
            assert actual[policy]["tier"] == "nvme", kind
            assert_same(actual[policy]["step 5"], expected[policy]["step 5"], kind)
        if kind != "zero":
            with tierctl.Checkpointer(policy) as ckpt:
                ckpt.restore(state := parallel_state("plain", seed=2))
            assert_same(gathered(state), control[0][policy]["step 3"], kind)


def test_a_checkpoint_is_restored_under_another_parallelism(site):
    cases = [
        ("ddp", "ab", "fsdp+tp"),
        ("fsdp", "abb", "ddp"),
        ("fsdp+tp", "aabb", "hsdp"),
        ("plain", "a", "fsdp"),
    ]
    runs, expected = {}, {}
    for saved, nodes, restored in cases:
        policy = policy_of(site, saved, host={}, lustre=LAST | {"compress": "zstd"})
        expected |= results_of(site, nodes, SAVE, runs={policy: saved})[0]
        runs[policy] = restored
    for actual in results_of(site, "aabb", RESUME, runs=runs):
        for policy in runs:
            assert_same(actual[policy]["step 3"], expected[policy]["step 3"], policy)


def test_nodes_get_their_parts_from_their_peers(site):
    policy = policy_of(site, "run", host={}, nvme=LAST | {"replicas": 2}, lustre={"faulty": True})
    control = results_of(site, "aabb", SAVE, runs={policy: "fsdp"})[0][policy]
    site.wait_for_processes()
    backups = {
        tier: shutil.copytree(site.root(tier), site.folder / f"{tier}.saved") for tier in ("nvme", "lustre")
    }
    for lost, nodes in [("b", "aacc"), ("a", "ccbb"), ("none", "bbaa")]:
        site.wipe("host", *backups)
        for tier, backup in backups.items():
            shutil.copytree(backup, site.root(tier))
        wipe_node(site, lost)
        with site.fault("lustre", "Unreachable", "read", "*/part-*") as fault:
            resumed = results_of(site, nodes, RESUME, runs={policy: "fsdp"})[0][policy]
        assert not fault.was_hit and resumed["tier"] == "nvme", nodes
        assert_same(resumed["step 5"], control["step 5"], nodes)
