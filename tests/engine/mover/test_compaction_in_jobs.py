"""Real jobs compact a run's marks on S3 and on several nodes."""

import time

import pytest

import tierctl
from benchmarks.restarted_run import KEPT, new_state, real_job, restart
from support.proxy import Proxy
from support.ranks import node_policy, results_of, wipe_node
from tierctl.engine.save import generation
from tierctl.engine.storage.locate import open_run
from tierctl.policies.planning.compaction import MOST_STARTS
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers.format.marks import Start
from tierctl.tiers.layout import Generation
from tierctl.tiers.util.threads import for_each

KEEP = {"keep": {"last": KEPT}}
JOB = """
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state := filled(0, 10))
        result = restored.step if restored else 0
        assert not restored or state["weights"].eq(100 * result + rank).all()
        ckpt.save(result + 1, filled(100 * (result + 1) + rank, 10))
"""


def add_starts(policy, count, tiers):
    """Adds the marks of jobs that continued the run, and were killed before they stored a checkpoint."""
    run = open_run(policy)
    lineage = Lineage(run.list_tiers())
    first, line = lineage.highest.number + 1, lineage.continuation()
    starts = [Start(generation=Generation(first + n, "0000000a"), line=line, by="job") for n in range(count)]
    for tier in tiers:
        for_each(run.tiers[tier].add_mark, starts, 4)


def starts_in(s3, bucket):
    return sum("/marks/start-" in key for key in s3.keys(bucket))


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.long
def test_a_job_sees_and_compacts_marks_that_take_longer_to_read_than_a_hung_tier_gets(
    site, s3, monkeypatch, restores
):
    policy = site.policy(archive=(bucket := s3.tier(**KEEP)))
    real_job(policy)
    add_starts(policy, 150, ["archive"])
    monkeypatch.setattr(generation, "LISTING_TIMEOUT", 1.0)
    with Proxy(s3.endpoint) as proxy:
        proxy.on_request = lambda e: time.sleep(0.1 * (e.method == "GET" and "/marks/start-" in e.path))
        site.policy(host={}, archive=bucket | {"endpoint_url": proxy.endpoint})
        with tierctl.Checkpointer(policy) as ckpt:
            assert not restores or ckpt.restore(new_state()).step == 1
            for step in (2, 3):
                ckpt.save(step, new_state())
                ckpt.wait()
        site.wait_for_processes()
        assert sum(e.method == "DELETE" and "/marks/" in e.path for e in proxy.seen) < 10
        assert tierctl.Run(policy).checkpoint().step == 3
    assert starts_in(s3, bucket) < MOST_STARTS


@pytest.mark.long
def test_a_rollback_and_the_log_outlast_a_compaction_on_s3(site, s3):
    policy = site.policy(nvme=KEEP, archive=(bucket := s3.tier(**KEEP)))
    real_job(policy)
    restart(policy, 14, compacts=False)  # The last of these is a rollback.
    latest, log = tierctl.Run(policy).checkpoint(), site.json("log")
    assert latest.step < max(site.steps("nvme"))
    real_job(policy)
    site.wipe("nvme")
    assert starts_in(s3, bucket) < MOST_STARTS
    assert tierctl.Run(policy).checkpoint().step == latest.step + 1
    assert site.json("log")[: len(log)] == log
    site.cli("verify")


@pytest.mark.long
def test_a_job_on_several_nodes_compacts_each_of_them(site, monkeypatch):
    policy = node_policy(site, host={"replicas": 2}, nvme=KEEP | {"replicas": 2}, lustre=KEEP)
    assert results_of(site, "abc", JOB) == [0] * 3
    monkeypatch.setenv("TIERCTL_NODE", "b")
    add_starts(policy, 20, ["nvme", "lustre"])
    for step, nodes in enumerate(["abc", "dcb"], 1):
        assert results_of(site, nodes, JOB) == [step] * 3
        wipe_node(site, "a")
        folders = [site.root("lustre"), *site.root("nvme").iterdir()]
        counts = {folder.name: len([*folder.glob("run/marks/start-*")]) for folder in folders}
        assert max(counts.values()) < MOST_STARTS, counts
    assert len(open_run(policy).list_tiers().marks.of(Start)) == 23
    site.cli("verify")
