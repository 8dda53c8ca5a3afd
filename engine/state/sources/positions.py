"""Finds the live parameters for an optimizer that a source has saved without their names."""

from collections.abc import Sequence
from itertools import chain

from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.state.flatten.tree import parameters_of
from tierctl.engine.state.restore.mismatches import skippable
from tierctl.engine.state.sources.weights import SavedWeight, Weights

SavedShapes = Sequence[Sequence[tuple[int, ...] | None]]
"""For each saved group, the shape of each parameter's state, if it has any."""

_TRAINERS_GROUPS = "a Trainer has a group with weight decay and then one without, each in the model's order"


def in_saved_order(
    saved: SavedShapes, optimizer: Optimizer, models: Sequence[Weights], path: str, *, is_trainers: bool
) -> list[Tensor] | None:
    """Returns the live parameters in the saved order, or None if that is taken to be their own order.

    One shape that is out of place puts every position in doubt, so it is an error also with `strict=False`.
    """
    weights = {key: weight for model in models for key, weight in model.saved_weights().items()}
    groups = [group["params"] for group in optimizer.param_groups]
    place = {key: number for number, key in enumerate(weights)}
    kept = [[each for each in group if id(each) in weights] for group in groups]
    ordered = [sorted(group, key=lambda each: place[id(each)]) for group in kept]
    may_differ = is_trainers and any(a is not b for a, b in zip(chain(*kept), chain(*ordered), strict=True))
    why = None
    # A restore infers the positions itself if the model has gained or lost parameters.
    if sum(map(len, kept)) == sum(map(len, saved)) == len(parameters_of(optimizer)):
        why = _why_unfit(saved, groups, weights)
        if may_differ and (why is None) != (_why_unfit(saved, ordered, weights) is None):
            return [*chain(*ordered)] if why else None
    if may_differ and not why:
        why = "they are not in the model's order here"
    if why:
        remedy = "build the same groups in the same order" + (f" ({_TRAINERS_GROUPS})" if is_trainers else "")
        raise skippable(f"{path} was saved without the names of its parameters, and {why}; {remedy}", path)
    return None


def _why_unfit(saved: SavedShapes, groups: list[list[Tensor]], weights: dict[int, SavedWeight]) -> str | None:
    theirs, ours = [*map(len, saved)], [*map(len, groups)]
    if [*filter(None, theirs)] != [*filter(None, ours)]:
        return f"has groups of {theirs} parameters in the source and {ours} here"
    for shape, parameter in zip(chain(*saved), chain(*groups), strict=True):
        if shape is not None and shape != (weight := weights[id(parameter)]).shape:
            return f"has state of shape {[*shape]} where {weight.path} is, of shape {[*weight.shape]}"
    return None
