"""The commands on checkpoints of many ranks: from a login node, and from one of the job's nodes."""

import os
import shutil

import pytest
import torch

import tierctl
from support.commands import listed
from support.ranks import node_policy, results_of, steps_on, wipe_node
from support.training import assert_same
from tierctl.engine.storage.locate import open_run
from tierctl.engine.storage.visibility import HiddenTiers
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Digest, File, Manifest, Record

pytestmark = pytest.mark.slow

LAST = {"keep": {"last": 1}}
SAVE = """
    state = parallel_state(kind) | {"own": torch.full((3,), rank)}
    with tierctl.Checkpointer(policy) as ckpt:
        for step in steps:
            train_on(state, [step], rank)
            ckpt.save(step, state).wait()
    result = gathered(state["model"])
"""
RESTORE = """
    state = parallel_state("fsdp", seed=1)
    with tierctl.Checkpointer(policy) as ckpt:
        result = ckpt.restore(state, only=["model"]).step
"""


def save(site, steps=(1, 2), kind="fsdp"):
    return results_of(site, "aabb", SAVE, kind=kind, steps=steps)[0]


def on(node):
    return {"env": os.environ | {"TIERCTL_NODE": node}}


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    """Gives a site steps 1 and 2, and returns their model. The job runs once for each `promote` of lustre."""
    prepared = {}

    def copy_tiers(source, target):
        for tier in ("host", "nvme", "lustre"):
            if source(tier).exists():
                shutil.copytree(source(tier), target(tier))

    def prepare(site, promote):
        node_policy(site, host={}, nvme={}, lustre={"promote": promote})
        if promote in prepared:
            copy_tiers(prepared[promote][0].joinpath, site.root)
        else:
            prepared[promote] = tmp_path_factory.mktemp(promote), save(site)
            site.wait_for_processes()
            copy_tiers(site.root, prepared[promote][0].joinpath)
        return prepared[promote][1]

    return prepare


def flip(site, node, step, part):
    [path] = (site.root("nvme") / node).glob(f"run/step-{step:08}-*/part-{part:05}.safetensors")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_a_login_node_sees_the_shared_copies_and_says_what_it_cannot(site):
    node_policy(site, host={}, nvme=LAST, lustre={})
    model = save(site)
    unseen = {"tiers": ["host", "nvme"], "nodes": ["a", "b"]}
    for command in ("ls", "show", "verify"):
        assert 'tiers "host", "nvme" of the job\'s nodes (a, b) is not visible' in site.cli(command).stderr
    assert "(a, b) is not visible" in site.cli("show", 7, status=3).stderr
    assert [(e["tiers"], e["ranks"], e["shares"]) for e in site.json("ls")] == [(["lustre"], 4, {})] * 2
    status = site.json("status", "--max-age", "1h")
    assert (status["job"], status["latest"]["step"], status["out_of_sight"]) == ("finished", 2, unseen)
    done = site.cli("status", "--max-age", "nvme=1h", status=1)
    assert "not visible" in done.stderr and "nvme    -       -" in done.stdout

    tensors = {tensor.pop("name"): tensor for tensor in site.json("show")["tensors"]}
    assert tensors["model.0.weight"] == {"dtype": "float32", "shape": [32, 16], "spread": "sharded"}
    assert tensors["own"] == {"dtype": "int64", "shape": [3], "spread": "per rank"}
    site.cli("restore", "--to", "back")
    loaded = tierctl.load(site.folder / "back", rank=3)
    assert_same(dict(loaded["model"]), model)
    assert torch.equal(loaded["own"], torch.full((3,), 3))
    assert not [tier for tier in ("host", "nvme") if (site.root(tier) / "login").exists()]


def test_node_tiers_that_a_login_node_may_not_enter_are_no_outage(site):
    node_policy(site, host={}, nvme=LAST | {"faulty": True}, lustre=LAST, archive={"promote": "nightly"})
    save(site, [1])
    with site.fault("nvme", "Denied"):
        for command in (["status", "--max-age", "1h"], ["archive"], ["prune"], ["pin", 1, "v1"], ["verify"]):
            assert "Denied" not in site.cli(*command).stderr
        site.cli("show", 7, status=3)
        assert "Denied" in site.cli("status", "--max-age", "1h", status=1, **on("a")).stderr
    assert listed(site) == {1: ["lustre", "archive"]}


