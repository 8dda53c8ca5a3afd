"""Replicas across failure domains, and their rebuild after nodes are lost."""

import json
import os
from collections import Counter
from functools import partial

import pytest

from support.ranks import node_policy, outcomes_of, results_of, steps_on, wipe_node
from support.training import assert_same
from tierctl.engine.mover.replica_peers import failure_domain

RACKS = dict(zip("abcdefgh", "xxyyzzww", strict=True))
TWICE = {"replicas": 2, "keep": {"last": 2}}
CRASH = """
    ckpt = tierctl.Checkpointer(policy)
    for step in steps:
        ckpt.save(step, filled(100 * step + rank, count), pin=pin)
        ckpt.wait()
    dist.barrier()
    os._exit(0)
"""
RESUME = """
    events = []
    with tierctl.Checkpointer(policy, on_event=events.append) as ckpt:
        restored = ckpt.restore(state := filled(0, count), **options)
        if waits:
            ckpt.wait()
    assert state["weights"].eq(100 * restored.step + rank).all()
    result = restored.step, restored.tier, [(e.node, e.tier, e.step) for e in events if e.action == "rebuild"]
"""


def crash_after(site, nodes, steps, count=1000, pin=None, racks=RACKS):
    results_of(site, nodes, CRASH, steps=steps, count=count, pin=pin, racks=racks)


def resume(site, nodes, count=1000, waits=False, racks=RACKS, **options):
    """Returns the step and the tier that were restored, and the events of the rebuild."""
    return results_of(site, nodes, RESUME, count=count, waits=waits, options=options, racks=racks)[0]


def lose(site, nodes):
    for node in nodes:
        wipe_node(site, node)


def shares(site, tier, step):
    """Each node's own parts and its replicas."""
    paths = site.root(tier).glob(f"*/run/step-{step:08}-*/manifest.json")
    found = {path.parts[-4]: json.loads(path.read_text()) for path in paths}
    return {node: (each["held"], each.get("spare") or []) for node, each in found.items()}


def files(site):
    site.wait_for_processes()
    return {path for tier in ("host", "lustre") for path in site.root(tier).rglob("*.*") if path.is_file()}


@pytest.mark.parametrize(
    ("own", "address", "pattern", "expected"),
    [
        ("rack 7", "top.leaf.n1", "switch.switch.node", "rack 7"),
        ("", "top.leaf.n1", "switch.switch.node", "top.leaf"),
        ("", "leaf.n1.example.org", "switch.node", "leaf"),
        ("", "block3.n1", "block.node", "block3"),
        ("", "n1.example.org", "node", None),
        ("", "", "", None),
    ],
)
def test_the_failure_domain_is_ours_or_else_slurms(monkeypatch, own, address, pattern, expected):
    monkeypatch.setenv("TIERCTL_FAILURE_DOMAIN", own)
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", address)
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR_PATTERN", pattern)
    assert failure_domain() == expected


@pytest.mark.slow
def test_two_racks_are_lost_one_after_the_other_with_no_save_between(site):
    node_policy(site, host=TWICE, lustre={"promote": "manual"})
    crash_after(site, "acbd", [1, 2])
    lose(site, "ab")
    step, tier, events = resume(site, "defc", waits=True)
    assert (step, tier) == (2, "host")
    assert sorted(events) == [(node, "host", step) for node in "ef" for step in (1, 2)]
    for step in (1, 2):
        found = shares(site, "host", step).values()
        assert sorted(part for held, _ in found for part in held) == [0, 1, 2, 3]
        assert sorted(part for _, spare in found for part in spare) == [0, 1, 2, 3]
    assert Counter(event["action"] for event in site.json("log"))["rebuild"] == 4
    lose(site, "cd")
    assert resume(site, "gfhe", checkpoint=1, only="weights")[:2] == (1, "host")


