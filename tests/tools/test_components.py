"""The commands on runs whose checkpoints share a base, or are left only as weights."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import tierctl
from support.components import bases, bytes_on, new_state, restored_values, steps_of_weights, train
from support.ranks import node_policy, results_of
from tierctl.policies.config.units import format_size

INCREMENTAL = {"incremental": True}
AGEING = {"keep": {"last": 1}, "keep_weights": {"last": 3}}
PART = "part-00000.safetensors"


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def weights_folder(site, tier, step):
    (folder,) = site.root(tier).glob(f"run/weights-{step:08d}-*")
    return folder


def states(site, *arguments, status=0):
    findings = site.json("verify", *arguments, status=status)["findings"]
    return {(int(each["subject"].split("-")[1]), each["tier"]): each["state"] for each in findings}


def damage_leases(site, tier):
    return [path.name.split("_")[0] for path in site.root(tier).glob("run/leases/*_damage_*")]


def metric(site, name, tier):
    families = text_string_to_metric_families(site.cli("status", "--prometheus").stdout)
    samples = (sample for family in families for sample in family.samples)
    return next(s.value for s in samples if s.name == f"tierctl_{name}" and s.labels["tier"] == tier)


@pytest.fixture
def saved(site):
    """Step 3 is whole on both tiers, and "lustre" has the weights of steps 1 and 2."""
    lustre = AGEING | {"faulty": True}
    return train(site.policy(INCREMENTAL, nvme={"keep": {"last": 1}}, lustre=lustre), [1, 2, 3])


def test_ls_and_show_list_weights_and_what_is_shared(site, saved):
    entries = site.json("ls")
    assert [(e["step"], e["tiers"], e["weights_only"], e["live"]) for e in entries] == [
        (3, ["nvme", "lustre"], [], True),
        (2, [], ["lustre"], True),
        (1, [], ["lustre"], True),
    ]
    base = (bases(site, "lustre")[0] / PART).stat().st_size
    assert entries[1]["stays"] == {"lustre": ["last 3"]}
    assert entries[0]["shared"] == {"nvme": 0, "lustre": base}
    assert entries[0]["frees"]["nvme"] == bytes_on(site, "nvme")
    assert sum(entry["frees"]["lustre"] for entry in entries) + base == bytes_on(site, "lustre")
    table = site.cli("ls").stdout
    assert "DELETING FREES" in table and "2 (weights only)" in table and "lustre [weights] (last 3)" in table
    shown = site.json("show", 2)
    assert {tensor["name"] for tensor in shown["tensors"]} == {p for p in saved[2] if p.startswith("model.")}
    assert [copy["path"] for copy in shown["copies"]] == [str(weights_folder(site, "lustre", 2))]
    run = tierctl.Run(site.policy_file)
    assert run.checkpoint(2) == run.checkpoints()[1] and run.checkpoint(2).weights_only == ["lustre"]
    assert [each.step for each in run.watch("lustre", timeout=0)] == [1, 2, 3]


def test_status_and_report_count_a_base_once(site, saved):
    lustre = site.json("status")["tiers"][1]
    assert (lustre["copies"], lustre["weights_only"], lustre["bytes"]) == (1, 2, bytes_on(site, "lustre"))
    assert metric(site, "tier_used_bytes", "lustre") == bytes_on(site, "lustre")
    assert metric(site, "copied_bytes_total", "lustre") < 3 * site.json("show")["bytes"] - 2 * 2_700_000
    copies = site.json("report", "--to", "report.html")["copies"]
    left = [
        (c["step"], c["checkpoint"].split("-")[0]) for c in copies if c["tier"] == "lustre" and not c["ended"]
    ]
    assert sorted(left) == [(1, "weights"), (2, "weights"), (3, "step")]
    page = (site.folder / "report.html").read_text()
    assert "journal lacks" not in page
    assert format_size(bytes_on(site, "nvme") + bytes_on(site, "lustre")) in page


def test_verify_reads_a_base_once(site, saved):
    with site.fault("lustre", "note", on="read", name=f"*/base-*/{PART}") as reads:
        assert states(site, 3, "--from", "lustre") == {(3, "lustre"): "ok"}
        for_one = len(reads.calls)
        assert states(site, "--from", "lustre") == {(step, "lustre"): "ok" for step in (1, 2, 3)}
        assert for_one and len(reads.calls) == 2 * for_one


def test_a_damaged_base_is_reported_for_all_that_need_it_until_it_is_repaired(site, saved):
    (base,) = bases(site, "lustre")
    flip(base / PART)
    (finding,) = site.json("verify", 1, status=1)["findings"]
    assert finding["affects"] == sorted(entry["id"] for entry in site.json("ls"))
    assert "affects steps 1, 2, 3" in finding["detail"] and damage_leases(site, "lustre") == [base.name]
    assert "is damaged, which affects steps 1, 2, 3" in site.cli("status", status=1).stderr
    assert metric(site, "tier_damaged_copies", "lustre") == 3
    site.cli("verify", 1, "--repair", "--dry-run", status=1)
    assert damage_leases(site, "lustre") == [base.name]
    assert states(site, 1, "--repair") == {(1, "lustre"): "repaired"}  # "nvme" has only step 3.
    assert (base / PART).read_bytes() == (bases(site, "nvme")[0] / PART).read_bytes()
    assert damage_leases(site, "lustre") == [] and site.json("status")["healthy"]


def test_a_base_is_repaired_from_the_good_chunks_of_two_damaged_ones(site, saved):
    flip(bases(site, "lustre")[0] / PART, at=1000)
    flip(bases(site, "nvme")[0] / PART)
    assert states(site, 1, "--repair") == {(1, "lustre"): "repaired"}
    assert states(site, "--repair")[3, "nvme"] == "repaired"
    torch.testing.assert_close(restored_values(site.policy_file), saved[3], rtol=0, atol=0)


def test_a_base_that_no_tier_has_intact_stays_damaged(site, saved):
    for tier in ("nvme", "lustre"):
        flip(bases(site, tier)[0] / PART)
    assert set(states(site, "--repair", status=1).values()) == {"damaged"}
    site.cli("status", status=1)


def test_a_base_that_is_gone_fails_status_and_is_put_back(site, saved):
    shutil.rmtree(bases(site, "lustre")[0])
    assert "is gone, which affects steps 1, 2, 3" in site.cli("status", status=1).stderr
    assert states(site, "--repair")[3, "lustre"] == "repaired"
    assert set(states(site).values()) == {"ok"} and site.json("status")["healthy"]


def test_damage_to_weights_is_recorded_on_their_folder(site, saved):
    folder = weights_folder(site, "lustre", 2)
    flip(folder / PART)
    assert [place for place, state in states(site, status=1).items() if state != "ok"] == [(2, "lustre")]
    assert damage_leases(site, "lustre") == [folder.name]
    flip(folder / PART)
    site.cli("verify")
    assert damage_leases(site, "lustre") == []


@pytest.mark.parametrize("harm", [partial(flip, at=100), Path.unlink], ids=["damaged", "lost"])
def test_verify_repairs_the_manifest_of_a_whole_copys_weights(site, saved, harm):
    harm(weights_folder(site, "lustre", 3) / "manifest.json")
    assert states(site, status=1)[3, "lustre"] == "damaged"
    assert states(site, "--repair")[3, "lustre"] == "repaired"
    assert set(states(site).values()) == {"ok"}


def test_weights_repair_a_whole_copy_and_a_whole_copy_repairs_weights(site):
    train(site.policy(lustre={}, archive={"keep_weights": {"last": 1}}), [1])
    for tier, name in (("lustre", PART), ("lustre", "part-00000.json"), ("archive", "manifest.json")):
        flip(weights_folder(site, tier, 1) / name, at=100)
        assert states(site, "--repair")[1, tier] == "repaired"
    assert set(states(site).values()) == {"ok"}


def test_weights_that_are_kept_alone_and_lose_their_manifest_are_found(site):
    train(site.policy(lustre=AGEING, archive={"keep_weights": {"last": 3}}), [1, 2])
    (weights_folder(site, "lustre", 1) / "manifest.json").unlink()
    assert states(site, status=1)[1, "lustre"] == "damaged"
    assert states(site, "--repair")[1, "lustre"] == "repaired"
    assert steps_of_weights(site, "lustre") == [1, 2]


def test_rm_frees_what_ls_says_and_deletes_the_base_last(site, saved):
    for step in (3, 1, 2):
        before = {tier: bytes_on(site, tier) for tier in ("nvme", "lustre")}
        frees = site.json("show", step)["frees"]
        planned = site.json("rm", step, "--dry-run")["actions"]
        assert {tier: bytes_on(site, tier) for tier in before} == before
        done = site.json("rm", step)["actions"]
        assert [action["checkpoint"] for action in done] == [action["checkpoint"] for action in planned]
        for tier, size in frees.items():
            assert sum(action["bytes"] for action in planned if action["tier"] == tier) == size
            assert before[tier] - bytes_on(site, tier) == size
        assert len(bases(site, "lustre")) == (step != 2)
    assert bytes_on(site, "nvme") == bytes_on(site, "lustre") == 0


def test_weights_can_be_pinned_and_annotated_but_not_resumed(site, saved):
    assert "only its weights are left" in site.cli("pin", 1, "v1").stdout
    site.cli("annotate", "v1", "loss=2")
    entry = site.json("ls")[-1]
    assert (entry["pins"], entry["metrics"]) == (["v1"], {"loss": 2})
    assert "is pinned as v1" in site.cli("rm", 1, status=1).stderr
    assert "cannot resume from step 1" in site.cli("rollback", "v1", status=1).stderr
    assert "tierctl export 1" in site.cli("restore", 1, "--to", "back", status=3).stderr
    assert {event["action"] for event in site.json("log", "v1")} >= {"save", "delete", "pin"}
    train(site.policy_file, [4, 5])
    assert steps_of_weights(site, "lustre") == [1, 3, 4, 5]


def test_a_rollback_counts_the_weights_that_it_abandons(site):
    policy = site.policy(lustre=AGEING)
    train(policy, [1], pin="v1")
    train(policy, [2, 3])
    assert [each.step for each in tierctl.Run(policy).rollback(1)] == [3, 2]


@pytest.mark.slow
def test_promote_sends_only_what_a_tier_lacks_and_takes(site):
    archive = {"promote": "manual", "keep_weights": {"last": 1}}
    policy = site.policy(INCREMENTAL, host={}, lustre=AGEING, archive=archive)
    saved = train(policy, [1, 2])
    sizes = [site.json("promote", step, "--to", "archive")["actions"][-1]["bytes"] for step in (1, 2)]
    assert sum(sizes) == pytest.approx(bytes_on(site, "archive"), rel=0.01)
    site.cli("prune")
    assert (site.steps("archive"), steps_of_weights(site, "archive")) == ([], [1, 2])
    assert "holds whole checkpoints" in site.cli("promote", 1, "--to", "host", status=1).stderr
    drilled = site.json("drill", "--from", "archive")["tiers"][0]
    assert (drilled["result"], drilled["step"]) == ("ok", 2) and "only the weights" in drilled["note"]
    site.cli("status", "--max-age", "archive=1h")
    site.cli("pin", 2, "v1")
    site.cli("promote", 2, "--to", "archive")
    assert site.steps("archive") == [2]
    site.wipe("host")
    site.cli("promote", 2, "--to", "host")
    site.wipe("lustre", "archive")
    torch.testing.assert_close(restored_values(policy), saved[2], rtol=0, atol=0)


def test_a_drill_finds_a_damaged_base(site, saved):
    flip(bases(site, "lustre")[0] / PART)
    assert [tier["result"] for tier in site.json("drill", status=1)["tiers"]] == ["ok", "damaged"]


@pytest.mark.parametrize(
    ("before", "after", "loss"),
    [
        (
            {"keep": {"last": 3}, "keep_weights": {"last": 3}},
            AGEING,
            "all but the weights of steps 1, 2 from",
        ),
        (AGEING, AGEING | {"keep_weights": {"last": 2}}, "deletes the weights of step 1 from"),
        ({}, {"keep_weights": {"last": 2}}, 'step 1 from "archive"'),
    ],
)
def test_a_changed_rule_for_weights_gets_a_warning(site, before, after, loss):
    train(site.policy(lustre={"keep": {"last": 1}}, archive=before), [1, 2, 3])
    assert "have changed" not in site.cli("prune", "--dry-run").stderr
    site.policy(lustre={"keep": {"last": 1}}, archive=after)
    assert loss in site.cli("prune", "--dry-run").stderr


def test_a_misspelt_metric_in_keep_weights_gets_a_warning(site):
    lustre = AGEING | {"keep_weights": {"best": {"metric": "val_los", "mode": "min"}}}
    train(site.policy(lustre=lustre), [1], metrics={"val_loss": 1})
    assert 'did you mean "val_loss"' in site.cli("prune", "--dry-run").stderr


@pytest.mark.parametrize(
    ("save", "frozen", "advised"), [({}, True, 1), ({}, False, 0), (INCREMENTAL, True, 0)]
)
def test_status_advises_incremental_only_where_it_would_gain(site, save, frozen, advised):
    state = new_state()
    if not frozen:
        state["optim"] = torch.optim.AdamW(state["model"].requires_grad_(True).parameters())
    train(site.policy(save, lustre={}), [1, 2], state)
    status = site.json("status")
    assert status["healthy"] and len(status["advice"]) == advised
    assert ("about 70% of step 2" in site.cli("status").stdout) == advised


def test_restore_writes_a_folder_that_needs_no_component(site, saved):
    site.cli("restore", "--from", "lustre", "--to", "back")
    site.wipe("nvme", "lustre")
    assert torch.equal(
        tierctl.load(site.folder / "back")["model"]["base.weight"], saved[3]["model.base.weight"]
    )


def test_clean_frees_a_node_of_its_components(site, saved):
    planned = site.json("clean", "--dry-run")["actions"]
    assert sum(action["bytes"] for action in planned) == bytes_on(site, "nvme")
    assert site.json("clean")["left"] == [] and bytes_on(site, "nvme") == 0
    kept = site.json("prune")["kept"]
    assert [(each["step"], each["checkpoint"][0]) for each in kept] == [(3, "s"), (2, "w"), (1, "w")]


def test_rm_from_one_tier_keeps_the_last_good_copy(site, saved):
    flip(bases(site, "lustre")[0] / PART)
    site.cli("verify", status=1)
    assert "no good copy" in site.cli("rm", 3, "--from", "nvme", status=1).stderr
    site.cli("rm", 3, "--from", "lustre")
    assert (site.steps("nvme"), steps_of_weights(site, "lustre"), len(bases(site, "lustre"))) == (
        [3],
        [1, 2],
        1,
    )


SCRIPT = """
import itertools, torch, tierctl
model = torch.nn.Sequential(torch.nn.Linear(600, 600).requires_grad_(False), torch.nn.Linear(600, 2))
with tierctl.Checkpointer("run.yaml") as ckpt:
    restored = ckpt.restore({"model": model})
    for step in itertools.count(restored.step + 1 if restored else 1):
        model[1].bias.data += model[0].bias[:2]
        if ckpt.due(step):
            ckpt.save(step, {"model": model}).wait()
