"""Every release must open the whole run stored in format 1. Fix the product, never the stored run."""

import os

import pytest
import torch
from release import stored_run
from release.stored_run import FILES, STORED, own_values, plain_values, single_rank_state, whole_tensors
from safetensors.torch import load_file

import tierctl
from support.commands import tree
from support.ranks import results_of
from support.training import assert_same
from tierctl.tiers.format.document import FORMAT
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.format.run_marks import RunMarks, decode_mark

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.fixture
def old(site):
    stored_run.copy_to(site, archive={"training_access": True})
    return site


def test_every_format_and_every_kind_of_mark_is_stored_and_never_made_again():
    assert {path.name for path in STORED.glob("format-*")} == {f"format-{n + 1}" for n in range(FORMAT)}
    names = {path.name.partition("-")[0] for path in STORED.glob("format-*/*/run/marks/*")}
    assert names == {kind.kind for kind in Mark.__subclasses__()}
    with pytest.raises(SystemExit, match="must stay"):
        stored_run.main()


def test_a_stored_summary_gives_back_the_marks_that_it_replaced():
    files = [decode_mark(path.name, path.read_bytes(), path.name) for path in (STORED / "summary").iterdir()]
    (summary,) = RunMarks(files).current
    assert summary.marks and {m.name: m for m in (summary, *summary.marks)} == {m.name: m for m in files}


def test_it_is_listed_with_its_pins_metrics_and_line(old):
    listed = [(e["step"], e["live"], e["tiers"], e["pins"], e["ranks"], e["metrics"]) for e in old.json("ls")]
    assert listed == [
        (25, True, ["lustre"], [], 1, {}),
        (30, False, ["lustre"], [], 2, {"loss": 1 / 3, "tokens": 30}),
        (20, True, ["lustre"], [], 2, {"loss": 0.5, "tokens": 20, "accuracy": 0.75}),
        (10, True, ["archive"], ["warm"], 2, {"loss": 1.0, "tokens": 10}),
        (1, True, ["archive"], [], 1, {"loss": 9}),
    ]
    assert [(link["by"], link["step"]) for link in old.json("show")["lineage"]] == [
        ("import", 1),
        ("job", 20),
        ("job", 25),
    ]
    assert {t["name"]: (t["shape"], t["spread"]) for t in old.json("show", "warm")["tensors"]} == {
        "model.rows": ([257, 128], "sharded"),
        "model.columns": ([2, 5], "sharded"),
        "model.copied": ([3], "replicated"),
        "own.noise": ([2], "per rank"),
    }
    assert {"import", "save", "pin", "rollback", "copy"} <= {event["action"] for event in old.json("log")}
    checked = old.cli("verify")
    assert "5 copies are whole" in checked.stdout and not checked.stderr


def test_training_knows_from_the_receipts_what_it_cannot_reach(site):
    stored_run.copy_to(site)
    with (
        tierctl.Checkpointer(site.policy_file) as ckpt,
        pytest.raises(tierctl.Error, match="only on archive"),
    ):
        ckpt.restore({}, "warm")


@pytest.mark.parametrize("step", [10, 20, 30])
def test_what_two_ranks_saved_is_loaded_restored_and_exported_by_one(old, step):
    for rank in (0, 1):
        expected = {"model": whole_tensors(step), "own": own_values(step, rank)}
        assert_same(tierctl.load(old.policy_file, step, rank=rank), expected)
    state = {"model": {name: tensor * 0 for name, tensor in whole_tensors(step).items()}}
    with tierctl.Checkpointer(old.policy_file) as ckpt:
        ckpt.restore(state, step)
    assert_same(state["model"], whole_tensors(step))
    old.cli("export", step, "--to", "out")
    exported = load_file(old.folder / "out/model.safetensors")
    assert_same({name: exported[name] for name in state["model"]}, whole_tensors(step))


@pytest.mark.slow
def test_two_ranks_get_their_own_shards_and_values_back(old):
    program = """
        from release.stored_run import rank_state
        with tierctl.Checkpointer(policy) as ckpt:
            for step in (10, 20):
                state = rank_state(step, blank=True)
                ckpt.restore(state, step)
                assert_same(gathered(state), gathered(rank_state(step)))
            ckpt.save(40, state)
    """
    results_of(old, "ab", program)
    assert_same(tierctl.load(old.policy_file, keys="model"), {"model": whole_tensors(20)})


def test_the_imported_folder_comes_back_as_it_was(old):
    old.cli("restore", 1, "--to", "out")
    assert tree(old.folder / "out") == FILES | {"shards": None, "empty": None}
    assert os.access(old.folder / "out/run.sh", os.X_OK)


def test_a_job_resumes_with_every_kind_of_value_and_goes_on_saving(site):
    stored_run.copy_to(site, lustre={"keep": {"last": 2}}, archive={"keep": {"last": 1}})
    state, expected = single_rank_state(blank=True), single_rank_state()
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        assert ckpt.restore(state).step == 25
        ckpt.save(26, state)
    assert_same(state["plain"], plain_values())
    assert_same(state["gain"], expected["gain"])
    assert_same(state["model"].state_dict(), expected["model"].state_dict())
    assert_same(state["optim"].state_dict()["state"], expected["optim"].state_dict()["state"])
    assert state["optim"].param_groups[0]["lr"] == 0.5
    assert_same([t.to_dense() for t in state["packed"]], [torch.eye(2)] * 2)

    site.cli("promote", 26, "--to", "archive")
    site.cli("prune")
    assert (site.steps("lustre"), site.steps("archive")) == ([25, 26], [10, 26])
    assert [link["step"] for link in site.json("show")["lineage"]] == [None, None, 25, 26]
