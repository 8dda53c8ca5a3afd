"""Searches the process for objects that the training script has not passed to tierctl."""

import gc
from collections.abc import Callable
from itertools import chain, compress, repeat, starmap, tee
from typing import Any


def instances_of(kind: type, is_enough: Callable[[list[Any]], bool]) -> list[Any]:
    """Returns the instances of `kind` among all of Python's objects. This may take a second.

    Objects that `gc.freeze` hides are searched too, unless `is_enough` accepts those found without them.
    """
    found = _search(kind)
    if not is_enough(found) and gc.get_freeze_count():  # The count walks all frozen objects.
        gc.collect()  # Otherwise the `gc.freeze` below would freeze garbage.
        gc.unfreeze()
        try:
            found = _search(kind)
        finally:
            gc.freeze()
    return found


def _search(kind: type) -> list[Any]:
    """Filters all objects in a single call into C, during which no other thread runs.

    Otherwise, a thread that is building a tuple could raise SystemError, because the list of all objects
    holds a second reference to the tuple.

    The test is `issubclass`, because `isinstance` would run the code of lazy proxies.
    """
    objects, again = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    return list(compress(objects, map(issubclass, map(type, again), repeat(kind))))