"""


@pytest.mark.long
@pytest.mark.slow
def test_a_script_is_resumed_only_from_tiers_with_whole_checkpoints(site):
    site.policy(INCREMENTAL, lustre=AGEING, archive={"keep_weights": {"last": 1}})
    report = json.loads(
        site.cli("drill", "--json", "--compare", 1, "--", sys.executable, "-c", SCRIPT).stdout
    )
    assert [(tier["name"], tier["result"]) for tier in report["tiers"]] == [("lustre", "ok")]
    assert "takes only weights" in site.cli("drill", "--from", "archive", "--", "true", status=2).stderr


SHARDED = """
import torch, tierctl
torch.manual_seed(rank)
model = torch.nn.Sequential(torch.nn.Linear(600, 600).requires_grad_(False), torch.nn.Linear(600, 2))
with tierctl.Checkpointer(policy) as ckpt:
    for step in (1, 2):
        ckpt.save(step, {"model": model, "step": torch.tensor(step)}).wait()
        ckpt.wait()
"""


@pytest.mark.slow
def test_a_nodes_share_of_a_base_is_repaired_and_removed(site):
    node_policy(site, INCREMENTAL, nvme={"keep": {"last": 1}}, lustre=AGEING)
    results_of(site, "ab", SHARDED)
    site.wait_for_processes()
    on_b = {"env": os.environ | {"TIERCTL_NODE": "b"}}
    base = site.json("show", **on_b)["base"]
    (share,) = (Path(copy["path"]).parent for copy in site.json("show", **on_b)["copies"] if copy["share"])
    flip(share / base / "part-00001.safetensors")
    findings = site.json("verify", "--repair", **on_b)["findings"]
    assert [(f["tier"], f["state"]) for f in findings] == [("nvme", "repaired"), *[("lustre", "ok")] * 2]
    assert "lustre [weights]" in site.cli("ls", **on_b).stdout
    site.cli("rm", 2, **on_b)
    assert not list(share.glob("*/part-*")) and steps_of_weights(site, "lustre") == [1]


def test_check_warns_if_only_weights_leave_the_node(site):
    site.policy(nvme={}, lustre={"keep_weights": {"last": 1}})
    assert "only weights leave this node" in site.cli("check").stderr
