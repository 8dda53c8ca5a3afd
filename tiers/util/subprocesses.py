"""Starts the outside programs that look at storage, and gives up on those that hang on it."""

import os
import subprocess
from contextlib import suppress

from tierctl.tiers.util.threads import spawn


def start(command: list[str]) -> subprocess.Popen[str]:
    """Its answers come through pipes, untranslated. Raises OSError."""
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        env=os.environ | {"LC_ALL": "C"},
    )


def abandon(process: subprocess.Popen[str]) -> None:
    """Does not wait: one that is stuck on a dead drive or server does not end even when killed."""
    with suppress(PermissionError):  # It runs as root.
        process.kill()
    spawn(process.communicate)
