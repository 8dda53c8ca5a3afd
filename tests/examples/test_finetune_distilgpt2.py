import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "finetune_distilgpt2.py"
TIERS = ["host", "nvme", "lustre", "archive"]


def finetune(site, kill_after_step=None):
    """What it printed."""
    options = ["--steps", "16", "--batch-size", "1", "--length", "48"]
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
    site.policy(run="control", nvme={})
    control = finetune(site)
    assert len({line.split()[-1] for line in control}) == 17
    site.wipe("nvme")

    last = {"keep": {"last": 1}}
    site.policy(save={"every": "3 steps"}, host={}, nvme=last, lustre=last, archive=own_s3.tier(**last))
    assert finetune(site, kill_after_step=5)[:5] == control[:5]
    for index, tier in enumerate(TIERS):
        [latest] = site.json("ls")
        assert latest["tiers"] == TIERS
        site.wipe(*TIERS[:index])
        step = latest["step"]
        resumed, *lines = finetune(site, kill_after_step=None if tier == "archive" else step + 5)
        assert resumed == f"resumed step {step} from {tier}"
        assert len(lines) >= 5 and lines == control[step:][: len(lines)]
    assert lines[-1] == control[-1] and lines[-1].startswith("weights ")
    site.wipe(*TIERS[:3])
