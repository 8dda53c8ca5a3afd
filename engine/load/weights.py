"""Predicts from a selection whether a checkpoint's weights are all that a read will need."""

from collections.abc import Callable, Iterable, Sequence

WeightsFilter = Callable[[Sequence[str]], bool]
"""Given the paths of a checkpoint's weights, says whether to try them before the whole checkpoint.

A wrong True costs only a second plan, since a read that needs more fails before it changes anything.
"""


def weights_filter(only: Iterable[str] | None) -> WeightsFilter | None:
    """The filter for a selection, or None if it is the whole state."""
    if only is None:
        return None
    keys = {path.partition(".")[0] for path in only}
    return lambda paths: keys <= {path.partition(".")[0] for path in paths}
