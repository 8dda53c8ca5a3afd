"""Keeps Python's garbage collector out of the loops that make a few small objects per tensor."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Those objects are no garbage, yet their number sets off full collections that outlast the loop."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


# A data loader may start its workers when it is asked for its state.
os.register_at_fork(after_in_child=_resume)
