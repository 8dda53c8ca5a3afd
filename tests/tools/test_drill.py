"""`tierctl drill`: timed restores, the comparison of checkpoints, and the resume check of a script."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tierctl
from support import forking
from support.commands import import_step, save_steps, stored
from support.forking import run_command
from support.ranks import node_policy, results_of
from support.training import filled
from support.waiting import wait_for
from tierctl.engine.operations.drill.compare import Tolerance, differences
from tierctl.engine.storage.journal import read_journal
from tierctl.engine.storage.locate import open_run
from tierctl.engine.storage.reader import Reader
from tierctl.policies.config.drill_override import DRILL_VARIABLE, DrillOverride

pytestmark = pytest.mark.slow

# It would train for ever, and names its policy itself. Each argument has the flaws of one start.
SCRIPT = """
import itertools, os, sys, time
import torch
import tierctl

start = len(open("starts").readlines()) if os.path.exists("starts") else 0
flaws = "".join(sys.argv[1:][start : start + 1])
data, weights = torch.arange(7.0), torch.zeros(2, 3)
state = {"weights": weights, "position": 0, "now": 0}
with tierctl.Checkpointer("run.yaml") as ckpt:
    restored = None if "never restores" in flaws else ckpt.restore(state)
    with open("starts", "a") as starts:
        print(restored and restored.tier, file=starts)
    position = 0 if "forgets" in flaws else state["position"]
    for step in itertools.count(restored.step + 1 if restored else 1):
        weights[1, 2] = weights[1, 2] / 2 + data[position % 7]
        state["position"] = position = position + 1
        if "clock" in flaws:
            state["now"] = time.time()
        if ckpt.due(step):
            ckpt.save(step, state).wait()
