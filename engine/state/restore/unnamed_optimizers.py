"""Infers the names of the parameters of an optimizer that was saved without them, as `torch.save` does.

Such an optimizer is matched by position, which is wrong once its model has gained or lost a parameter. The
inference assumes that the parameters which remain have kept their groups and their order.
"""

from collections.abc import Sequence

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tierctl.engine.state.flatten.pipeline_optimizers import NamedOptimizer, has_standard_form, unnamed_node
from tierctl.engine.state.flatten.tree import Node, parameters_of, tensor_nodes
from tierctl.engine.state.restore.base_matcher import BaseMatcher
from tierctl.engine.state.restore.mismatches import skippable

_Shape = tuple[int, ...]


def with_inferred_names(matcher: BaseMatcher, node: Node, optimizer: Optimizer, path: str) -> Node:
    """Returns the node with names and shapes if the model has changed, and otherwise as it is."""
    if not has_standard_form(unnamed := unnamed_node(node)):
        return node
    parameters, weights = parameters_of(optimizer), matcher.saved_tensors
    named = [(at, name) for name, at in matcher.names.positions(parameters).items() if at is not None]
    kept = {at: name for at, name in reversed(named) if name in weights}
    if not kept or len(dict(named)) < len(parameters) or any(map(is_lazy, parameters)):
        return node
    shapes = {name: weights[name].shape for name in kept.values()}
    is_same = len(kept) == len(parameters) == len(unnamed[4]) and not matcher.has_swap
    if is_same and all(shapes[name] == parameters[at].shape for at, name in kept.items()):
        return node

    positions = iter(range(len(parameters)))
    groups = [[kept.get(next(positions)) for _ in group["params"]] for group in optimizer.param_groups]
    saved = NamedOptimizer([*unnamed[:4], range(len(unnamed[4]))])
    if len(groups) != len(saved.groups):
        groups = [group for group in groups if any(group)]
    names: list[str] = []
    for number, group in enumerate(groups if len(groups) == len(saved.groups) else ()):
        slots = [slot for slot, (at, _) in saved.members.items() if at == number]
        held = [
            {matcher.table[t[1]].shape for _, t in tensor_nodes(saved.states[s], "")} - {()} for s in slots
        ]
        wanted = list(filter(None, group))
        if (places := _places([shapes[name] for name in wanted], held, are_all=is_same)) is not None:
            name_at = dict(zip(places, wanted, strict=True))
            names += (name_at.get(place, str(slot)) for place, slot in enumerate(slots))
    if len(names) == len(unnamed[4]) and not matcher.has_swap:
        return [
            *unnamed[:2],
            [[*shapes[name]] if name in shapes else None for name in names],
            unnamed[3],
            names,
        ]
    if not matcher.changes.are_given:
        return node
    problem = (
        "was saved without the names of its parameters, and they cannot be inferred for the changed model"
    )
    raise skippable(f"{path} {problem}", path)


def _places(shapes: Sequence[_Shape], held: Sequence[set[_Shape]], *, are_all: bool) -> list[int] | None:
    """Returns the place of each parameter among the saved ones, unless there are several ways, or none.

    `held` has the shapes of each saved parameter's state. `are_all` is whether none is new or gone.
    """
    if are_all:
        return [*range(len(held))] if len(shapes) == len(held) else None

    def search(wanted: Sequence[_Shape], places: range) -> list[int | None]:
        remaining = iter(places)
        return [next((at for at in remaining if shape in held[at] or not held[at]), None) for shape in wanted]

    earliest, latest = search(shapes, range(len(held))), search(shapes[::-1], range(len(held))[::-1])[::-1]
    return [at for at in earliest if at is not None] if earliest == latest and None not in earliest else None
