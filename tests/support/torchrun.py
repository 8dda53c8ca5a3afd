"""Runs the real torchrun on loopback, and follows what its ranks print."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support.ranks import Job, outcomes_of
from support.waiting import wait_for

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TRAINER = EXAMPLES / "fsdp2_torchrun.py"
_SCRIPT = """
    import builtins, runpy, sys

    def collect(*words, file=None, real_print=print, **options):
        if file:
            return real_print(*words, file=file, **options)
        result.append(line := " ".join(map(str, words)))
        if line.startswith(f"step {killed_at} "):
            os.kill(os.getpid(), signal.SIGKILL)

    result, sys.argv = [], [*map(str, command)]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    dist.init_process_group = lambda *_, **__: None  # These ranks have a process group already.
    builtins.print = collect
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def without_torchrun(site, nodes, *command):
    """Runs a script on forked ranks, which start much sooner. Returns the lines that rank 0 printed."""
    return outcome_without_torchrun(site, nodes, *command).result


def outcome_without_torchrun(site, nodes, *command):
    """Like `without_torchrun`, but returns rank 0's Outcome, which also has its warnings."""
    with Job(site, nodes, _SCRIPT, command=command, killed_at=None) as job:
        outcomes = job.outcomes(timeout=600)
    assert not any(outcome.error or outcome.status for outcome in outcomes), outcomes
    site.wait_for_processes()
    return outcomes[0]


def crash_without_torchrun(site, nodes, *command, at_step):
    """Runs a script on forked ranks, and kills rank 0 as it prints that step."""
    outcomes = outcomes_of(site, nodes, _SCRIPT, command=command, killed_at=at_step)
    assert outcomes[0].status == -signal.SIGKILL, outcomes
    site.wait_for_processes()


def torchrun_environment(site):
    """Returns an environment in which every server listens on loopback only."""
    library = site.folder / "loopback.so"
    if not library.exists():
        source = Path(__file__).with_name("loopback.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return os.environ | {
        "LD_PRELOAD": str(library),
        "PET_LOCAL_ADDR": "127.0.0.1",
        "PATH": os.pathsep.join([str(site.folder / "bin"), os.path.dirname(sys.executable), os.defpath]),
        "TMPDIR": str(site.folder),
        "CUDA_VISIBLE_DEVICES": "",
    }


def listening_addresses(site):
    found = set()
    for process in site.processes():
        with suppress(psutil.Error):
            found |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    return {address.removeprefix("::ffff:") for address in found}


class Launch:
    """Runs commands side by side, with shared files for stdout and stderr.

    Each command is a pair of its arguments and its additions to the environment.
    """

    def __init__(self, site, *commands):
        self._site, self._out, self._err = site, site.folder / "out.log", site.folder / "err.log"
        self._out.write_text("")
        self._err.write_text("")
        with open(self._out, "a") as out, open(self._err, "a") as err:
            self.processes = [
                subprocess.Popen(command, env=torchrun_environment(site) | more, stdout=out, stderr=err)
                for command, more in commands
            ]

    @property
    def lines(self):
        return self._out.read_text().splitlines()

    @property
    def errors(self):
        return self._err.read_text()

    def await_step(self, step):
        def is_there():
            assert all(process.poll() is None for process in self.processes), self.errors
            return any(line.startswith(f"step {step} ") for line in self.lines)

        wait_for(is_there, f"step {step}", timeout=300)

    def finish(self, status=0):
        """Waits for all processes, checks the commands' exit status, and returns the lines of stdout."""
        wait_for(lambda: all(p.poll() is not None for p in self.processes), "the job to end", timeout=300)
        assert {process.returncode for process in self.processes} == {status}, self.errors
        self._site.wait_for_processes()
        return self.lines
