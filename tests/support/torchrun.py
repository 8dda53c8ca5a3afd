"""What it takes to run the real torchrun on loopback, and to follow what its ranks print."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support.ranks import outcomes_of, results_of
from support.waiting import wait_for

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TRAINER = EXAMPLES / "fsdp2_torchrun.py"
_SCRIPT = """
    import runpy, sys

    def say(line, **_):
        result.append(line)
        if line.startswith(f"step {killed_at} "):
            os.kill(os.getpid(), signal.SIGKILL)

    result, sys.argv = [], [*map(str, command)]
    dist.init_process_group = lambda *_, **__: None  # These ranks have met already.
    runpy.run_path(sys.argv[0], {"print": say}, "__main__")
"""


def without_torchrun(site, nodes, *command):
    """The lines that a script prints on forked ranks, which start much sooner. For controls."""
    lines = results_of(site, nodes, _SCRIPT, command=command, killed_at=None)[0]
    site.wait_for_processes()
    return lines


def crash_without_torchrun(site, nodes, *command, at_step):
    """Rank 0 is killed as it prints that step."""
    outcomes = outcomes_of(site, nodes, _SCRIPT, command=command, killed_at=at_step)
    assert outcomes[0].status == -signal.SIGKILL, outcomes
    site.wait_for_processes()


def torchrun_environment(site):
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
    """Commands that run side by side, each with more of the environment, and write to the same files."""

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
        """Returns the lines."""
        wait_for(lambda: all(p.poll() is not None for p in self.processes), "the job to end", timeout=300)
        assert {process.returncode for process in self.processes} == {status}, self.errors
        self._site.wait_for_processes()
        return self.lines
