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


def on_schedule(group: dict[str, Any], others: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns a new group with its learning rate as far along the schedule as that of the restored `others`.

    Most of torch's schedulers derive each rate from the previous one. A group that kept the rate of step 0,
    such as the first of a warm-up, would therefore never catch up.
    """
    scheduled = next((other for other in others if other.get("initial_lr")), None)
    if scheduled is None or "initial_lr" not in group:
        return group
    return group | {"lr": group["initial_lr"] * float(scheduled["lr"] / scheduled["initial_lr"])}
