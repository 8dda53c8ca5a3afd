import os
import subprocess
import time
from datetime import datetime, timedelta

import pytest

import tierctl
from support.commands import import_step, listed, restored_step, save_steps, write_folder
from tierctl.tiers.layout import temporary_name

pytestmark = pytest.mark.slow

BEST = {"metric": "loss", "mode": "min"}


def losses(*values):
    return [{"loss": value} for value in values]


@pytest.mark.parametrize("while_training", [True, False])
def test_the_best_stays_beside_the_last(site, while_training):
    keep = {"keep": {"last": 2, "best": BEST}}
    site.policy(host={}, lustre=keep if while_training else {})
    save_steps(site, range(1, 9), metrics=losses(5, 1, 4, 4, 3, 3, 2, 2))
    site.policy(host={}, lustre=keep)
    site.cli("prune")
    assert sorted(listed(site)) == site.steps("lustre") == [2, 7, 8]
    assert restored_step(site) == 8


def test_the_ranking_spans_restarts(site):
    site.policy(host={}, lustre={"keep": {"last": 1, "best": BEST | {"count": 2}}})
    save_steps(site, [1, 2, 3], metrics=losses(0.1, 0.2, 0.5))
    site.run(
        """
        import sys, tierctl
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.restore({"step": 0})
            for step, loss in enumerate([0.4, 0.15, 0.6], start=4):
                ckpt.save(step, {"step": step}, metrics={"loss": loss})
        """,
        forked=True,
    )
    assert [entry["metrics"]["loss"] for entry in site.json("ls")] == [0.6, 0.15, 0.1]


