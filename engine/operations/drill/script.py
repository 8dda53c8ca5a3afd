"""Runs the user's training script once, and stops it when it has saved enough."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO

from tierctl.engine.operations.drill import supervisor
from tierctl.engine.operations.drill.launcher_guard import LauncherGuard
from tierctl.policies.config import drill_override
from tierctl.policies.config.drill_override import DRILL_VARIABLE, LOST_VARIABLE, DrillOverride

_TAIL_BYTES, _TAIL_LINES = 1 << 16, 100
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_KILL_TIMEOUT = 60.0


@dataclass(frozen=True)
class ScriptResult:
    """How one start of the script ended."""

    status: int | None
    """The exit status, or None if the drill stopped the script."""
    timed_out: bool
    started_over: bool
    """Whether a save was refused because the script had not restored. It may have ignored that error."""
    lost_variable: bool
    """Whether the script was refused the real run, because it was started without the drill's variable."""
    output: str
    """The last lines of stdout and stderr together."""


def run_script(
    command: Sequence[str],
    override: DrillOverride,
    has_enough: Callable[[], bool],
    timeout: float,
    guard: LauncherGuard,
) -> ScriptResult:
    """Runs `command` under the supervisor. All its processes are killed before this returns or raises."""
    guard.check_command(command)
    markers = map(str, drill_override.SUPERVISOR_ARGUMENTS)
    with (
        tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="tierctl-drill-") as override_file,
        tempfile.TemporaryFile() as output,
    ):
        print(override.model_dump_json(exclude_defaults=True), file=override_file, flush=True)
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, *markers, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | {DRILL_VARIABLE: override_file.name, "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
        try:
            timed_out = not _watch(process, has_enough, timeout, guard)
            status = process.poll()
        finally:
            with suppress(subprocess.TimeoutExpired):  # A process that hangs in a dead mount cannot die.
                process.communicate(timeout=_KILL_TIMEOUT)
        # These words are in the Checkpointer's refusal, and in each adapter's.
        started_over = _contains(output, f'"{override.scratch.run}" is already at step')
        return ScriptResult(status, timed_out, started_over, _contains(output, LOST_VARIABLE), _tail(output))


def _contains(output: IO[bytes], words: str) -> bool:
    output.seek(0)
    return any(words.encode() in line for line in iter(partial(output.readline, _TAIL_BYTES), b""))


def _watch(
    process: "subprocess.Popen[bytes]", has_enough: Callable[[], bool], timeout: float, guard: LauncherGuard
) -> bool:
    """Waits until the script ends or has saved enough. Returns False if the time ran out.

    The pause grows with the elapsed time, so that a short script cannot save much more than is needed.
    """
    began = time.monotonic()
    while process.poll() is None and not has_enough():
        guard.check_descendants(process.pid)
        if (elapsed := time.monotonic() - began) > timeout:
            return False
        time.sleep(min(_SHORTEST_PAUSE + elapsed / 200, _LONGEST_PAUSE))
    return True


def _tail(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return "\n".join(output.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
