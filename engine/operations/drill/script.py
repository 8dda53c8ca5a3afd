"""One start of the user's training script, which ends when it has saved enough."""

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
from tierctl.engine.operations.drill.notice import Notice
from tierctl.policies.config.drill_override import (
    DRILL_VARIABLE,
    LOCKS_UNDER_DRILL,
    LOST_VARIABLE,
    RLIMIT_LOCKS,
    SUPERVISOR_NAME,
    DrillOverride,
)

_TAIL_BYTES, _TAIL_LINES = 1 << 16, 100
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_DEATH_TIMEOUT = 60.0


@dataclass(frozen=True)
class Ending:
    status: int | None
    """None if the drill stopped it."""
    is_late: bool
    started_over: bool
    """Whether it was refused a save for not having restored, which it may have logged and passed over."""
    lost_variable: bool
    """Whether it was refused the real run, having been started without the drill's variable."""
    output: str
    """Its last lines, of stdout and stderr together."""


def run_script(
    command: Sequence[str],
    diversion: DrillOverride,
    has_enough: Callable[[], bool],
    timeout: float,
    notice: Notice,
) -> Ending:
    """Nothing that it started is left running, whether this returns or raises."""
    notice.consider(command)
    marks = SUPERVISOR_NAME, str(RLIMIT_LOCKS), str(LOCKS_UNDER_DRILL)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="tierctl-drill-") as orders:
        orders.write(diversion.model_dump_json(exclude_defaults=True))
        orders.flush()
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", supervisor.__file__, *marks, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {DRILL_VARIABLE: orders.name, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
            try:
                is_late = not _watch(process, has_enough, timeout, notice)
                status = process.poll()
            finally:
                with suppress(subprocess.TimeoutExpired):  # One that hangs in a dead mount cannot die.
                    process.communicate(timeout=_DEATH_TIMEOUT)
            # These words are in the Checkpointer's refusal, and in each adapter's.
            refusal = f'"{diversion.scratch.run}" is already at step'.encode()
            lost = _contains(output, LOST_VARIABLE.encode())
            return Ending(status, is_late, _contains(output, refusal), lost, _tail(output))


def _contains(output: IO[bytes], words: bytes) -> bool:
    output.seek(0)
    return any(words in line for line in iter(partial(output.readline, _TAIL_BYTES), b""))


def _watch(
    process: "subprocess.Popen[bytes]", has_enough: Callable[[], bool], timeout: float, notice: Notice
) -> bool:
    """False if the time ran out."""
    began = time.monotonic()
    while process.poll() is None and not has_enough():
        notice.watch(process.pid)
        if (elapsed := time.monotonic() - began) > timeout:
            return False
        time.sleep(min(_SHORTEST_PAUSE + elapsed / 200, _LONGEST_PAUSE))
    return True


def _tail(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return "\n".join(output.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