"""


def drills(site):
    run = open_run(site.policy_file)
    return [event for event in read_journal(run, [run.home.name]) if event.action == "drill"]


def results(report):
    return {tier["name"]: tier["result"] for tier in report["tiers"]}


def without_journal(site):
    return [{name: data for name, data in tier.items() if "journal" not in name} for tier in stored(site)]


def scratch_left(site):
    return [
        path for tier in ("host", "nvme", "lustre", "archive") for path in site.root(tier).glob("*drill*")
    ]


def drill_script(site, *flaws, status=0):
    """Does not use `site.cli`, which would take the script's traceback for the command's."""
    arguments = ["-c", "run.yaml", "drill", "--json", "--", sys.executable, "-c", SCRIPT, *flaws]
    done = run_command(arguments, site.folder)
    assert done.returncode == status, done.stderr
    assert not scratch_left(site) and not site.processes()
    return json.loads(done.stdout)


# Timed restores


def test_each_tier_gives_its_newest_copy_and_only_the_journal_changes(site):
    site.policy(host={}, nvme={}, lustre={"promote": "manual", "rto": "1h"}, archive={"promote": "nightly"})
    save_steps(site, [1, 4])
    site.cli("promote", 4, "--to", "host")
    site.cli("promote", 1, "--to", "lustre")
    before = without_journal(site)

    report = site.json("drill")
    assert [(t["result"], t["step"], t["steps_behind"], t["rto"]) for t in report["tiers"]] == [
        ("ok", 4, 0, None), ("ok", 4, 0, None), ("ok", 1, 3, 3600), ("empty", None, None, None),
    ]  # fmt: skip
    assert without_journal(site) == before
    events = drills(site)
    assert [(e.tier, e.error) for e in events] == [("host", None), ("nvme", None), ("lustre", None)]
    assert all(e.checkpoint and e.seconds and e.bytes > 4000 for e in events)

    assert list(results(site.json("drill", 1)).values()) == ["empty", "ok", "ok", "empty"]
    assert "3 steps" in site.cli("drill", "--from", "lustre").stdout
    site.cli("drill", "--from", "archive", status=3)
    site.cli("drill", 1, "--from", "host", status=3)


def test_the_newest_healthy_copy_is_drilled_and_a_diverged_one_reported(site):
    model = torch.nn.Linear(2, 2)
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        ckpt.save(1, {"model": model}).wait()
        model.weight.data.fill_(float("nan"))
        ckpt.save(2, {"model": model})
    done = site.cli("drill", "--json")
    assert json.loads(done.stdout)["tiers"][0]["step"] == 1 and "step 2 has diverged" in done.stderr


def test_a_damaged_slow_or_unreachable_tier_fails_though_another_has_the_bytes(site):
    site.policy(nvme={}, lustre={"faulty": True, "rto": "10ms"}, archive={"faulty": True})
    save_steps(site, [1])
    site.flip("nvme", 1)
    with site.fault("lustre", 0.05, "read", "*.safetensors"), site.fault("archive", "Unreachable"):
        report = site.json("drill", status=1)
    assert results(report) == {"nvme": "damaged", "lustre": "slow", "archive": "unreachable"}
    assert [event.error for event in drills(site)] == [tier["error"] for tier in report["tiers"]]


def test_a_damaged_manifest_is_not_passed_over_for_an_older_folder(site):
    site.policy(lustre={})
    for step in (1, 2):
        import_step(site, step)
    assert results(site.json("drill")) == {"lustre": "ok"}
    site.flip("lustre", 2, "manifest.json", at=40)
    (tier,) = site.json("drill", status=1)["tiers"]
    assert (tier["step"], tier["result"]) == (2, "damaged")


def test_a_save_takes_the_memory_that_a_drill_is_reading(site):
    site.policy({"timeout": "20s"}, host={"faulty": True, "capacity": "6MB"}, nvme={})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1, 1 << 20)).wait()
        with site.fault("host", "hang", "read", "*.safetensors", node="drill") as fault:
            environment = os.environ | {"TIERCTL_NODE": "drill"}
            drill = site.start("drill", "--from", "host", "--json", stdout=subprocess.PIPE, env=environment)
            fault.wait_until_hit()
            ckpt.save(2, filled(2, 1 << 20)).wait()
            assert site.steps("host") == [2]
        (tier,) = json.loads(drill.communicate(timeout=60)[0])["tiers"]
    assert (tier["step"], tier["result"]) == (2, "ok")


@pytest.mark.moto(reason="MinIO has no Glacier")
def test_a_frozen_copy_stays_frozen(site, s3):
    site.policy(lustre={}, archive=s3.tier(storage_class="GLACIER", promote="nightly"))
    import_step(site, 1)
    site.cli("archive")
    assert results(site.json("drill")) == {"lustre": "ok", "archive": "frozen"}
    site.cli("drill", "--from", "archive", status=75)  # moto would have thawed it at once.
    assert [event.tier for event in drills(site)] == ["lustre"]


SHARDED = """
import tierctl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

mesh = init_device_mesh("cpu", (size,))
with tierctl.Checkpointer(policy) as ckpt:
    for step in (1, 2):
        whole = torch.zeros(4, 3)
        whole[3, 1] = step
        state = {name: distribute_tensor(whole.clone(), mesh, [how])
                 for name, how in {"sharded": Shard(0), "replicated": Replicate()}.items()}
        ckpt.save(step, state | {"own": rank * step}).wait()
