"""Finds objects of the training script that nobody has handed to tierctl."""

import gc
from collections.abc import Callable
from itertools import chain, compress, repeat, starmap, tee
from typing import Any


def instances_of(kind: type, is_enough: Callable[[list[Any]], bool]) -> list[Any]:
    """Walks all of Python's objects, which may take a second.

    Those that `gc.freeze` hides are searched too, unless the others are enough.
    """
    found = _search(kind)
    if gc.get_freeze_count() and not is_enough(found):
        gc.collect()  # So that no garbage is frozen with them.
        gc.unfreeze()
        try:
            found = _search(kind)
        finally:
            gc.freeze()
    return found


def _search(kind: type) -> list[Any]:
    """In one call into C, during which no other thread runs. A thread that is building a tuple raises
    SystemError if the list of all objects still refers to that. `isinstance` would run lazy proxies' code."""
    objects, again = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    return list(compress(objects, map(issubclass, map(type, again), repeat(kind))))
