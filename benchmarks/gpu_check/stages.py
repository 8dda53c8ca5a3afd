"""Runs each stage of the check in a process of its own, under a time limit.

That process runs this module as a program, and reads the stage and the settings from its standard input.
"""

import faulthandler
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from benchmarks.gpu_check.settings import ROOT, Settings
from benchmarks.overlay import python_in


class Stage(NamedTuple):
    """One step of the check."""

    title: str
    function: str
    """The function, as "module:name". It takes the settings, and raises if it fails."""
    seconds: float
    """The stage's share of the time. Unused time goes to the later stages."""
    is_setup: bool = False
    """Whether the stage runs before tierctl is installed. If such a stage fails, no later one runs."""


class Outcome(NamedTuple):
    """How a stage ended. `failure` is None if it passed."""

    stage: Stage
    failure: str | None
    seconds: float
    log: Path


def run_stages(stages: Sequence[Stage], settings: Settings, seconds: float) -> Iterator[Outcome]:
    """Runs all stages within `seconds`. Only the failure of a setup stage stops the later stages."""
    deadline = time.monotonic() + seconds
    for index, stage in enumerate(stages):
        left = max(1, deadline - time.monotonic())
        share = left * stage.seconds / sum(later.seconds for later in stages[index:])
        # Most stages end early, so a slow one may use twice its share, but at most half of the others' time.
        limit = min(left, stage.seconds) if stage.is_setup else min(2 * share, (share + left) / 2)
        outcome = _run_stage(stage, settings, limit)
        for folder in (settings.memory, settings.disk):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
        yield outcome
        if outcome.failure and stage.is_setup:
            return


def _run_stage(stage: Stage, settings: Settings, limit: float) -> Outcome:
    log = settings.output / f"{stage.function.rpartition(':')[2]}.log"
    python = sys.executable if stage.is_setup else python_in(settings.environment)
    command, began = [python, "-u", "-m", __name__], time.monotonic()
    with (
        open(log, "w") as output,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, cwd=ROOT) as process,
    ):
        try:
            process.communicate(pickle.dumps((stage.function, settings, limit)), limit)
            failure = f"exit status {process.returncode}" if process.returncode else None
        except subprocess.TimeoutExpired:
            failure = f"timed out after {limit:.0f} s"
        finally:
            if process.poll() is None:
                _kill_with_descendants(process.pid)
    return Outcome(stage, failure, time.monotonic() - began, log)


def _kill_with_descendants(pid: int) -> None:
    """Kills a process and its descendants. A signal to the group would miss a mover, which has its own."""
    for member in list(_process_tree(pid)):
        with suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)


def _process_tree(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in children.read_text().split():
                yield from _process_tree(int(child))


def _main() -> None:
    function, settings, limit = pickle.load(sys.stdin.buffer)
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.9 * limit)  # The log then shows where a stage hung.
    resolve_name(function)(settings)


if __name__ == "__main__":
    _main()
