"""Forked processes behave as the other tests expect of new interpreters, and movers do fork."""

import os
import signal
import subprocess
import sys

import pytest

import tierctl
from support import forking
from support.training import filled

pytestmark = pytest.mark.skipif("config.getoption('no_fork')", reason="nothing forks")


@pytest.mark.parametrize(
    "program",
    [
        "import os, sys; print(sys.argv, os.getcwd(), os.environ['GIVEN'], os.getppid(), input())",
        "import atexit, sys; atexit.register(print, 'at exit'); sys.exit('a message')",
        "import sys, threading; threading.Timer(0.01, print, ['from a thread']).start(); sys.exit(3)",
        "import os; print(open('/proc/self/cmdline').read(), flush=True); os.kill(os.getpid(), 9)",
    ],
    ids=["inheritance", "atexit", "thread", "signal"],
)
def test_a_fork_has_the_output_and_status_of_a_new_interpreter(tmp_path, program):
    def run(popen):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", program, "an argument"]
        with popen(command, cwd=tmp_path, env=os.environ | {"GIVEN": "a value"}, **pipes) as process:
            return process.communicate(b"a line\n", timeout=60), process.returncode

    assert run(forking.Popen) == run(subprocess.Popen)


def test_the_site_finds_a_fork_and_can_kill_it(site):
    with forking.Popen([sys.executable, "-c", "import signal; signal.pause()"]) as process:
        (found,) = site.processes()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0)
        found.kill()
    assert (found.pid, process.returncode) == (process.pid, -signal.SIGKILL)


def test_a_changed_umask_reaches_the_process():
    before = os.umask(0o057)
    try:
        done = forking.run([sys.executable, "-c", "import os; print(os.umask(0))"])
    finally:
        os.umask(before)
    assert int(done.stdout) == 0o057


@pytest.mark.parametrize("is_fresh", [False, pytest.param(True, marks=pytest.mark.fresh_mover)])
def test_a_mover_forks_from_the_server_unless_the_test_asks_for_a_fresh_one(site, is_fresh):
    """If the mover's command line changes and is no longer recognised, the tests take minutes longer."""
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        ckpt.save(1, filled(1)).wait()
        (mover,) = site.processes()
        assert (mover.ppid() == os.getpid()) == is_fresh
