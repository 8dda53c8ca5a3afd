"""How the GPU check handles failures. CI runs the whole check as a rehearsal."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

STAGES = """
import signal, subprocess, sys

def fail(settings):
    settings.record("tierctl/stall", 0.3)
    raise RuntimeError("an illegal memory access")

def hang(settings):
    subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"], start_new_session=True)
    signal.pause()

def measure(settings):
    settings.record("limit: copy_ to pinned memory/stall", 0.2)
"""
CHECK = """
import sys
from pathlib import Path
from benchmarks.gpu_check import report
from benchmarks.gpu_check.settings import Settings
from benchmarks.gpu_check.stages import Stage, run_stages

folder = Path(sys.argv[1])
settings = Settings(False, 10, folder, None, folder / "memory", folder / "disk")
settings.results_file.touch()
shares = {"fail": 50, "hang": 0.5, "measure": 50}
stages = [Stage(name, f"stages:{name}", seconds) for name, seconds in shares.items()]
print(report.render(settings, list(run_stages(stages, settings, 100)), stages))
"""


def test_the_check_goes_on_after_a_failure_and_a_hang_and_reports_both(site):
    (site.folder / "stages.py").write_text(STAGES)
    (site.folder / "venv").symlink_to(sys.prefix)
    environment = os.environ | {"PYTHONPATH": str(site.folder)}
    report = subprocess.check_output(
        [sys.executable, "-c", CHECK, site.folder], cwd=ROOT, env=environment, text=True
    )

    assert "**fail: exit status 1**" in report and "RuntimeError: an illegal memory access" in report
    assert "**hang: timed out" in report
    assert "**eager stall ÷ the bare copy: missed**" in report and "| 1.5× | ≤ 1.1× | NO |" in report
    assert "rehearsal" not in report and "Everything passed" not in report
    site.wait_for_processes()


def test_without_a_gpu_the_check_fails_and_still_describes_the_machine(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--output", tmp_path, "--disk", tmp_path]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True
    )

    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 1
    assert "- GPU: none" in report and "pass --rehearse" in report and "**gpu tests: not run**" in report
