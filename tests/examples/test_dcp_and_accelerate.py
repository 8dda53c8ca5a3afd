"""Each example is killed, loses all but the archive, and still ends as if it had never stopped."""

import signal
import sys

import pytest

from support.torchrun import EXAMPLES, Launch

COMMANDS = {
    "dcp": ["torchrun", "--standalone", "--nproc-per-node=2", EXAMPLES / "dcp_async_save.py"],
    "accelerate": [sys.executable, EXAMPLES / "accelerate_save_dir.py"],
}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", COMMANDS)
def test_it_resumes_exactly_from_the_archive(site, s3, name):
    def start():
        return Launch(site, ([*COMMANDS[name], site.policy_file, "--steps=50"], {}))

    site.policy(run="control", nvme={})
    control = start().finish()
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
