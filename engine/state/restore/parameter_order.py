"""Matches a saved optimizer's state with a live optimizer's parameters by name, whatever their order."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import LBFGS, Optimizer

from tierctl.engine.state.flatten.converters import converter_for
from tierctl.engine.state.flatten.names import ModuleMembers, positions_among
from tierctl.engine.state.flatten.pipeline_optimizers import (
    NamedOptimizer,
    has_standard_form,
    is_joined,
    is_named,
    reorder_parameters,
)
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import SCALARS, Node, as_stateful, join, parameters_of, tag_of
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.context import template_of
from tierctl.engine.state.restore.mismatches import first_few, skippable
from tierctl.engine.state.shards.shard import Shard
from tierctl.engine.state.snapshot.fence import innermost

_Positions = dict[str, int | None]
"""For the name of each tensor in the live state, its index among an optimizer's parameters, or None."""


class LiveNames:
    """Finds the names that parameters have in a live state."""

    def __init__(self, state: Mapping[Any, Any], selection: Selection) -> None:
        self._state = state
        self._selection = selection
        self._templates: dict[str, Any] = {}

    def add_template(self, path: str, template: Any) -> None:
        """Lets the template of the adapter at `path` count as part of the state from now on."""
        self._templates[path] = template
        for cached in ("modules", "_names_by_id", "_tensors"):
            vars(self).pop(cached, None)

    @cached_property
    def modules(self) -> list[tuple[str, Module]]:
        """The modules in the state's containers, with their paths."""
        return [item for item in self._walk(self._state, "", deep=False) if isinstance(item[1], Module)]

    def in_modules(self, parameters: Sequence[Tensor]) -> list[str | None]:
        """Returns each parameter's name in `modules`. If the saved names are these, no search is needed."""
        return [self._names_by_id.get(id(parameter)) for parameter in parameters]

    def positions(self, parameters: Sequence[Tensor]) -> _Positions:
        """Maps the name of every tensor in the state to its index among `parameters`, or to None."""
        return dict(zip(self._tensors, positions_among(parameters, self._tensors.values()), strict=True))

    @cached_property
    def _names_by_id(self) -> dict[int, str]:
        members = ModuleMembers()
        for path, module in self.modules:
            members.add(module, path)
        return members.names_by_id()

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for path, value in self._walk(self._state, "", deep=True):
            if isinstance(value, Module):
                named = value.named_parameters(remove_duplicate=False)
                found |= {join(path, without_wrappers(name)): parameter for name, parameter in named}
            else:
                found[without_wrappers(path)] = value
        return found

    def _walk(self, value: Any, path: str, *, deep: bool) -> Iterator[tuple[str, Any]]:
        """Yields the modules and tensors in `value`; if `deep`, also those in selected objects' states."""
        stateful = None if type(value) is Tensor else as_stateful(value)
        if isinstance(stateful, StateAdapter):
            yield from self._walk(self._templates.get(path), path, deep=deep)
        elif isinstance(value, Module | Tensor):
            yield path, value
        elif stateful is not None:
            if deep and not isinstance(value, Optimizer) and self._selection.would_touch(path):
                yield from self._walk(template_of(stateful.state_dict), path, deep=deep)
        elif isinstance(value, Mapping | list | tuple):
            keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
            for key, item in zip(keys, value.values() if isinstance(value, Mapping) else value, strict=True):
                if type(item) not in SCALARS and type(item) is not Shard:
                    yield from self._walk(item, join(path, key), deep=deep)
        elif (converter := converter_for(value)) and converter.is_container:
            yield from self._walk(converter.encode(value), path, deep=deep)


def in_live_order(node: Node, optimizer: Optimizer, names: LiveNames, path: str, allow_renamed: bool) -> Node:
    """Returns an optimizer's node with exactly the parameters of `optimizer`, in its order.

    Parameters without a name are matched by position. With `allow_renamed`, parameters whose saved name does
    not occur in the live state are matched by position too.
    """
    if tag_of(node) != "optimizer" or len(node) < 5:
        return node
    parameters = parameters_of(optimizer)
    if is_named(node) and is_joined(node):
        return _select_stage(NamedOptimizer(node), optimizer, names.positions(parameters), path)
    if len(node[4]) != len(parameters) or node[4] == names.in_modules(parameters):
        return node
    order = _order(node[4], names.positions(parameters), allow_renamed)
    if order is None:
        raise skippable(f"{path} has other parameters than in the checkpoint", path)
    if order == sorted(order):
        return node
    # LBFGS keeps one history for all its parameters, concatenated in their order.
    if not has_standard_form(node) or isinstance(innermost(optimizer), LBFGS):
        raise skippable(f"{path} has its parameters in another order than in the checkpoint", path)
    if (result := reorder_parameters(node, order)) is None:
        raise skippable(f"{path} has its parameters in other groups than in the checkpoint", path)
    return result


def stage_of(node: Node, optimizer: Optimizer, names: LiveNames, path: str) -> Node:
    """If `optimizer` has only some of an undivided optimizer's parameters, returns its node; else None."""
    parameters = parameters_of(optimizer)
    if not is_named(node) or is_joined(node) or len(parameters) >= len(node[4]):
        return None
    positions = names.positions(parameters)
    if {positions.get(name) for name in node[4]} - {None} != {*range(len(parameters))}:
        return None
    return _select_stage(NamedOptimizer(node), optimizer, positions, path)


def _order(saved: list[str | None], positions: _Positions, allow_renamed: bool) -> list[int] | None:
    """Returns each live parameter's index in `saved`, or None if the two sets of parameters differ."""
    found: dict[int, int] = {}
    unmatched = []
    for index, name in enumerate(saved):
        if name is None or name not in positions:
            unmatched.append(index)
        elif (position := positions[name]) is None or found.setdefault(position, index) != index:
            return None
    rest = dict(zip((at for at in range(len(saved)) if at not in found), unmatched, strict=True))
    named = set(positions.values())
    if not allow_renamed and any(at in named and saved[index] is not None for at, index in rest.items()):
        return None
    found |= rest
    return [found[position] for position in range(len(saved))]


def _select_stage(saved: NamedOptimizer, optimizer: Optimizer, positions: _Positions, path: str) -> Node:
    """Extracts the node for `optimizer` from a saved optimizer that was joined from a pipeline's stages."""
    # A tied parameter has several names. Those in the checkpoint sort last, so one of them is chosen.
    name_at = {positions[name]: name for name in sorted(positions, key=lambda name: name in saved.members)}
    indices = range(len(parameters_of(optimizer)))
    if any(index not in name_at for index in indices):
        problem = "was split over ranks, and is matched by the names of its parameters"
        raise skippable(f"{path} {problem}, so their modules must be in the state", path)
    names = [name_at[index] for index in indices]
    if absent := [name for name in names if name not in saved.members]:
        raise skippable(f"the checkpoint's {path} does not include {first_few(absent)}", path)
    remaining = iter(names)
    groups = [[next(remaining) for _ in group["params"]] for group in optimizer.param_groups]
    has_moved = any(saved.members[name][0] != index for index, group in enumerate(groups) for name in group)
    if has_moved or len(groups) != len(saved.groups):
        raise skippable(f"{path} has its parameters in other groups than in the checkpoint", path)
    return saved.node(groups, numbered=True)
