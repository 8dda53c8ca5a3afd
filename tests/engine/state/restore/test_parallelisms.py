"""Each kind of parallelism resumes exactly, and carries over to the others."""

import pytest

import tierctl
from support.parallel import gathered, parallel_state
from support.ranks import node_policy, results_of, steps_on, wipe_node
from support.training import assert_same

pytestmark = pytest.mark.slow

LAST = {"keep": {"last": 1}}
SAVE = """
    state, seed = parallel_state(kind), 0 if "tp" in kind else rank
    with tierctl.Checkpointer(policy) as ckpt:
        assert ckpt.restore(state) is None
        for step in (1, 2, 3):
            train_on(state, [step], seed)
            ckpt.save(step, state)
        saved = gathered(state)
        train_on(state, [4, 5], seed)
    result = saved, gathered(state)
"""
RESUME = """
    state, seed = parallel_state(kind, seed=1), 0 if "tp" in kind else rank
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state)
    found = gathered(state)
    train_on(state, [4, 5], seed)
    result = restored.tier, found, gathered(state)
"""


@pytest.mark.parametrize("kind", ["ddp", "zero", "fsdp", "hsdp", "tp", "fsdp+tp"])
def test_four_ranks_on_two_nodes_resume_exactly(site, kind):
    node_policy(site, {"snapshot": "lazy"}, host={}, nvme=LAST, lustre=LAST)
    control = results_of(site, "aabb", SAVE, kind=kind)
    assert (steps_on(site, "nvme", "a"), steps_on(site, "nvme", "b"), site.steps("lustre")) == ([3], [3], [3])
    for (_, expected), (tier, _, actual) in zip(
        control, results_of(site, "aabb", RESUME, kind=kind), strict=True
    ):
        assert tier == "nvme"
        assert_same(actual, expected)
    if kind != "zero":
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            ckpt.restore(state := parallel_state("plain", seed=2))
        assert_same(gathered(state), control[0][0])


@pytest.mark.parametrize(
    ("saved", "ranks", "restored"),
    [("ddp", "ab", "fsdp+tp"), ("fsdp", "abb", "ddp"), ("fsdp+tp", "aabb", "hsdp"), ("plain", "a", "fsdp")],
)
def test_a_checkpoint_carries_over_to_another_layout(site, saved, ranks, restored):
    node_policy(site, host={}, lustre=LAST | {"compress": "zstd"})
    expected = results_of(site, ranks, SAVE, kind=saved)[0][0]
    for _, actual, _ in results_of(site, "aabb", RESUME, kind=restored):
        assert_same(actual, expected)


@pytest.mark.parametrize(("lost", "nodes"), [("b", "aacc"), ("a", "ccbb"), ("none", "bbaa")])
def test_nodes_get_their_parts_from_their_peers(site, lost, nodes):
    node_policy(site, host={}, nvme=LAST | {"replicas": 2}, lustre={"faulty": True})
    control = results_of(site, "aabb", SAVE, kind="fsdp")
    wipe_node(site, lost)
    with site.fault("lustre", "Unreachable", "read", "*/part-*") as fault:
        resumed = results_of(site, nodes, RESUME, kind="fsdp")
    assert not fault.was_hit and resumed[0][0] == "nvme"
    assert_same(resumed[0][2], control[0][1])
