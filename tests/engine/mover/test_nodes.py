"""Nodes that lag, see only their own tiers, or are lost; and what they ask of a shared tier."""

import os
import shutil
from collections import Counter

import pytest

from support.ranks import Job, node_policy, outcomes_of, results_of, steps_on, wipe_node
from support.training import assert_same
from support.waiting import wait_for

pytestmark = pytest.mark.slow

LAST = {"keep": {"last": 2}}
TRAIN = """
    state = parallel_state(kind, width=width)
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state)
        for step in steps:
            train_on(state, [step], rank)
            ckpt.save(step, state)
    result = restored and (restored.step, restored.tier), gathered(state)
"""


def train(site, nodes, steps=(), kind="fsdp", width=16):
    return results_of(site, nodes, TRAIN, kind=kind, steps=steps, width=width)


def test_saves_on_every_step_leave_the_trainings_collectives_alone(site):
    node_policy(site, {"every": "0.000001s"}, host={}, nvme=LAST, lustre=LAST)
    program = """
        import random
        with tierctl.Checkpointer(policy) as ckpt:
            for step in range(1, 21):
                time.sleep(rank * random.random() / 50)
                total = torch.full((100,), float(step + rank))
                dist.all_reduce(total)
                assert total.eq(2 * step + 1).all()
                ckpt.due(step)
                ckpt.save(step, {"total": total})
    """
    results_of(site, "ab", program)
    assert site.steps("lustre") == steps_on(site, "nvme", "a") == steps_on(site, "nvme", "b") == [19, 20]
    site.cli("verify")


