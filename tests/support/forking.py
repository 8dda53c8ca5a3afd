"""Real processes that start at once, because they fork from a server that has done the imports."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import forkserver
from unittest import mock

MARKER = "TIERCTL_TEST_SITE"
"""In the environment of every process that a test has started."""

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["support.preloaded"])


def start_server():
    with mock.patch.dict(os.environ, {MARKER: ""}):  # It serves all tests, and so is no process of one.
        forkserver.ensure_running()


class Command:
    """`python -m tierctl`, started."""

    def __init__(self, arguments, cwd, env=None):
        start_server()
        self.arguments = arguments
        self._out, self._err = (tempfile.NamedTemporaryFile("r") for _ in range(2))  # noqa: SIM115
        self.process = CONTEXT.Process(
            target=_command, args=(arguments, cwd, dict(env or os.environ), self._out.name, self._err.name)
        )
        self.process.start()

    def result(self):
        """As from `subprocess.run`, with the output as text."""
        with self._out as out, self._err as err:
            try:
                self.process.join(150)
                assert self.process.exitcode is not None, f"{self.arguments} hangs"
            finally:
                self.process.kill()
            return subprocess.CompletedProcess(self.arguments, self.process.exitcode, out.read(), err.read())


def run_command(arguments, cwd, env=None):
    return Command(arguments, cwd, env).result()


def become(environment):
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    tempfile.tempdir = None
    sys.path[:0] = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]


def _command(arguments, cwd, environment, out, err):
    from tierctl.tools.cli import main

    become(environment)
    os.chdir(cwd)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    sys.argv = ["tierctl", *arguments]
    main()
