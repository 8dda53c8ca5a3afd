"""`incremental` and `keep_weights` on several ranks and nodes."""

import os
import shutil

import pytest

import tierctl
from support.components import bases, bytes_on, listing_of, steps_of_weights
from support.ranks import node_policy, results_of, steps_on, wipe_node
from support.training import assert_same

pytestmark = pytest.mark.slow

INCREMENTAL = {"incremental": True}
LAST = {"keep": {"last": 1}}
AGEING = LAST | {"keep_weights": {"last": 3}}
TRAIN = """
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(160, 160) for _ in range(4)), nn.Linear(160, 1))
    model[:3].requires_grad_(False)
    if kind == "ddp":
        model = DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optim = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=False)
    state = {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.ExponentialLR(optim, 0.9)}
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(state, *restoring, **options)
        result = {"restored": gathered(state)}
        for step in steps:
            train_on(state, [step] if step else [], rank)
            ckpt.save(step, state).wait()
            result[step] = gathered(state)
"""


def train(site, nodes, steps=(), kind="fsdp", restoring=(), **options):
    return results_of(site, nodes, TRAIN, kind=kind, steps=steps, restoring=restoring, options=options)[0]


def assert_has_weights(site, step, saved):
    assert_same(dict(tierctl.load(site.policy_file, step, keys=["model"])["model"]), saved[step]["model"])


def damage_leases(site):
    return list(site.folder.rglob("*_damage_*"))


@pytest.mark.parametrize(
    ("kind", "snapshot", "memory"),
    [
        ("ddp", "eager", {}),
        pytest.param("fsdp", "lazy", {"host": {}}, marks=pytest.mark.long),
        pytest.param("ddp", "lazy", {"host": {}}, marks=pytest.mark.long),
        pytest.param("fsdp", "eager", {}, marks=pytest.mark.long),
    ],
)
def test_the_base_stays_the_same_when_the_optimizer_gains_state_and_after_a_restart(
    site, kind, snapshot, memory
):
    node_policy(site, INCREMENTAL | {"snapshot": snapshot}, **memory, lustre={})
    saved = train(site, "aa", [0, 1], kind)
    resumed = train(site, "aa", [2], kind)
    assert_same(resumed["restored"], saved[1])
    assert len(bases(site, "lustre")) == 1 and site.steps("lustre") == [0, 1, 2]
    assert listing_of(site, "lustre").used == bytes_on(site, "lustre")
    assert_same(train(site, "aaa", [3], kind)["restored"], resumed[2])
    site.cli("verify")


@pytest.mark.long
def test_ranks_may_lack_a_base_or_weights_and_replicas_may_differ(site):
    node_policy(site, INCREMENTAL, host={}, nvme=LAST, lustre=AGEING)
    program = """
        torch.manual_seed(seed)
        shared = DistributedDataParallel(nn.ParameterList([torch.rand(9), torch.rand(500)]))
        shared.module[1].requires_grad_(False).add_(rank)
        state = {"shared": shared, "own": torch.rand(3) + rank}
        if rank == 1:
            state["model"] = nn.Linear(4, 4).requires_grad_(False)
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.restore(state)
            for step in steps:
                ckpt.save(step, state).wait()
        result = gathered(state)
    """
    saved = results_of(site, "abb", program, seed=0, steps=[1, 2])
    site.wipe("host", "nvme")
    assert_same(results_of(site, "abb", program, seed=1, steps=[]), saved)
    assert steps_of_weights(site, "lustre") == [1, 2] and len(bases(site, "lustre")) == 1


def test_a_node_without_frozen_tensors_has_an_intact_share_and_prunes_it(site):
    node_policy(site, INCREMENTAL, nvme=LAST, lustre=LAST)
    program = """
        state = {f"stage{rank}": nn.Linear(4, 4).requires_grad_(rank == 0)}
        with tierctl.Checkpointer(policy) as ckpt:
            for step in (1, 2):
                ckpt.save(step, state)
    """
    results_of(site, "ab", program)
    assert site.steps("lustre") == steps_on(site, "nvme", "a") == steps_on(site, "nvme", "b") == [2]
    assert "damaged" not in site.cli("ls", env=os.environ | {"TIERCTL_NODE": "a"}).stdout


@pytest.mark.parametrize("compress", ["none", pytest.param("zstd", marks=pytest.mark.long)])
def test_each_node_checks_its_own_part_of_a_gathered_base_and_repairs_it(site, compress):
    lustre = AGEING | {"faulty": True, "compress": compress}
    node_policy(site, INCREMENTAL, host={}, nvme=LAST, lustre=lustre)
    saved = train(site, "ab", [1])
    with site.fault("lustre", "note", "write", "*/base-*") as writes:
        saved |= train(site, "ab", [2])
    assert not writes.calls
    assert listing_of(site, "lustre").used == bytes_on(site, "lustre")

    part = max(bases(site, "lustre")[0].rglob("part-00001*"), key=os.path.getsize)
    part.write_bytes(part.read_bytes()[:-9] + bytes(9))
    with site.fault("lustre", "note", "write", "*/base-*") as writes:
        saved |= train(site, "ab", [3])
    assert {call.node for call in writes.calls} == {"b"} and not damage_leases(site)
    site.wipe("host", "nvme")
    site.cli("verify")
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([3], [1, 2, 3])
    assert_has_weights(site, 1, saved)


