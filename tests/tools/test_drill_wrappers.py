"""However a drill's command is wrapped, its script stays out of the real run, and real jobs stay in."""

import shlex
import subprocess
import sys

import pytest

import tierctl
from support import forking
from support.commands import save_steps, stored
from support.forking import run_command
from support.training import filled
from support.waiting import wait_for
from tierctl.engine.storage.drill_lease import DRILL_LEASE

pytestmark = pytest.mark.slow

# Only loads its policy, which is the first thing that a Checkpointer does, and so needs no torch.
OPENS = "import tierctl, yaml; tierctl.load_policy(yaml.safe_load(open('run.yaml'))); open('opened', 'w')"
PYTHON = shlex.join([sys.executable, "-c", OPENS])
# As sudo does through PAM.
RESETS_LIMITS = "prlimit --locks=unlimited"
NAMESPACE = "unshare --map-root-user --pid --fork --mount-proc"


def without_journal(site):
    return [{name: data for name, data in tier.items() if "journal" not in name} for tier in stored(site)]


def start_drill(site, *command):
    arguments = site.command("drill", "--", *command)
    return forking.Popen(arguments, torch=True, cwd=site.folder, stderr=subprocess.PIPE, text=True)


def test_a_script_that_has_lost_its_environment_is_refused_the_real_run(site):
    site.policy(lustre={"keep": {"last": 1}})
    save_steps(site, [1])
    before = without_journal(site)
    lines = [f"env -i {PYTHON}", f"{RESETS_LIMITS} setsid --fork --wait env -u TIERCTL_DRILL {PYTHON}"]
    if subprocess.run(f"{NAMESPACE} true", shell=True, capture_output=True).returncode == 0:
        lines.append(f"{NAMESPACE} env -i {PYTHON}")
    done = run_command(["-c", "run.yaml", "drill", "--", "sh", "-c", "; ".join(lines)], site.folder)
    assert done.returncode == 1 and "the command removes TIERCTL_DRILL" in (shown := done.stderr)
    assert shown.count("PolicyError: this process was started by a drill") == len(lines)
    assert not (site.folder / "opened").exists() and without_journal(site) == before


def test_a_real_job_starts_and_saves_during_a_drill(site):
    site.policy(lustre={"keep": {"last": 1}})
    with start_drill(site, "sh", "-c", "touch ready; until [ -e over ]; do sleep 0.05; done") as drill:
        wait_for((site.folder / "ready").exists, "the script to start")
        save_steps(site, [1, 2])
        (site.folder / "over").touch()
        assert "without saving" in drill.communicate(timeout=60)[1]
    assert site.steps("lustre") == [2]


def test_no_job_opens_the_real_run_while_the_command_starts_one_elsewhere(site, monkeypatch):
    """This process stands for the script on the far side of ssh, and for a real job that is open."""
    site.policy(lustre={})
    (ssh := site.folder / "ssh").write_text("#!/bin/sh\nuntil [ -e over ]; do sleep 0.05; done; exit 1\n")
    ssh.chmod(0o755)
    leases = site.root("lustre") / "run" / "leases"
    with (
        tierctl.Checkpointer(site.policy_file) as real,
        start_drill(site, "sh", "-c", "./ssh; exit 1") as drill,
    ):
        try:
            wait_for(lambda: any(leases.glob(f"{DRILL_LEASE}_*")), "the drill to see ssh")
            with pytest.raises(tierctl.Refused, match="TIERCTL_DRILL=no"):
                tierctl.Checkpointer(site.policy_file)
            real.save(1, filled(1)).wait()
            with monkeypatch.context() as patch:
                patch.setenv("TIERCTL_DRILL", "no")
                tierctl.Checkpointer(site.policy_file).close()
        finally:
            (site.folder / "over").touch()
        assert "the command runs ssh" in drill.communicate(timeout=60)[1]
    save_steps(site, [2], resume=True)
    assert site.steps("lustre") == [1, 2]


def test_a_script_that_starts_after_its_command_has_returned_is_refused_too(site):
    site.policy(lustre={})
    (site.folder / "docker").symlink_to("/bin/true")
    assert "the command runs docker" in site.cli("drill", "--", "./docker", "run", "-d", status=1).stderr
    with pytest.raises(tierctl.Refused, match="a drill of the run"):
        tierctl.Checkpointer(site.policy_file)