"""


def test_many_nodes_are_drilled_by_share_and_compared_by_rank(site):
    node_policy(site, nvme={}, lustre={})
    results_of(site, "ab", SHARDED)
    assert results(site.json("drill")) == {"nvme": "elsewhere", "lustre": "ok"}
    share, whole = site.json("drill", env=os.environ | {"TIERCTL_NODE": "b"})["tiers"]
    assert "rank 1 of 2" in share["note"] and share["bytes"] < whole["bytes"]

    found = {d.path: d for d in compared(site)}
    assert len(compared(site)) == 3 and found["own"].rank == found["sharded"].rank == 1
    assert found["sharded"].index == found["replicated"].index == (3, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ["python", "train.py"],
        ["--"],
        ["5", "--", "true"],
        ["--rtol", "0.1"],
        ["--rtol", "nan", "--", "true"],
        ["--timeout", "soon", "--", "true"],
        ["--from", "nowhere", "--", "true"],
    ],
)
def test_bad_usage(site, arguments):
    site.policy(nvme={})
    site.cli("drill", *arguments, status=2)


# Comparing


def compared(site, **tolerance):
    """The differences between step 1, as the control, and step 2."""
    run = open_run(site.policy_file)
    first, second = run.list_tiers().checkpoints.values()
    with Reader(first, [run.home]) as control, Reader(second, [run.home]) as other:
        return differences(control, other, Tolerance(**tolerance))


def test_each_value_that_differs_is_named_with_its_place(site):
    def state(x):
        large = torch.zeros(3, 1 << 20)
        large[2, 5] = x
        progress = {"state": {"log_history": [x] * 2000, "epoch": x}}
        return {
            "same": [torch.tensor([float("nan")]), float("inf"), {"a", "b"}, torch.empty(0), b"\xff"],
            "large": large,
            "half": torch.tensor(x, dtype=torch.bfloat16),
            "array": np.array([[1, 2], [3, int(x * 64)]]),
            "plain": {"lr": x, "mean": np.float32(x)},
            "trainer": json.dumps(progress).encode(),
        }

    site.policy(lustre={})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, state(1.0) | {"grown": torch.zeros(1), "lost": 1})
        ckpt.save(2, state(1.03125) | {"grown": torch.zeros(2)})
    floats = "1.0", "1.03125"
    assert {d.path: (d.index, d.control, d.resumed) for d in compared(site)} == {
        "large": ((2, 5), *floats),
        "half": ((), *floats),
        "array": ((1, 1), "64", "66"),
        "plain.lr": (None, *floats),
        "plain.mean": (None, *floats),
        "trainer.state.epoch": (None, *floats),
        "grown": (None, "float32[1]", "float32[2]"),
        "lost": (None, "1", "absent"),
    }
    for tolerance in ({"rtol": 0.04}, {"atol": 0.04}):
        assert [d.path for d in compared(site, **tolerance)] == ["array", "grown", "lost"]
    assert len(compared(site, rtol=0.03)) == 8
    assert [d.path for d in compared(site, skip=("*a*", "grow"))] == ["grown", "lost"]
    with pytest.raises(tierctl.UsageError, match="no value to compare"):
        compared(site, skip=("*",))


def test_folders_are_compared_by_what_their_files_hold(site):
    site.policy(lustre={})
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for step in (1, 2):
            with ckpt.save_dir(step) as folder:
                save_file({"w": torch.tensor([0.0, step])}, folder / "model.safetensors")
                (folder / "state.json").write_text(json.dumps({"seen": step}))
                (folder / "broken.json").write_text(f"{{{step}")
                (folder / f"only-{step}").touch()
    assert {d.path: d.index for d in compared(site, skip=("only-2",))} == {
        "model.safetensors.w": (1,), "state.json.seen": None, "broken.json": (1,), "only-1": None,
    }  # fmt: skip


# Scripts


def test_a_script_under_drill_gets_the_scratch_policy_however_it_asks(site, monkeypatch):
    real = tierctl.load_policy(site.policy(nvme={}))
    scratch, base, other = (real.model_copy(update={"run": run}) for run in ("scratch", "base", "other"))
    override = site.folder / "override"
    override.write_text(
        DrillOverride(run="run", scratch=scratch, allowed=("base",)).model_dump_json(exclude_defaults=True)
    )
    monkeypatch.setenv(DRILL_VARIABLE, str(override))
    assert {tierctl.load_policy(way).run for way in (site.policy_file, real, real.as_data(), scratch)} == {
        "scratch"
    }
    assert tierctl.load_policy(base) == base
    with pytest.raises(tierctl.PolicyError, match="--allow-run"):
        tierctl.Checkpointer(other)
    override.unlink()
    with pytest.raises(tierctl.PolicyError, match="has ended"):
        tierctl.Checkpointer(real)


def test_a_correct_script_passes_from_each_tier_and_leaves_the_real_run_alone(site, s3):
    archive = s3.tier(promote="nightly", training_access=False, storage_class="STANDARD_IA", compress="zstd")
    site.policy(host={}, lustre={"every": "1d", "keep": {"last": 1}}, archive=archive)
    save_steps(site, [1000])
    before = without_journal(site)
    report = drill_script(site)
    assert results(report) == {"host": "ok", "lustre": "ok", "archive": "ok"}
    assert (report["resumed_step"], report["compared_steps"]) == (5, [10, 15])
    assert (site.folder / "starts").read_text().split() == ["None", "host", "lustre", "lustre"]
    assert without_journal(site) == before and not s3.keys(archive)
    assert [(event.tier, event.error) for event in drills(site)] == [(None, None)]


def test_a_lost_data_position_a_clock_and_a_missing_restore_are_told_apart(site):
    site.policy(nvme={}, lustre={}, archive={})
    # The control, the resume from nvme, the second control, and the resumes from lustre and archive.
    report = drill_script(site, "clock", "clock, forgets", "clock", "clock", "never restores", status=1)
    assert results(report) == {"nvme": "differs", "lustre": "nondeterministic", "archive": "not_restored"}
    assert drills(site)[0].error == "; ".join(tier["error"] for tier in report["tiers"])
    assert report["tiers"][0]["difference"] == {
        "step": 10, "path": "weights", "rank": None, "index": [1, 2],
        "control": "3.75390625", "resumed": "6.31640625",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["true"], ["without saving"]),
        (["no-such-program"], ["status 127", "cannot start no-such-program"]),
        (["sh", "-c", "printf 'out of \\033luck'; exit 7"], ["status 7", "out of \\x1bluck"]),
    ],
)
def test_a_script_that_gives_no_control_is_shown(site, command, words):
    site.policy(nvme={})
    shown = site.cli("drill", "--", *command, status=1).stderr
    assert all(word in shown for word in words) and drills(site)[0].error


def test_a_script_is_ended_at_the_deadline_with_workers_that_have_left_its_session(site):
    site.policy(nvme={})
    done = site.cli("drill", "--timeout", "300ms", "--", "sh", "-c", "setsid sleep 999 & sleep 999", status=1)
    assert "raise --timeout" in done.stderr and not site.processes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_drill_leaves_no_process_and_at_last_no_data(site, number):
    site.policy(nvme={})
    script = 'mkdir out; echo 1 >out/weights; "$@"; setsid sleep 999 & touch ready; sleep 999'
    importing = site.command("import", "out", "--step", 1, "--settle", 0)
    command = site.command("drill", "--", "sh", "-c", script, "sh", *importing)
    environment = os.environ | {"TMPDIR": str(site.folder)}
    with forking.Popen(command, torch=True, cwd=site.folder, env=environment) as drill:
        wait_for((site.folder / "ready").exists, "the script to save")
        assert [copy.parent for copy in site.copies("nvme")] == scratch_left(site) != []
        drill.send_signal(number)
    site.wait_for_processes()
    if number == signal.SIGKILL:
        site.cli("drill", "--", "true", status=1)
    assert drill.returncode and not scratch_left(site)


def test_a_wiped_disk_fails_and_an_older_copy_does_not_clear_a_failure(site):
    with tierctl.Checkpointer(site.policy(host={}, nvme={}, lustre={})) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"step": torch.full((9,), step)}).wait()
    site.wipe("nvme")
    site.flip("lustre", 2)
    assert [tier["result"] for tier in site.json("drill", status=1)["tiers"]] == ["empty", "lost", "damaged"]
    site.cli("drill", 1, "--from", "lustre")
    assert site.json("status")["tiers"][2]["last_drill"]["error"]