def test_days_are_the_policys_whatever_the_machines_time_zone(site):
    site.policy(timezone="America/New_York", lustre={"keep": {"daily": 5}})
    for step in range(1, 11):  # The clocks go forward in the night to 8 March.
        time = datetime(2026, 3, 6, 0, 30) + timedelta(days=(step - 1) // 2, hours=23 * (1 - step % 2))
        import_step(site, step, "--time", time.isoformat())
    subprocess.run(["cp", "-a", site.root("lustre"), site.folder / "unpruned"], check=True)
    for zone in ("Asia/Tokyo", "America/Los_Angeles"):
        site.wipe("lustre")
        subprocess.run(["cp", "-a", site.folder / "unpruned", site.root("lustre")], check=True)
        site.cli("prune", env=os.environ | {"TZ": zone})
        assert site.steps("lustre") == [2, 4, 6, 8, 10]


def test_what_a_killed_writer_left_beside_the_copies_goes_after_an_hour(site):
    site.policy(lustre={})
    save_steps(site, [1])
    run = site.root("lustre") / "run"
    old = [run / folder / temporary_name() for folder in ("", "marks", "leases", "journal")]
    spared = [run / "marks" / temporary_name(), run / "marks" / "notes.tmp"]
    for path in (*old, *spared):
        path.parent.mkdir(exist_ok=True)
        path.write_text("{")
    for path in (*old, spared[1]):
        os.utime(path, (0, time.time() - 3700))
    assert site.cli("prune", "--dry-run").stdout.count("would sweep up after a crash on lustre") == 4
    assert all(path.exists() for path in old)
    site.cli("prune")
    assert [path for path in (*old, *spared) if path.exists()] == spared


def test_ls_and_a_dry_run_say_why_each_copy_stays_or_goes(site):
    site.policy(lustre={"keep": {"last": 1, "milestones": {"step": 2}}})
    for step in (1, 2, 3):
        import_step(site, step)
    for shown in (site.cli("ls").stdout, site.cli("prune", "--dry-run").stdout):
        lines = sorted(line[line.index("step-") :] for line in shown.splitlines() if "step-" in line)
        for line, reason in zip(lines, ("no rule keeps it", "milestone step 2", "last 1"), strict=True):
            assert reason in line


def test_a_late_evaluation_counts_for_best(site):
    site.policy(lustre={"keep": {"last": 1, "best": BEST | {"wait": "6h"}}})
    import_step(site, 1, "--time", (datetime.now().astimezone() - timedelta(hours=7)).isoformat())
    for step in (2, 3, 4):
        import_step(site, step)
    site.cli("prune")
    assert site.steps("lustre") == [1, 2, 3, 4]
    site.cli("annotate", 2, "loss=0.1")
    site.cli("prune")
    assert site.steps("lustre") == [2, 3, 4]
    site.cli("annotate", 3, "loss=0.2")
    site.cli("annotate", 2, "loss=0.3", "epoch=2")
    assert site.json("show", 2)["metrics"] == {"loss": 0.3, "epoch": 2}
    site.cli("prune")
    assert site.steps("lustre") == [3, 4]


def test_a_copy_is_not_taken_from_under_a_reader(site):
    site.policy(lustre={"faulty": True, "keep": {"last": 1}})
    for step in (1, 2):
        import_step(site, step)
    with site.fault("lustre", "hang", on="read", name="*/weights") as fault:
        reader = site.start("restore", 1, "--to", site.folder / "dir")
        fault.wait_until_hit()
        site.cli("prune")
        assert site.json("ls")[1]["stays"] == {"lustre": ["being read"]}
    assert reader.wait() == 0 and (site.folder / "dir/weights").read_text() == "checkpoint-1"
    site.cli("prune")
    assert site.steps("lustre") == [2]


def test_a_reader_needs_no_write_access(site):
    site.policy(lustre={"faulty": True})
    import_step(site, 1)
    with site.fault("lustre", "Denied", on="write"), site.fault("lustre", "Denied", on="delete"):
        for arguments in (["ls"], ["show"], ["status"], ["log"], ["verify"], ["restore", "--to", "dir"]):
            assert site.cli(*arguments).stderr == ""


def test_a_busy_folder_is_reported_and_cleared_later(site):
    site.policy(lustre={"faulty": True})
    save_steps(site, [1, 2, 3])
    site.policy(lustre={"faulty": True, "keep": {"last": 1}})
    with site.fault("lustre", "Unreachable", on="delete", name="*/step-00000001*.safetensors"):
        assert "step-00000001" in site.cli("prune", status=1).stderr
        assert list(listed(site)) == [3]
        with pytest.raises(tierctl.NotFound):
            tierctl.load(site.policy_file, 1)
    site.cli("prune")
    assert [path.name[:13] for path in site.root("lustre").glob("run/step-*")] == ["step-00000003"]


def test_only_this_runs_own_files_are_deleted(site):
    site.policy(run="other", lustre={})
    import_step(site, 1)
    site.policy(lustre={"keep": {"last": 1}})
    for step in (1, 2):
        import_step(site, step)
    run = site.root("lustre") / "run"
    strangers = [next(run.glob("step-00000001*")) / "notes.txt", write_folder(run / "step-1") / "weights"]
    strangers[0].write_text("mine")
    site.cli("prune")
    assert list(listed(site)) == [2] and all(path.exists() for path in strangers)
    assert len(list(site.root("lustre").glob("other/*/manifest.json"))) == 1


def test_clean_frees_the_node_of_what_is_safe_below(site):
    site.policy(host={}, nvme={}, lustre={"keep": {"last": 1}})
    program = """
        import os, sys, tierctl, torch
        ckpt = tierctl.Checkpointer(sys.argv[1])
        for step in (1, 2):
            ckpt.save(step, {"weights": torch.ones(1000)}).wait()
        os._exit(0)
        """
    site.run(program, forked=True)
    site.wait_for_processes()
    assert listed(site) == {2: ["host", "nvme", "lustre"], 1: ["nvme"]}
    assert "1 copy stays" in site.cli("clean").stdout
    assert listed(site) == {2: ["lustre"], 1: ["nvme"]}
    assert not list(site.root("host").rglob("*"))


def test_a_rule_by_a_metric_that_no_checkpoint_has_is_warned_of(site):
    site.policy(lustre={"keep": {"best": BEST | {"metric": "los"}}})
    for step in (1, 2):
        import_step(site, step, "--metric", "loss=1")
    for arguments in (["--dry-run"], []):
        assert '"los", but no checkpoint has' in site.cli("prune", *arguments).stderr
    site.policy(lustre={"keep": {"milestones": {"steps": 10}}})
    assert 'did you mean "step"' in site.cli("check", status=2).stderr


def test_a_nodes_disk_does_not_replace_a_pins_shared_copy(site):
    site.policy(lustre={"keep": {"last": 1}}, nvme={})
    for step in (1, 2):
        import_step(site, step)
    site.cli("pin", 1, "v1")
    site.cli("promote")
    assert listed(site)[1] == ["lustre", "nvme"]