@pytest.mark.slow
@pytest.mark.parametrize("save", [{}, pytest.param({"incremental": True}, marks=pytest.mark.long)], ids=str)
def test_both_tiers_are_rebuilt_with_the_pin_and_the_next_job_promotes_it(site, save):
    weights = {"keep_weights": {"last": 3}} if save else {}
    node_policy(site, save, host=TWICE, nvme=TWICE | weights, lustre={"promote": "manual"})
    crash_after(site, "ab", [1], pin="v1", racks=None)
    lose(site, "a")
    assert sorted(resume(site, "cb", racks=None)[2]) == [("c", "host", 1), ("c", "nvme", 1)]
    assert shares(site, "nvme", 1) == shares(site, "host", 1) == {"c": ([0], [1]), "b": ([1], [0])}
    site.cli("verify", env=os.environ | {"TIERCTL_NODE": "c"})
    lose(site, "b")
    node_policy(site, save, host=TWICE, nvme=TWICE | weights, lustre={"keep": {"last": 1}})
    program = """
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.restore(state := filled(0, 1000))
            ckpt.save(2, state)
    """
    results_of(site, "dc", program)
    assert site.steps("lustre") == [1, 2]


@pytest.mark.long
def test_jobs_that_only_read_change_nothing_and_wait_rebuilds_without_a_restore(site):
    node_policy(site, host=TWICE, lustre={})
    crash_after(site, "ac", [1])
    before = files(site)
    assert resume(site, "ca", waits=True)[2] == resume(site, "eg", waits=True)[2] == []
    assert files(site) == before
    lose(site, "c")
    before = files(site)
    assert resume(site, "ae", only="weights")[2] == []
    results_of(site, "ae", "tierctl.load(policy, rank=rank)")
    assert files(site) == before
    results_of(site, "ae", "with tierctl.Checkpointer(policy) as ckpt: ckpt.wait()", racks=RACKS)
    assert shares(site, "host", 1) == {"a": ([0], [1]), "e": ([1], [0])}


@pytest.mark.long
def test_parts_of_which_both_copies_were_lost_are_rebuilt_from_the_shared_tier(site):
    node_policy(site, nvme=TWICE, lustre={})
    crash_after(site, "abcd", [1])
    lose(site, "ac")
    resume(site, "ebgd")
    assert shares(site, "nvme", 1) == {"e": ([0], [2]), "b": ([1], [3]), "g": ([2], [0]), "d": ([3], [1])}


@pytest.mark.long
def test_a_job_that_goes_on_with_fewer_nodes_rebuilds_in_the_background(site):
    node_policy(site, host=TWICE, lustre={"promote": "manual"})
    program = """
        state = parallel_state("fsdp", width=16)
        ckpt = tierctl.Checkpointer(policy, on_event=(events := []).append)
        if not ckpt.restore(state):
            train_on(state, [1], rank)
            ckpt.save(1, state)
            ckpt.wait()
        elif size == 2 and rank == 0:
            wait_for(lambda: [event.action for event in events].count("rebuild") == 2, "the rebuild")
        result = gathered(state)
        dist.barrier()
    """
    saved = results_of(site, "ace", program, racks=RACKS)
    lose(site, "e")
    results_of(site, "ca", program, racks=RACKS)
    lose(site, "a")
    assert_same(results_of(site, "c", program)[0], saved[0])


@pytest.mark.long
def test_without_room_nothing_is_deleted_and_rank_0_says_what_is_missing(site):
    node_policy(site, nvme=TWICE, lustre={"promote": "manual"})
    crash_after(site, "ac", [1, 2], count=250_000)
    lose(site, "c")
    node_policy(site, nvme=TWICE | {"capacity": "2.5MB"}, lustre={"promote": "manual"})
    first, second = outcomes_of(site, "ae", RESUME, count=250_000, waits=True, options={}, racks=RACKS)
    assert [text for text in first.warnings if "missing replicas of step 1 (rank 0-1)" in text]
    assert not (first.error or second.error or second.warnings)
    assert (steps_on(site, "nvme", "a"), steps_on(site, "nvme", "e")) == ([1, 2], [2])


@pytest.mark.long
def test_wait_raises_while_a_rebuild_fails(site):
    node_policy(site, nvme=TWICE | {"faulty": True}, lustre={"promote": "manual"})
    crash_after(site, "ac", [1])
    lose(site, "c")
    with site.fault("nvme", "Denied", "write", "*/part-*", node="e"):
        for outcome in outcomes_of(site, "ae", RESUME, count=1000, waits=True, options={}, racks=RACKS):
            assert "the replicas of step-00000001" in str(outcome.error)
        site.wait_for_processes()
    assert resume(site, "ae")[2] == [("e", "nvme", 1)]


