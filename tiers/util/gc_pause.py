"""Pauses Python's garbage collector in loops that create a few small objects for each tensor or rank."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Disables the garbage collector for the block.

    The block's objects are not garbage, but their number would trigger full collections that take longer than
    the block itself.
    """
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


# A data loader may fork its workers inside `state_dict`, and they must not inherit the pause.
os.register_at_fork(after_in_child=_resume)