def test_the_leader_reads_no_other_nodes_part_of_the_base(site):
    node_policy(site, INCREMENTAL, nvme=LAST, lustre={"faulty": True})
    site.fault("lustre", 0.3, "write", "*/notes/good-*", node="b")
    reads = site.fault("lustre", "note", "read", "*/base-*/part-00001*")
    train(site, "ab", [1, 2, 3])
    assert site.steps("lustre") == [1, 2, 3] and {call.node for call in reads.calls} == {"b"}


@pytest.mark.parametrize(
    "above", [{"host": {}}, pytest.param({"nvme": LAST}, marks=pytest.mark.long)], ids=["memory", "disk"]
)
def test_nodes_gather_only_the_weights_on_a_tier_that_takes_no_more(site, above):
    rarely = LAST | {"every": "100 steps"}
    node_policy(site, INCREMENTAL, **above, lustre={"keep_weights": {"last": 2}}, archive=rarely)
    saved = train(site, "ab", [1, 2, 3])
    site.wipe("host", "nvme")
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([], [2, 3])
    assert listing_of(site, "lustre").used == bytes_on(site, "lustre")
    assert not list(site.root("lustre").glob("run/*/notes"))
    assert_has_weights(site, 2, saved)


def test_replicas_on_disk_replace_a_lost_node_with_its_base_and_old_weights(site):
    node_policy(site, INCREMENTAL, host={}, nvme=AGEING | {"replicas": 2})
    saved = train(site, "ab", [1, 2, 3])
    wipe_node(site, "a")
    assert_same(train(site, "cb", restoring=[2], only="model")["restored"]["model"], saved[2]["model"])
    assert_same(train(site, "cb", [4])["restored"], saved[3])
    assert steps_on(site, "nvme", "b")[-1] == steps_on(site, "nvme", "c")[-1] == 4
    assert len(list(site.root("nvme").glob("*/run/base-*/part-*"))) == 4


@pytest.mark.long
def test_a_disk_that_takes_only_weights_has_replicas_of_them(site):
    node_policy(site, INCREMENTAL, host={}, nvme={"keep_weights": {"last": 2}, "replicas": 2}, lustre=LAST)
    saved = train(site, "ab", [1, 2, 3])
    wipe_node(site, "a")
    assert_same(train(site, "cb", restoring=[2], only="model")["restored"]["model"], saved[2]["model"])
    assert len(list(site.root("nvme").glob("b/run/weights-*/manifest.json"))) == 2


@pytest.mark.long
def test_replicas_in_memory_replace_a_lost_node(site):
    node_policy(site, INCREMENTAL, host={"replicas": 2}, lustre=AGEING | {"promote": "manual"})
    program = TRAIN + (
        "        from pathlib import Path\n"
        "        sealed = lambda: Path(root).glob('*/run/step-00000001-*/manifest.json')\n"
        "        wait_for(lambda: sum('spare' in p.read_text() for p in sealed()) == 2, 'the replicas')\n"
    )
    variables = {"kind": "fsdp", "restoring": (), "options": {}, "root": site.root("host")}
    saved = results_of(site, "ab", program, steps=[1], **variables)[0]
    wipe_node(site, "a")
    assert_same(train(site, "cb", only="model")["restored"]["model"], saved[1]["model"])
    assert_same(train(site, "cb")["restored"], saved[1])


@pytest.mark.long
def test_a_job_on_nodes_in_another_order_gathers_the_weights_that_only_other_nodes_have(site):
    node_policy(site, INCREMENTAL, host={}, nvme=AGEING)
    saved = train(site, "ab", [1, 2, 3])
    node_policy(site, INCREMENTAL, host={}, nvme=AGEING, lustre=LAST | {"keep_weights": {"last": 9}})
    saved |= train(site, "cba", [4])
    assert_same(saved["restored"], saved[3])
    site.wipe("host", "nvme")
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([4], [1, 2, 3, 4])
    assert_has_weights(site, 1, saved)


def test_weights_that_a_node_has_lost_do_not_fail_the_next_job(site):
    node_policy(site, INCREMENTAL, nvme=AGEING)
    train(site, "ab", [1, 2])
    site.wait_for_processes()
    shutil.rmtree(next(site.root("nvme").glob("b/run/weights-00000001-*")))
    node_policy(site, INCREMENTAL, nvme=AGEING, lustre=AGEING | {"timeout": "3s"})
    train(site, "ab", [3])
    assert steps_of_weights(site, "lustre") == [2, 3]