@pytest.mark.long
def test_status_reports_missing_replicas_until_they_are_rebuilt(site):
    node_policy(site, nvme={}, lustre={"promote": "manual"})
    crash_after(site, "ac", [1])
    site.wait_for_processes()
    node_policy(site, nvme=TWICE, lustre={"promote": "manual"})
    status = partial(site.cli, "status", "--max-age", "1h", env=os.environ | {"TIERCTL_NODE": "a"})
    failed = status(status=1)
    assert "replicas missing" in failed.stdout and "no replicas of step 1" in failed.stderr
    resume(site, "ac")
    assert "replicas of 1" in status().stdout


@pytest.mark.slow
def test_replicated_memory_for_two_checkpoints_spills_none_to_disk(site):
    """Only the nodes' own confirmations tell them that the previous checkpoint may go."""
    host = {"replicas": 2, "capacity": "4.5MB", "keep": {"last": 1}}
    node_policy(site, host=host, nvme={"every": "100 steps", "keep": {"last": 2}})
    program = """
        from pathlib import Path
        folder, events = Path(memory, os.environ["TIERCTL_NODE"], "run"), []
        with tierctl.Checkpointer(policy, on_event=events.append) as ckpt:
            for step in range(1, 5):
                id = ckpt.save(step, filled(step, 250_000)).id
                wait_for(lambda: [path.name for path in folder.glob("step-*")] == [id], "the deletion")
        result = [event.step for event in events if event.action == "copy"]
    """
    assert results_of(site, "ab", program, memory=str(site.root("host")))[0] == [1, 4]


@pytest.mark.long
def test_a_job_in_one_rack_is_told_once(site):
    node_policy(site, host=TWICE, nvme={"replicas": 3}, lustre={})
    first, second = outcomes_of(site, "ab", "tierctl.Checkpointer(policy).close()", racks=RACKS)
    assert ["failure domain 'x'" in text for text in first.warnings + second.warnings] == [True]


@pytest.mark.long
@pytest.mark.parametrize("capacity", ["4.5MB", "6.5MB"], ids=["evicting", "roomy"])
def test_frequent_saves_to_replicated_memory_with_rarer_copies_below(site, capacity):
    """The shape of the reference policy. Each rank saves 1 MB, and a rack is lost between two jobs."""
    node_policy(
        site,
        host=TWICE | {"capacity": capacity},
        nvme={"every": "4 steps", "keep": {"last": 2}},
        lustre={"every": "8 steps", "keep": {"last": 2}},
    )
    program = """
        from pathlib import Path

        def used():
            paths = Path(memory, os.environ["TIERCTL_NODE"]).rglob("*")
            found = (path.stat() for path in paths if path.is_file())
            return sum({each.st_ino: each.st_size for each in found}.values())

        ckpt = tierctl.Checkpointer(policy)
        if restored := ckpt.restore(state := filled(0, 250_000)):
            assert (restored.step, restored.tier) == (steps[0] - 1, "host")
            assert state["weights"].eq(100 * restored.step + rank).all()
        for step in steps:
            ckpt.save(step, filled(100 * step + rank, 250_000))
            ckpt.wait()
            assert used() <= limit
        if closes:
            ckpt.close()
        else:
            dist.barrier()
            os._exit(0)
    """
    common = {"racks": RACKS, "memory": str(site.root("host")), "limit": float(capacity[:-2]) * 1e6}
    results_of(site, "abcd", program, steps=range(1, 11), closes=False, **common)
    assert (steps_on(site, "host", "c"), site.steps("lustre")) == ([9, 10], [1, 8])
    lose(site, "ab")
    results_of(site, "cefd", program, steps=range(11, 18), closes=True, **common)
    assert site.steps("lustre") == [16, 17]
    assert all((steps_on(site, "host", n), steps_on(site, "nvme", n)) == ([], [16, 17]) for n in "cdef")
