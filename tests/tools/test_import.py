"""`tierctl import`."""

import json
import os
import random
import subprocess

import pytest
import torch
from safetensors.torch import save_file

import tierctl
from support.commands import import_step, listed, save_steps, stored, tree, write_folder
from support.training import filled
from tierctl.engine.storage.directory import step_in

pytestmark = pytest.mark.slow

NOW = ["--settle", "0"]


@pytest.mark.parametrize(
    "name",
    ["checkpoint-500", "global_step500", "iter_0000500", "500", "step_500", "epoch=3-step=500", "ckpt.500",
     "llama-7b-checkpoint-500", "Step-500-loss-1.5", "model_500", "global_step500_hf", "checkpoint_000500",
     "max_steps1000-step500"],
)  # fmt: skip
def test_the_step_is_read_from_the_name(name):
    assert step_in(name) == 500


@pytest.mark.parametrize(
    "name",
    [
        "final",
        "llama-7b",
        "2026-01-05",
        "checkpoint-2026-01-05",
        "step-5k",
        "step-1_000",
        "checkpoint-best-v2",
        "v1.5",
    ],
)
def test_no_step_is_guessed(name):
    assert step_in(name) is None


def test_the_same_tree_comes_back_from_every_tier(site, s3):
    site.policy(lustre={}, archive=s3.tier())
    large = random.Random(0).randbytes((17 << 20) + 5)
    folder = write_folder(
        site.folder / "checkpoint-5", large=large, empty=b"", a__b__c=b"c", run=b"#!/bin/sh"
    )
    for name in ("manifest.json", ".hidden", "é [1] *?", "part-00000.json", "files"):
        (folder / name).write_text(name)
    (folder / "a/nothing").mkdir()
    (folder / "link").symlink_to("a/b/c")
    (folder / "run").chmod(0o755)
    times, before = [path.lstat().st_mtime_ns for path in folder.rglob("*")], tree(folder)

    site.cli("import", f"{folder}/", *NOW)
    site.cli("promote")
    for tier in ("lustre", "archive"):
        site.cli("restore", "--from", tier, "--to", f"from-{tier}")
        assert tree(site.folder / f"from-{tier}") == before
        assert os.access(site.folder / f"from-{tier}/run", os.X_OK)
    assert ([path.lstat().st_mtime_ns for path in folder.rglob("*")], tree(folder)) == (times, before)


def test_a_single_file_is_imported_without_its_neighbours(site):
    site.policy(lustre={})
    folder = write_folder(site.folder / "checkpoints")
    torch.save({"global_step": 500}, file := folder / "epoch=3-step=500.ckpt")
    (folder / "step=600.ckpt").write_bytes(file.read_bytes()[:-30])
    (folder / "step=700.ckpt").touch()

    errors = site.cli("import", *folder.glob("*.ckpt"), "--settle", "0.01s", status=1).stderr
    assert "step=600.ckpt is cut short" in errors and "it is empty" in errors
    assert "imported already" in site.cli("import", file, *NOW).stdout
    assert site.steps("lustre") == [500]
    site.cli("restore", "--to", "back")
    assert {p.name: p.read_bytes() for p in (site.folder / "back").iterdir()} == {
        file.name: file.read_bytes()
    }


def test_the_step_is_read_from_the_content_if_the_name_has_none(site):
    site.policy(lustre={})
    torch.save({"global_step": 40, "epoch": 3}, site.folder / "last.ckpt")
    site.cli("import", "last.ckpt", *NOW)
    assert site.steps("lustre") == [40]


def test_folders_go_in_step_order_and_nothing_is_deleted(site):
    site.policy(lustre={"keep": {"last": 1}})
    names = ["checkpoint-1000", "global_step200", "iter_0000030"]
    report = site.json("import", *(write_folder(site.folder / name) for name in names), *NOW)
    assert [action["step"] for action in report["actions"]] == [30, 200, 1000]
    import_step(site, 500)
    assert [(e["step"], e["live"]) for e in site.json("ls")] == [(s, True) for s in (1000, 500, 200, 30)]


