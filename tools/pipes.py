"""Ends a command that prints without end, once nothing reads its output."""

import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def until_stdout_closes() -> Iterator[None]:
    """Leaves the block without an error when the reader of stdout has gone, as `head` does."""
    try:
        yield
    except BrokenPipeError:
        with open(os.devnull, "wb") as null:  # Python flushes stdout again when it exits.
            os.dup2(null.fileno(), sys.stdout.fileno())


def require_reader() -> None:
    """Raises BrokenPipeError if the reader of stdout has gone. The next write may be hours away."""
    output = select.poll()
    output.register(sys.stdout, select.POLLERR | select.POLLHUP)
    if output.poll(0):
        raise BrokenPipeError
