import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "finetune_distilgpt2.py"
TIERS = ["host", "nvme", "lustre", "archive"]


def finetune(site, kill_after_step=None):
    """What it printed."""
    options = ["--steps", "8", "--batch-size", "1", "--length", "16"]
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