def test_a_share_is_shown_as_one(site):
    node_policy(site, host={}, nvme=LAST | {"replicas": 2}, lustre={"promote": "manual"})
    save(site, kind="ddp")
    for command in ("ls", "status", "show", "verify"):
        done = site.cli(command, **on("b"))
        assert "ranks 2-3 of 4 and replicas of 0-1" in done.stdout
        assert "other node (a) is not visible" in done.stdout + done.stderr
    share = site.json("ls", **on("a"))[0]["shares"]["nvme"]
    assert (share["ranks"], share["replicas"]) == ([0, 1], [2, 3])
    assert "no checkpoint is visible" in site.cli("ls", status=1).stderr


def test_promote_on_each_node_gathers_a_copy_and_the_last_seals_it(site, prepare):
    model = prepare(site, "manual")
    shown = site.json("show", **on("b"))
    assert shown["parts_read"] == [2, 3] and [32, 16] in [tensor["shape"] for tensor in shown["tensors"]]
    assert "another node" in site.cli("restore", 2, "--to", "back", status=1, **on("a")).stderr
    assert "on each" in site.cli("pin", 1, "v1", **on("a")).stdout
    first = site.cli("promote", 2, "--to", "lustre", status=1, **on("b"))
    assert "rank 0-1 are missing" in first.stderr and not site.steps("lustre")
    site.cli("prune")
    site.cli("promote", 2, "--to", "lustre", **on("a"))
    assert_same(dict(tierctl.load(site.root("lustre") / "run", keys="model")["model"]), model)


@pytest.mark.parametrize(("command", "promote"), [("promote", "auto"), ("archive", "nightly")])
def test_what_the_policy_wants_is_gathered_by_a_command_on_each_node(site, prepare, command, promote):
    prepare(site, "manual")
    node_policy(site, host={}, nvme={}, lustre=LAST | {"promote": promote})
    assert site.json("status", **on("a"))["tiers"][2]["pending"] == 1
    assert "other nodes" in site.cli(command, status=1, **on("a")).stderr
    site.cli(command, **on("b"))
    assert listed(site) == {2: ["lustre"]}
    site.cli("verify")


def test_a_damaged_share_and_a_damaged_shared_copy_repair_each_other(site):
    node_policy(site, host={}, nvme=LAST, lustre=LAST)
    save(site, [1])
    flip(site, "b", 1, 3)
    site.cli("verify", **on("a"))
    site.cli("verify", status=1, **on("b"))
    assert "repaired" in site.cli("verify", "--repair", **on("b")).stdout
    site.flip("lustre", 1, "part-00001.safetensors")
    site.cli("verify", "--repair", status=1, **on("b"))
    assert "repaired" in site.cli("verify", "--repair", **on("a")).stdout
    for node in "ab":
        site.cli("verify", **on(node))
    assert site.json("ls", **on("b"))[0]["shares"]["nvme"]["ranks"] == [2, 3]


def test_a_share_and_its_replicas_stay_until_they_have_repaired_the_shared_copy(site):
    node_policy(site, host={}, nvme={"replicas": 2}, lustre={})
    save(site)
    site.flip("lustre", 1, "part-00002.json")
    site.cli("verify", status=1)
    wipe_node(site, "b")
    node_policy(site, host={}, nvme={"replicas": 2} | LAST, lustre={})
    site.cli("prune", **on("a"))
    assert "repaired" in site.cli("verify", "--repair", **on("a")).stdout
    site.cli("verify")
    site.cli("prune", **on("a"))
    assert steps_on(site, "nvme", "a") == [2]


def test_saves_go_on_though_the_shared_copy_of_what_is_in_memory_is_damaged(site):
    node_policy(site, {"timeout": "20s"}, host={}, lustre={})
    program = """
        from tierctl.engine.storage.locate import open_run

        run, state = open_run(policy), parallel_state("fsdp")
        with tierctl.Checkpointer(policy) as ckpt:
            for step in (1, 2, 3, 4):
                ckpt.save(step, state).wait("lustre")
                if rank == 0:
                    run.home.note_damage(run.find(run.list_tiers(), step).id)
                dist.barrier()
    """
    results_of(site, "aabb", program)
    assert site.steps("lustre") == [1, 2, 3, 4]


