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


def run_command(arguments, cwd, env=None):
    """Like `subprocess.run` of `python -m tierctl`, with its output as text."""
    start_server()
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        process = CONTEXT.Process(
            target=_command, args=(arguments, cwd, dict(env or os.environ), out.name, err.name)
        )
        process.start()
        try:
            process.join(150)
            assert process.exitcode is not None, f"{arguments} hangs"
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, out.read(), err.read())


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