def test_a_second_import_does_nothing_even_after_a_prune(site):
    site.policy(lustre={"keep": {"last": 1}})
    folders = [write_folder(site.folder / f"checkpoint-{step}") for step in (1, 2)]
    site.cli("import", *folders, *NOW, "--metric", "loss=1")
    site.cli("prune")
    before = stored(site)
    report = site.json("import", *folders, *NOW, "--metric", "loss=1")
    assert (report["actions"], len(report["skipped"])) == ([], 2) and stored(site) == before
    (folders[1] / "weights").touch()
    assert site.json("import", *folders, *NOW)["actions"] == []
    site.cli("import", folders[0], *NOW, "--force")
    assert list(listed(site)) == [2, 1]


def test_a_deleted_checkpoint_that_the_rules_would_keep_is_imported_again(site):
    site.policy(lustre={})
    import_step(site, 1)
    site.cli("rm", 1)
    import_step(site, 1)
    assert list(listed(site)) == [1]


def test_new_bytes_for_the_latest_step_supersede_the_old(site):
    site.policy(lustre={})
    for step in (1, 2):
        import_step(site, step)
    site.cli("import", write_folder(site.folder / "out/checkpoint-2", weights=b"checkpoint-X"), *NOW)
    site.cli("restore", 2, "--to", "dir")
    assert (site.folder / "dir/weights").read_bytes() == b"checkpoint-X"
    assert [(entry["step"], entry["live"]) for entry in site.json("ls")] == [(2, True), (2, False), (1, True)]


def test_going_back_takes_a_rollback_which_old_folders_do_not_undo(site):
    site.policy(lustre={})
    for step in (1, 2, 3):
        import_step(site, step)
    write_folder(site.folder / "out/checkpoint-2", weights=b"another try")
    everything = ["import", *(site.folder / "out").iterdir(), *NOW]
    assert "tierctl rollback" in site.cli(*everything, status=1).stderr
    site.cli("rollback", 1)
    site.cli(*everything)
    site.cli("restore", "--to", "dir")
    assert (site.folder / "dir/weights").read_bytes() == b"another try"


def test_a_folder_that_is_being_written_is_refused_and_the_others_are_imported(site):
    site.policy(lustre={})
    names = ("checkpoint-1", "checkpoint-2", "tmp-checkpoint-2")
    folders = [write_folder(site.folder / name) for name in names]
    (site.folder / "checkpoint-4").mkdir()
    with open(folders[0] / "weights", "ab"), open(folders[1] / "weights", "rb"):
        errors = site.cli("import", *folders, "checkpoint-4", *NOW, status=1).stderr
    assert errors.count("still being written") == 3 and f"process {os.getpid()} has weights open" in errors
    assert list(listed(site)) == [2]


@pytest.mark.parametrize("name", ["weights", "optimizer"])
def test_a_folder_that_changes_while_it_is_read_is_not_sealed(site, name):
    site.policy(lustre={"faulty": True})
    folder = write_folder(site.folder / "checkpoint-1")
    with site.fault("lustre", "hang", on="block", name="*/weights") as fault:
        importing = site.start("import", folder, *NOW, stderr=subprocess.PIPE, text=True)
        fault.wait_until_hit()
        (folder / name).write_text("checkpoint-X")
    assert f"{name} has changed" in importing.communicate()[1] and importing.returncode == 1
    assert not list(site.root("lustre").glob("run/step-*"))


def test_a_killed_import_lists_nothing_and_can_be_repeated(site):
    site.policy(lustre={"faulty": True})
    folder = write_folder(site.folder / "checkpoint-1")
    with site.fault("lustre", "hang", on="write", name="*/manifest.json") as fault:
        importing = site.start("import", folder, *NOW)
        fault.wait_until_hit()
        importing.kill()
        importing.wait()
    assert listed(site) == {}
    site.cli("import", folder, *NOW)
    site.cli("verify", 1)


def test_concurrent_imports_are_all_live(site):
    site.policy(lustre={})
    folders = [write_folder(site.folder / f"checkpoint-{step}") for step in (3, 1, 2, 2)]
    processes = [site.start("import", folder, *NOW) for folder in folders]
    assert [process.wait() for process in processes] == [0] * 4
    assert [(entry["step"], entry["live"]) for entry in site.json("ls")] == [(3, True), (2, True), (1, True)]