def test_clean_and_prune_keep_the_shares_that_are_safe_nowhere_else(site, prepare):
    prepare(site, "manual")
    node_policy(site, host={}, nvme=LAST, lustre={"promote": "manual"})
    for command in ("prune", "clean"):
        site.cli(command, **on("a"))
    assert steps_on(site, "nvme", "a") == [1, 2]
    for node, status in (("a", 1), ("b", 0)):
        site.cli("promote", 2, "--to", "lustre", status=status, **on(node))
    site.cli("prune", **on("a"))
    assert "only the node that it runs on" in site.cli("clean", **on("b")).stderr
    assert (steps_on(site, "nvme", "a"), steps_on(site, "nvme", "b")) == ([2], [])


def test_rm_says_where_copies_may_be_left_and_a_share_secures_no_pin(site, prepare):
    prepare(site, "auto")
    site.cli("pin", 1, "v1")
    assert "pinned" in site.cli("rm", 1, "--from", "lustre", status=1, **on("a")).stderr
    assert "run this there too" in site.cli("rm", 2).stderr
    assert site.json("rm", 2, **on("a"))["out_of_sight"]["nodes"] == ["b"]
    assert (site.steps("lustre"), steps_on(site, "nvme", "a"), steps_on(site, "nvme", "b")) == (
        [1],
        [1],
        [1, 2],
    )


def test_a_rollback_from_a_login_node_abandons_what_only_the_nodes_have(site, prepare):
    prepare(site, "auto")
    site.cli("rm", 2)
    assert "abandoned too" in site.cli("rollback", 1).stderr
    assert results_of(site, "aabb", RESTORE) == [1] * 4


def test_a_login_node_reports_a_pin_that_should_have_left_the_nodes(site):
    node_policy(site, nvme={}, lustre={})
    results_of(site, "ab", SAVE, kind="fsdp", steps=(1, 2))
    site.cli("pin", 1, "v1")
    site.cli("status")
    shutil.rmtree(*site.copies("lustre", 1))
    for command in ("status", "verify", "archive"):
        assert 'pinned as "v1". If the nodes' in site.cli(command, status=1).stderr

    finishes = list(site.root("lustre").glob("run/marks/finish-*"))
    aside = [finish.rename(site.folder / finish.name) for finish in finishes]
    site.cli("status")  # The job may be running, and about to send it.
    for moved, finish in zip(aside, finishes, strict=True):
        moved.rename(finish)
    site.cli("promote", status=1, **on("a"))
    site.cli("promote", **on("b"))
    site.cli("status")


def test_hundreds_of_nodes_are_named_briefly():
    unseen = HiddenTiers(["nvme"], [f"gpu{number}" for number in range(640)], False)
    assert "(gpu0, gpu1, gpu2, gpu3 and 636 more)" in str(unseen)


@pytest.mark.parametrize(("stages", "most_read"), [(1, 1), (3, 40)])
def test_show_reads_few_of_many_records_and_needs_no_torch(site, stages, most_read):
    ranks, tier = 300, open_run(site.policy(lustre={})).home
    id, per_stage = (
        layout.checkpoint_id(1, layout.Position(layout.Generation.after(None), 1)),
        ranks // stages,
    )
    folder, digests = site.root("lustre") / "run" / id, []
    folder.mkdir(parents=True)
    for rank in range(ranks):
        stage, place = divmod(rank, per_stage)
        state = {
            "tree": ["dict", [f"layer{stage}"], [["tensor", 0]]],
            "tensors": [[f"layer{stage}", "float32", [1, 8], 0, True]],
            "shardings": [[[per_stage, 8], f"{rank - place}+{per_stage}-0", ["S0"], [place, 0], [1, 8]]],
            "spread": [[0, rank]],
        }
        record = Record(
            files=[File(name=layout.tensors_name(rank), size=0, checksums=[])], state=state
        ).encode()
        (folder / layout.record_name(rank)).write_bytes(record)
        digests.append(Digest.of(record))
    tier.seal(Manifest(run="run", id=id, step=1, time="2026-05-01T00:00Z", bytes=0, parts=digests))

    done = site.cli("show", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--all reads every one" in done.stderr and " torch\n" not in done.stderr
    shown, complete = site.json("show"), site.json("show", "--all")
    assert [(t["name"], t["shape"]) for t in shown["tensors"]] == [
        (f"layer{n}", [per_stage, 8]) for n in range(stages)
    ]
    assert shown["tensors"] == complete["tensors"] and len(shown["files"]) == ranks
    assert len(shown["parts_read"]) <= most_read and len(complete["parts_read"]) == ranks
