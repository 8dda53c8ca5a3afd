"""Lets a learning-rate scheduler follow an optimizer that has gained or lost parameter groups."""

from typing import Any

from tierctl.engine.state.restore.parameter_order import Alignment

_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
"""The entries of torch's schedulers that have one item for each group."""


def regrouped(saved: Any, live: Any, alignment: Alignment) -> Any:
    """Returns a scheduler's saved state for the live groups. A new group keeps its items of `live`."""
    if not (isinstance(saved, dict) and isinstance(live, dict) and alignment.groups):
        return saved
    result = dict(saved)
    for key in saved.keys() & live.keys() & {*_PER_GROUP}:
        if (len(saved[key]), len(live[key])) == (alignment.saved_groups, len(alignment.groups)):
            pairs = zip(alignment.groups, live[key], strict=True)
            result[key] = [item if origin is None else saved[key][origin] for origin, item in pairs]
    if "_schedulers" in saved.keys() & live.keys():
        inner = zip(saved["_schedulers"], live["_schedulers"], strict=True)
        result["_schedulers"] = [regrouped(*pair, alignment) for pair in inner]
    return result
