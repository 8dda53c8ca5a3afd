"""Runs external programs that query storage, and abandons those that hang on it."""

import os
from collections.abc import Callable
from contextlib import suppress
from subprocess import DEVNULL, PIPE, CompletedProcess, Popen, TimeoutExpired

from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.threads import spawn


def run(
    command: list[str], timeout: float, alive: Callable[[], None] = lambda: None
) -> CompletedProcess[str]:
    """Run a command in the C locale and capture its output, calling `alive` while it runs.

    Raises TimeoutError, or another OSError if it cannot start. Unlike `subprocess.run`, this does not wait
    after a timeout, since a process that is stuck on a dead drive or server does not end when it is killed.
    """
    environment = os.environ | {"LC_ALL": "C"}
    process = Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, errors="replace", env=environment)
    deadline = Deadline(timeout)
    try:
        while left := deadline.left:
            alive()
            with suppress(TimeoutExpired):
                stdout, stderr = process.communicate(timeout=min(left, 0.2))
                return CompletedProcess(command, process.returncode, stdout, stderr)
        raise TimeoutError
    finally:
        if process.returncode is None:
            with suppress(PermissionError):  # The process may run as root, under sudo.
                process.kill()
            spawn(process.communicate)
