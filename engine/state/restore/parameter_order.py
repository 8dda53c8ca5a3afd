"""Matches a saved optimizer's state with a live optimizer's parameters by name, whatever their order."""

from dataclasses import dataclass, field
from itertools import pairwise

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from tierctl.engine.state.flatten.pipeline_optimizers import (
    NamedOptimizer,
    has_standard_form,
    is_joined,
    is_named,
    reorder_parameters,
)
from tierctl.engine.state.flatten.tree import Node, parameters_of, tag_of
from tierctl.engine.state.restore.live_names import LiveNames, Positions
from tierctl.engine.state.restore.mismatches import skippable
from tierctl.engine.state.snapshot.fence import innermost

_Order = list[int | None]
"""For each live parameter or group, its index among the saved ones, or None if it is new."""


@dataclass
class Alignment:
    """An optimizer's node with exactly the parameters of a live optimizer, in its order."""

    node: Node
    kept: list[str | None] = field(default_factory=list)
    """The saved names of the parameters that both have."""
    new: dict[int, str] = field(default_factory=dict)
    """The names of the parameters that only the live optimizer has, by position."""
    dropped: list[str] = field(default_factory=list)
    """The names of those that only the saved one has."""
    groups: _Order | None = None
    """Where the live groups were in the checkpoint. It is None if all were where they are."""
    saved_groups: int = 0


def in_live_order(
    node: Node, optimizer: Optimizer, names: LiveNames, path: str, *, allow_renamed: bool
) -> Alignment:
    """Aligns a saved optimizer with `optimizer`. Parameters without a name are matched by position.

    With `allow_renamed`, so are parameters whose saved name does not occur in the live state, if they fit.
    """
    if tag_of(node) != "optimizer" or len(node) < 5:
        return Alignment(node)
    parameters, saved = parameters_of(optimizer), node[4]
    was_split = is_joined(node) if is_named(node) else False
    if not was_split and saved == names.in_modules(parameters):
        return Alignment(node, saved)
    positions = names.positions(parameters)
    live = {at: name for name, at in reversed(positions.items()) if at is not None}
    if was_split and len(live) < len(parameters):
        problem = "was saved with the names of its parameters"
        raise skippable(f"{path} {problem}, so their modules must be in the state", path)
    order = _order(node, parameters, positions, allow_renamed and not was_split)
    if order is None:
        if len(saved) != len(parameters):
            return Alignment(node)  # The caller reports the sizes of the groups.
        raise skippable(f"{path} has other parameters than in the checkpoint", path)
    kept = [index for index in order if index is not None]
    is_complete = len(kept) == len(order) == len(saved) and not was_split
    if is_complete and kept == sorted(kept):
        return Alignment(node, saved)
    # LBFGS keeps one history for all its parameters, concatenated in their order.
    if not has_standard_form(node) or (
        isinstance(innermost(optimizer), LBFGS) and order != [*range(len(saved))]
    ):
        how = "its parameters in another order" if is_complete else "other parameters"
        raise skippable(f"{path} has {how} than in the checkpoint", path)
    if is_complete and (reordered := reorder_parameters(node, kept)):
        return Alignment(reordered, saved)
    if is_complete or (result := _with_other_parameters(node, optimizer, order)) is None:
        raise skippable(f"{path} has its parameters in other groups than in the checkpoint", path)
    result.kept = [saved[index] for index in kept]
    result.new = {at: live[at] for at, index in enumerate(order) if index is None}
    result.dropped = [saved[index] for index in sorted({*range(len(saved))} - {*kept})]
    return result


def _order(node: Node, parameters: list[Tensor], positions: Positions, allow_renamed: bool) -> _Order | None:
    """Returns None if the parameters that lack a name on either side cannot be paired."""
    saved: list[str | None] = node[4]
    found: dict[int, int] = {}
    unknown = []
    for index, name in enumerate(saved):
        if name is None or name not in positions:
            unknown.append(index)
        elif (position := positions[name]) is not None:
            found.setdefault(position, index)
    named = set(positions.values())
    rest = [at for at in range(len(parameters)) if at not in found]

    def may_pair(at: int, index: int) -> bool:
        if at not in named or saved[index] is None:
            return True
        shape, parameter = node[2][index], parameters[at]
        return allow_renamed and (shape is None or is_lazy(parameter) or [*shape] == [*parameter.shape])

    if len(rest) != len(unknown) or not all(map(may_pair, rest, unknown)):
        rest, unknown = [at for at in rest if at not in named], [i for i in unknown if saved[i] is None]
        if len(rest) != len(unknown):
            return None
    found |= zip(rest, unknown, strict=True)
    return [found.get(position) for position in range(len(parameters))]


def _with_other_parameters(node: Node, optimizer: Optimizer, order: _Order) -> Alignment | None:
    """Builds the node for `optimizer`, in which new parameters have no state, and new groups no settings.

    Returns None if the groups do not correspond.
    """
    saved = NamedOptimizer([*node[:4], range(len(node[4]))])
    remaining = iter(order)
    members = [[next(remaining) for _ in group["params"]] for group in optimizer.param_groups]
    origins = [{saved.members[index][0] for index in group if index is not None} for group in members]
    groups: _Order = [min(each, default=None) for each in origins]
    if any(len(each) > 1 for each in origins) or any(
        a >= b for a, b in pairwise(g for g in groups if g is not None)
    ):
        return None
    count = len(saved.groups)
    is_in_place = len(groups) == count and all(group in (None, at) for at, group in enumerate(groups))
    if not is_in_place:
        saved.groups = [{} if group is None else saved.groups[group] for group in groups]
    return Alignment(
        saved.node(members, numbered=True), groups=None if is_in_place else groups, saved_groups=count
    )
