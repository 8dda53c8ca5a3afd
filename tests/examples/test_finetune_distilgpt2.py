"""The distilgpt2 example, with the real model, under kills, a NaN and a preemption."""

import shutil
import signal
import socket
import subprocess
import sys

import pytest

from support.torchrun import EXAMPLES, Launch, outcome_without_torchrun
from tierctl.policies.config.load import load_policy

EXAMPLE = EXAMPLES / "finetune_distilgpt2.py"
TIERS = ["host", "nvme", "lustre", "archive"]
SMALL = ["--steps", "8", "--batch-size", "1", "--length", "16"]
WITH_ONE_NAN = """
import itertools, os, runpy, sys, torch

def insert_nan(module, inputs, output, steps=itertools.count(1)):
    if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 50_000 and next(steps) == 3:
        return output * torch.nan

if os.environ["RANK"] == "1":
    torch.nn.modules.module.register_module_forward_hook(insert_nan)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def finetune(site, kill_after_step=None):
    """Runs the example in one process, and returns the lines that it printed."""
    options = [*SMALL, "--workers", "0"]
    lines = []
    with subprocess.Popen(
        [sys.executable, EXAMPLE, site.policy_file, *options], stdout=subprocess.PIPE
    ) as job:
        for line in job.stdout:
            lines.append(line.decode().strip())
            if lines[-1].startswith(f"step {kill_after_step} "):
                job.kill()
    assert job.returncode == (-signal.SIGKILL if kill_after_step else 0)
    site.wait_for_processes()
    return lines


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_killed_run_resumes_bit_equal_from_each_tier(site, own_s3):
    """The second step after a restore is the first whose loss depends on the optimizer's state."""
    site.policy(run="control", nvme={})
    control = finetune(site)
    assert len({line.split()[-1] for line in control}) == 9
    site.wipe("nvme")

    last = {"keep": {"last": 1}}
    site.policy(save={"every": "4 steps"}, host={}, nvme=last, lustre=last, archive=own_s3.tier(**last))
    assert finetune(site, kill_after_step=6)[:6] == control[:6]
    for index, tier in enumerate(TIERS):
        [latest] = site.json("ls")
        assert (latest["step"], latest["tiers"]) == (4, TIERS[max(index - 1, 0) :])
        site.wipe(*TIERS[:index])
        resumed, *lines = finetune(site, kill_after_step=None if tier == "archive" else 6)
        assert resumed == f"resumed step 4 from {tier}"
        assert len(lines) >= 2 and lines == control[4:][: len(lines)]
    assert lines[-1] == control[-1] and lines[-1].startswith("weights ")
    assert [(row["step"], row["tiers"]) for row in site.json("ls")] == [(8, TIERS[1:])]  # Memory is freed.
    site.wipe(*TIERS[:3])


@pytest.fixture
def starter_policy(site):
    """Has `tierctl init` write the site's policy, and removes its tiers' folders afterwards."""
    site.cli("init", site.policy_file, policy=False)
    yield
    site.wait_for_processes()
    for tier in load_policy(site.policy_file).tiers:
        shutil.rmtree(tier.path, ignore_errors=True)


def torchrun(site, *arguments):
    command = ["torchrun", "--standalone", "--nproc-per-node", "2", *arguments, *SMALL]
    return Launch(site, ([str(word) for word in command], {}))


def on_forked_ranks(site, *arguments):
    """Runs two ranks of this node without torchrun, and returns the Outcome of rank 0."""
    return outcome_without_torchrun(site, [socket.gethostname()] * 2, *arguments, *SMALL, "--workers", 0)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_nan_and_a_preemption_cost_a_run_with_the_starter_policy_nothing(site, starter_policy):
    control_policy = site.folder / "control.yaml"
    site.cli("init", control_policy, "--run", "control", policy=False)
    undisturbed = on_forked_ranks(site, EXAMPLE, control_policy)
    control = undisturbed.result
    assert len({line.split()[-1] for line in control}) == 9
    assert "diverged" not in str(undisturbed.warnings)

    (wrapper := site.folder / "with_one_nan.py").write_text(WITH_ONE_NAN)
    diverging = on_forked_ranks(site, wrapper, EXAMPLE, site.policy_file, "--save-at", 2, 4, 5, 6, 7)
    lines = diverging.result
    assert lines[:3] == control[:3] and all(line.endswith("loss nan") for line in lines[3:8])
    assert "transformer.wte.weight" in str(diverging.warnings)
    assert {row["step"]: row["diverged"] for row in site.json("ls")} == {2: False, 8: True}
    site.cli("status", "--max-age", "1h", status=1)

    preempted = torchrun(site, EXAMPLE, site.policy_file)
    preempted.await_step(3)
    preempted.processes[0].terminate()
    resumed, *lines, last = preempted.finish(status=1)  # torchrun's own status after a signal.
    assert resumed.startswith("resumed step 2 ") and "diverged" in preempted.errors
    assert lines == control[2:][: len(lines)] and last == f"stopped after step {2 + len(lines)}"

    resumed, *rest = torchrun(site, EXAMPLE, site.policy_file).finish()
    assert resumed.startswith(f"resumed step {2 + len(lines)} ")
    assert [*lines, *rest] == control[2:]
    assert not any(row["diverged"] for row in site.json("ls"))
    site.cli("status", "--max-age", "1h")
