"""Shows how far a transfer is: as a bar on a terminal, and as a line now and then elsewhere."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from tierctl.engine.mover.executor import Meter
from tierctl.engine.storage.transfer import Progress
from tierctl.policies.config.units import format_size
from tierctl.tools.render import plain

if TYPE_CHECKING:
    import rich.progress

_BETWEEN_LINES = 30.0


@contextmanager
def meter() -> Iterator[Meter]:
    with ExitStack() as stack:
        yield _Bars(stack).meter if sys.stderr.isatty() else _lines


@contextmanager
def _lines(description: str, total: int) -> Iterator[Progress]:
    done, shown_at = 0, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, shown_at
        done += size
        if time.monotonic() - shown_at > _BETWEEN_LINES:
            shown_at = time.monotonic()
            print(f"{plain(description)}: {format_size(done)} of {format_size(total)}", file=sys.stderr)

    yield advance


class _Bars:
    """Takes over the terminal only at the first transfer, by when any question has been asked."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None

    @contextmanager
    def meter(self, description: str, total: int) -> Iterator[Progress]:
        with self._lock:
            display = self._display = self._display or self._stack.enter_context(_display())
        task = display.add_task(plain(description), total=total)
        try:
            yield lambda size: display.advance(task, size)
        finally:
            display.remove_task(task)


def _display() -> "rich.progress.Progress":
    from rich import console, progress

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