@pytest.mark.parametrize("tiers", [{}, {"nvme": LAST}], ids=["directly", "by the movers"])
def test_each_checkpoint_is_sealed_once_whichever_node_lags(site, tiers):
    node_policy(site, **tiers, lustre={"faulty": True})
    site.fault("lustre", 0.03, "write", "*/step-*[02468]-g*/part-*", node="a")
    site.fault("lustre", 0.03, "write", "*/step-*[13579]-g*/part-*", node="b")
    seals = site.fault("lustre", "note", "write", "*/manifest.json")
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            for step in range(1, 11):
                ckpt.save(step, filled(100 * rank + step))
    """
    for outcome in outcomes_of(site, "ab", program):
        assert not outcome.error and all("no memory tier" in warning for warning in outcome.warnings)
    assert len(seals.calls) == 10 and site.steps("lustre") == list(range(1, 11))
    expected = {
        "manifest.json",
        *(f"part-0000{n}.{kind}" for n in (0, 1) for kind in ("json", "safetensors")),
    }
    assert all(
        {p.name for p in copy.iterdir()} == expected for copy in site.root("lustre").glob("run/step-*")
    )
    site.cli("verify")


def test_each_node_restores_from_its_own_disk_and_a_new_node_only_its_parts_from_below(site):
    node_policy(site, host={}, nvme=LAST, lustre={"faulty": True})
    saved = train(site, "aabb", [1, 2])
    reads = site.fault("lustre", "note", "read", "*/part-*")
    for (_, expected), (restored, actual) in zip(saved, train(site, "aabb"), strict=True):
        assert restored == (2, "nvme")
        assert_same(actual, expected)
    assert not reads.calls
    wipe_node(site, "b")
    assert_same(train(site, "aacc")[3][1], saved[3][1])
    assert {(call.node, call.name.split("part-")[1][:5]) for call in reads.calls} == {
        ("c", "00002"),
        ("c", "00003"),
    }


def test_a_checkpoint_that_was_lost_with_its_node_falls_back_to_an_older_one(site):
    node_policy(site, nvme=LAST, lustre={"promote": "manual"} | LAST)
    train(site, "ab", [1])
    for node, status in (("a", 1), ("b", 0)):
        site.cli("promote", 1, "--to", "lustre", status=status, env=os.environ | {"TIERCTL_NODE": node})
    train(site, "ab", [2])
    wipe_node(site, "b")
    for outcome in outcomes_of(site, "ac", TRAIN, kind="fsdp", steps=[2, 3, 4], width=16):
        assert outcome.result[0][0] == 1 and "rank 1" in outcome.warnings[0]
    assert steps_on(site, "nvme", "a") == steps_on(site, "nvme", "c") == [3, 4]


def test_a_shared_copy_that_an_outage_hid_is_not_taken_for_lost_with_the_node(site):
    milestones = {"faulty": True, "keep": {"milestones": {"step": 2}}}
    node_policy(site, nvme={"keep": {"last": 3}}, lustre=milestones)
    train(site, "ab", [2, 3])
    shutil.rmtree(next(site.root("nvme").glob("b/run/step-00000002-*")))
    resume_during(site, site.fault("lustre", "Unreachable"), "ab")
    assert site.steps("lustre") == [2, 4, 5]


def test_a_share_that_an_outage_hid_is_not_taken_for_lost(site):
    node_policy(site, nvme={"faulty": True}, lustre={"promote": "manual"})
    train(site, "ab", [1])
    for node, status in (("a", 1), ("b", 0)):
        site.cli("promote", 1, "--to", "lustre", status=status, env=os.environ | {"TIERCTL_NODE": node})
    train(site, "ab", [2])
    resume_during(site, site.fault("nvme", "Unreachable", node="b"), "ab", saved_first=False)
    assert 2 in steps_on(site, "nvme", "a")


def resume_during(site, outage, nodes, saved_first=True):
    """The outage ends once the job has restored, or has saved step 4 as well."""
    program = """
        from pathlib import Path
        state = parallel_state("fsdp", width=16)
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.restore(state)
            if saved_first:
                ckpt.save(4, state).wait("nvme")
            Path(folder, f"ready-{rank}").touch()
            wait_for(Path(folder, "over").exists, "the outage to end")
            ckpt.save(5, state)
    """
    with Job(site, nodes, program, folder=str(site.folder), saved_first=saved_first) as job:
        wait_for(lambda: len(list(site.folder.glob("ready-*"))) == len(nodes), "the job to resume")
        outage.clear()
        (site.folder / "over").touch()
        assert [outcome.error for outcome in job.outcomes()] == [None] * len(nodes)


@pytest.mark.parametrize(("replicas", "resumed"), [(2, 2), (1, 1)], ids=["restored", "found broken"])
def test_a_share_that_leaves_memory_while_a_job_lists_the_tiers_is_not_overlooked(site, replicas, resumed):
    """The mover of the job before may still be at work. Node b reports it in memory, and then it moves."""
    node_policy(site, host={}, nvme=LAST, lustre={})
    train(site, "ab", [1])
    node_policy(site, host={}, nvme=LAST | {"replicas": replicas}, lustre={"promote": "manual"})
    train(site, "ab", [2])
    wipe_node(site, "a")
    [on_disk] = site.root("nvme").glob("b/run/step-00000002-*")
    in_memory = shutil.move(on_disk, site.root("host") / "b" / "run" / on_disk.name)
    node_policy(site, host={}, nvme=LAST, lustre={"keep": {"last": 2, "milestones": {"step": 2}}})
    program = """
        import shutil
        from tierctl.engine.distributed.inventory import Cluster

        def merge_late(cluster, summaries, merge=Cluster.merge_summaries):
            shutil.move(in_memory, on_disk)
            merge(cluster, summaries)

        state = parallel_state("fsdp", width=16)
        with tierctl.Checkpointer(policy) as ckpt:
            Cluster.merge_summaries = merge_late
            result = ckpt.restore(state).step
            for step in (4, 5):
                ckpt.save(step, state).wait()
    """
    assert results_of(site, "cb", program, in_memory=in_memory, on_disk=on_disk) == [resumed] * 2
    assert steps_on(site, "nvme", "b") == [4, 5]
    assert site.steps("lustre") == [2, 4, 5][2 - resumed :]


def test_a_pin_outlives_the_first_node_like_its_checkpoint(site):
    """The shared tier was out when it was saved, so only the nodes had the pin."""
    node_policy(site, nvme=LAST | {"replicas": 2}, lustre={"faulty": True} | LAST)
    program = """
        ckpt = tierctl.Checkpointer(policy)
        ckpt.save(1, parallel_state("fsdp", width=16), pin="v1").id
        signal.pause()
    """

    def is_replicated():
        copies = site.root("nvme").glob("b/run/step-*/manifest.json")
        return any('"spare"' in manifest.read_text() for manifest in copies)

    with site.fault("lustre", "Full", "write"):
        with Job(site, "ab", program):
            wait_for(is_replicated, "the replica")
        for mover in site.processes():
            mover.kill()
        wipe_node(site, "a")
    train(site, "cb", [2, 3])
    assert [(row["step"], row["pins"]) for row in site.json("ls")] == [(3, []), (2, []), (1, ["v1"])]


def test_a_damaged_replica_is_noticed(site):
    node_policy(site, nvme=LAST | {"replicas": 2}, lustre={})
    saved = train(site, "ab", [1])
    wipe_node(site, "b")
    [replica] = site.root("nvme").glob("a/run/step-*/part-00001.safetensors")
    replica.write_bytes(replica.read_bytes()[:-4] + b"oops")
    outcome = outcomes_of(site, "ac", TRAIN, kind="fsdp", steps=[], width=16)[1]
    assert_same(outcome.result[1], saved[1][1])
    assert "damaged" in outcome.warnings[0]


def test_the_movers_finish_for_ranks_that_were_all_killed(site):
    node_policy(site, host={}, nvme=LAST, lustre={"faulty": True})
    program = """
        tierctl.Checkpointer(policy).save(1, filled(rank)).id
        signal.pause()
    """
    with site.fault("lustre", "hang", "write", "*/part-*") as stuck, Job(site, "ab", program) as job:
        wait_for(lambda: stuck.was_hit and steps_on(site, "nvme", "b"))
        job.__exit__()
    site.wait_for_processes()
    assert site.steps("lustre") == [1]


def test_a_node_that_cannot_write_to_the_shared_tier_is_named_on_all_ranks(site):
    node_policy(site, host={}, lustre={"faulty": True})
    site.fault("lustre", "Denied", "write", "*/part-*", node="b")
    for outcome in outcomes_of(site, "ab", TRAIN, kind="fsdp", steps=[1], width=16):
        assert "the node b (rank 1)" in str(outcome.error) and "injected Denied" in str(outcome.error)
    assert (site.steps("lustre"), steps_on(site, "host", "a"), steps_on(site, "host", "b")) == ([], [1], [1])


@pytest.mark.parametrize("lower", ["nvme", "lustre"])
def test_memory_for_one_checkpoint_is_enough_and_loses_none(site, lower):
    node_policy(site, host={"capacity": "12MB"}, **{lower: {"every": "1000 steps"}})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            for step in range(1, 5):
                ckpt.save(step, filled(step + rank, 1_000_000))
            result = ckpt.restore(state := filled(0, 1_000_000), 3).step
        assert state["weights"].eq(3 + rank).all()
    """
    assert results_of(site, "aabb", program) == [3] * 4


