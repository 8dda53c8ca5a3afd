"""Shows the progress of transfers on stderr: as bars on a terminal, and otherwise as a line every 30 s."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tierctl.engine.mover.executor import Meter
from tierctl.engine.storage.transfer import Progress
from tierctl.policies.config.units import format_size
from tierctl.tools.render import plain

_SECONDS_BETWEEN_LINES = 30.0


@contextmanager
def meter() -> Iterator[Meter]:
    """Yields the function with which an operation reports each of its transfers."""
    with ExitStack() as stack:
        yield _Bars(stack).meter if sys.stderr.isatty() else _lines


@contextmanager
def _lines(description: str, total: int) -> Iterator[Progress]:
    done, shown_at = 0, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, shown_at
        done += size
        if time.monotonic() - shown_at > _SECONDS_BETWEEN_LINES:
            shown_at = time.monotonic()
            print(f"{plain(description)}: {format_size(done)} of {format_size(total)}", file=sys.stderr)

    yield advance


class _Bars:
    """Shows one progress bar per transfer.

    The display starts only with the first transfer, so that it cannot disturb a confirmation prompt.
    """

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._lock = threading.Lock()
        self._display: Any = None

    @contextmanager
    def meter(self, description: str, total: int) -> Iterator[Progress]:
        with self._lock:
            self._display = self._display or self._stack.enter_context(_new_display())
        task = self._display.add_task(plain(description), total=total)
        try:
            yield lambda size: self._display.advance(task, size)
        finally:
            self._display.remove_task(task)


def _new_display() -> Any:
    from rich import console, progress  # Slow to import, and needed only on a terminal.

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
