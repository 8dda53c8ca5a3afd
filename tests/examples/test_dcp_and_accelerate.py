"""Each example is killed, loses all but the archive, and still ends as if it had never stopped."""

import os
import signal
import sys

import pytest

from support import forking
from support.torchrun import EXAMPLES, Launch, without_torchrun

DCP, ACCELERATE = EXAMPLES / "dcp_async_save.py", EXAMPLES / "accelerate_save_dir.py"
COMMANDS = {
    "dcp": ["torchrun", "--standalone", "--nproc-per-node=2", DCP],
    "accelerate": [sys.executable, ACCELERATE],
}


def run_control(site, name):
    """Returns the lines of an uninterrupted run. It forks, because its start is not under test."""
    arguments = site.policy(run="control", nvme={}), "--steps=50"
    if name == "dcp":
        return without_torchrun(site, "aa", DCP, *arguments)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = forking.run([sys.executable, ACCELERATE, *arguments], torch=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", COMMANDS)
def test_it_resumes_exactly_from_the_archive(site, s3, name):
    def start():
        return Launch(site, ([*COMMANDS[name], site.policy_file, "--steps=50"], {}))

    control = run_control(site, name)
    site.policy(host={"faulty": True}, nvme={}, archive=s3.tier())
    with site.fault("host", "hang", "write", "*/step-00000030-*/manifest.json") as fault:
        job = start()
        fault.wait_until_hit(timeout=300)
        for process in site.processes():
            if any(str(word).endswith(".py") for word in process.cmdline()):
                process.kill()
    job.finish(status=-signal.SIGKILL)
    site.wipe("host", "nvme")
    assert start().finish() == ["resumed step 20 from archive", *control[20:]]
    assert len(set(control)) == 51