def test_four_replicas_read_one_copy_from_the_shared_tier(site):
    node_policy(site, host={}, lustre={"faulty": True})
    saved = train(site, "aabb", [1], "ddp", width=1024)
    one_copy = sum(path.stat().st_size for path in site.copies("lustre")[0].iterdir())
    assert one_copy < 1.01 * 3 * 4 * 4 * 1024**2
    reads = site.fault("lustre", "note", "got")
    for restored, actual in train(site, "ccdd", kind="ddp", width=1024):
        assert restored == (1, "lustre")
        assert_same(actual, saved[0][1])
    assert 0.99 * one_copy < sum(call.size for call in reads.calls) <= 1.1 * one_copy


def test_what_a_node_asks_of_the_shared_tier_does_not_grow_with_the_nodes(site):
    """How often the leases are polled depends on timing. That they are few shows that none is per node."""
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, filled(rank))
        with tierctl.Checkpointer(policy) as ckpt:
            assert ckpt.restore(filled(0)).tier == "lustre"
    """
    work = {}
    for nodes in ("ab", "abcdef"):
        node_policy(site, run=nodes, host={}, lustre={"faulty": True})
        with site.fault("lustre", "note") as calls, site.fault("lustre", "note", "listed") as listings:
            results_of(site, nodes, program)
        work[nodes] = Counter(call.node for call in calls.calls if "/part-" in call.name)
        others = [call for call in calls.calls if call.node != "a" and "/part-" not in call.name]
        assert {call.operation for call in others} <= {"list", "read"}
        assert (
            max(call.size for call in listings.calls if call.node != "a" and "/step-" not in call.name) <= 5
        )
    assert {work["abcdef"][node] for node in "bcdef"} == {work["ab"]["b"]}
    assert work["abcdef"]["a"] <= 3 * work["ab"]["a"]


def test_the_movers_finish_the_replicas_of_ranks_that_were_killed(site):
    node_policy(site, host={}, nvme={"replicas": 2, "faulty": True})
    program = """
        tierctl.Checkpointer(policy).save(1, filled(rank)).id
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with site.fault("nvme", "hang", "write", "*/part-*"):
        outcomes_of(site, "abc", program)
    wipe_node(site, "b")
    program = "tierctl.Checkpointer(policy).restore(state := filled(-1)); result = state['step']"
    assert results_of(site, "adc", program) == [0, 1, 2]


def test_a_job_on_other_nodes_does_not_take_the_run_for_new(site):
    node_policy(site, nvme={}, lustre={"promote": "manual"})
    train(site, "ab", [5])
    for outcome in outcomes_of(site, "cd", TRAIN, kind="fsdp", steps=[1], width=16):
        assert "has saved before" in str(outcome.error) and "(a, b)" in str(outcome.error)
    assert train(site, "ba")[0][0] == (5, "nvme")


def test_another_layout_at_the_same_size_refuses_values_that_differed_by_rank(site):
    node_policy(site, lustre={})
    program = """
        state = parallel_state(kind) | {"position": 1000 + rank}
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.restore(state, skip=skip) or ckpt.save(1, state)
    """
    results_of(site, "ab", program, kind="ddp", skip=None)
    for outcome in outcomes_of(site, "ab", program, kind="fsdp", skip=None):
        assert "differed in position" in str(outcome.error)
    results_of(site, "ab", program, kind="fsdp", skip="position")
