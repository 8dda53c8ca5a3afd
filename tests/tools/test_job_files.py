"""No scheduler runs here, so each test takes the command out of its file and runs that."""

import configparser
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.commands import import_step

pytestmark = pytest.mark.slow

JOBS = Path(__file__).resolve().parents[2] / "configs" / "jobs"
SRUN = """#!/bin/sh
shift
for task in 0 1; do SLURM_PROCID=$task SLURM_STEP_NUM_TASKS=2 "$@" & done
wait
"""


def from_cron():
    *_, user, command = (JOBS / "tierctl-archive.cron").read_text().splitlines()[-1].split(maxsplit=6)
    assert user.isalpha() and "%" not in command  # To cron, % is a newline.
    return ["sh", "-c", command]


def from_systemd():
    units = configparser.ConfigParser(strict=False)
    units.read([JOBS / "tierctl-archive.service", JOBS / "tierctl-archive.timer"])
    assert units["Timer"].getboolean("Persistent")
    return shlex.split(units["Service"]["ExecStart"].replace("/opt/tierctl/bin/", ""))


def from_slurm():
    return ["sh", "-c", f'bash "{JOBS}/tierctl-archive.sbatch" /shared/policies/*.yaml']


def from_kubernetes():
    job = yaml.safe_load((JOBS / "tierctl-archive.cronjob.yaml").read_text())["spec"]["jobTemplate"]
    [container] = job["spec"]["template"]["spec"]["containers"]
    return [word.replace("/policies", "/shared/policies") for word in container["command"]]


@pytest.mark.parametrize("command", [from_cron, from_systemd, from_slurm, from_kubernetes])
def test_each_job_archives_every_policy_and_passes_a_failure_on(site, command):
    for name in ("policies", "logs", "bin"):
        (site.folder / name).mkdir()
    (site.folder / "bin/sbatch").symlink_to("/bin/echo")
    (site.folder / "bin/srun").write_text(SRUN)
    (site.folder / "bin/srun").chmod(0o755)
    site.policy(lustre={}, archive={"promote": "nightly"})
    import_step(site, 1)
    site.policy_file.rename(site.folder / "policies/good.yaml")

    def run():
        words = [word.replace(" /shared/", f" {site.folder}/") for word in command()]
        path = os.pathsep.join([f"{site.folder}/bin", os.path.dirname(sys.executable), os.defpath])
        return subprocess.run(words, env=os.environ | {"PATH": path}, capture_output=True, text=True)

    assert run().returncode == 0 and site.steps("archive") == [1]
    (site.folder / "policies/bad.yaml").write_text("run: [")
    failed = run()
    assert failed.returncode == 1 and "bad.yaml" in failed.stderr
    assert ("--begin=" in failed.stdout) == (command is from_slurm)
    assert failed.stderr.count("error:") == (3 if command is from_slurm else 1)