def test_a_run_that_a_job_is_saving_to_is_refused(site):
    site.policy(lustre={})
    folder = write_folder(site.folder / "checkpoint-5")
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1)).wait()
        assert "is saving to this run" in site.cli("import", folder, *NOW, "--force", status=1).stderr
        ckpt.save(2, filled(2))
    site.cli("import", folder, *NOW)
    assert list(listed(site)) == [5, 2, 1]
    with pytest.raises(tierctl.Error, match="restore"):
        tierctl.load(site.policy_file)


def test_an_earlier_step_does_not_become_a_trained_runs_latest(site):
    site.policy(lustre={})
    save_steps(site, [10])
    site.cli("import", write_folder(site.folder / "checkpoint-5"), *NOW, status=1)
    assert list(listed(site)) == [10]


def test_bad_arguments_import_nothing(site):
    site.policy(lustre={})
    for name in ("checkpoint-1", "step-1", "step-2", "final"):
        write_folder(site.folder / name)
    for arguments, cause in {
        ("final",): "--step",
        ("step-1",): "both be step 1",
        ("step-2", "--step", 3): "both be step 3",
        ("absent-3",): "does not exist",
        ("run.yaml",): "no step",
        ("--time", "yesterday"): "--time",
        ("--metric", "loss=low"): "number",
        ("--step", -1): "--step",
    }.items():
        assert cause in site.cli("import", "checkpoint-1", *arguments, status=2).stderr
    assert "overlap" in site.cli("import", ".", "--step", 1, status=2).stderr
    assert not site.root("lustre").exists()


@pytest.mark.parametrize(
    "make",
    [
        os.mkfifo,
        lambda path: path.symlink_to("nothing"),
        lambda path: path.symlink_to("."),
        lambda path: os.mkdir(bytes(path) + b"\xff"),
    ],
    ids=["pipe", "dangling link", "loop", "name that is not UTF-8"],
)
def test_a_file_that_could_not_be_restored_is_refused(site, make):
    site.policy(lustre={})
    folder = write_folder(site.folder / "checkpoint-1")
    make(folder / "odd")
    assert "odd" in site.cli("import", folder, *NOW, status=1).stderr
    assert listed(site) == {}


def test_the_same_bytes_written_again_come_back_onto_the_live_line(site):
    site.policy(lustre={})
    for step in (1, 2):
        import_step(site, step)
    site.cli("rollback", 1)
    assert "no longer live" in site.cli("import", "out/checkpoint-2", *NOW).stdout
    import_step(site, 2)
    assert site.json("show")["step"] == 2
    site.cli("import", write_folder(site.folder / "out/checkpoint-2", weights=b"other"), *NOW)
    import_step(site, 2)
    site.cli("restore", "--to", "dir")
    assert (site.folder / "dir/weights").read_bytes() == b"checkpoint-2"


def test_a_time_in_the_future_is_warned_of(site):
    site.policy(lustre={})
    assert "future" in import_step(site, 1, "--time", "2999-01-01").stderr


@pytest.mark.parametrize("name", ["model-1.safetensors", "optimizer.pt", None])
def test_a_folder_is_imported_only_once_its_files_are_complete(site, name):
    """Its writer may have paused on another machine, where no open file gives it away."""
    site.policy(lustre={})
    (folder := site.folder / "checkpoint-1").mkdir()
    save_file({"w": torch.ones(100)}, folder / "model-1.safetensors", metadata={"format": "pt"})
    torch.save({"moment": torch.ones(100)}, folder / "optimizer.pt")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w": "model-1.safetensors"}})
    )
    (folder / "other.safetensors").write_text("of a tool that only borrows the suffix")
    file = folder / (name or "model-1.safetensors")
    whole = file.read_bytes()
    if name:
        os.truncate(file, len(whole) - 30)
    else:
        file.unlink()
    refusal = site.cli("import", folder, "--settle", "1ms", status=1).stderr
    assert file.name in refusal and "--settle 0" in refusal and site.steps("lustre") == []
    file.write_bytes(whole)
    site.cli("import", folder, "--settle", "1ms")
    assert site.steps("lustre") == [1]
