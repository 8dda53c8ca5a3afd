"""Matches the state in a saved optimizer with the parameters of a live one, by their names."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import LBFGS, Optimizer

from tierctl.engine.state.flatten.converters import converter_for
from tierctl.engine.state.flatten.names import Members, positions_among
from tierctl.engine.state.flatten.pipeline_optimizers import (
    NamedOptimizer,
    has_torchs_form,
    is_joined,
    is_named,
    reordered,
)
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import SCALARS, Node, as_stateful, join, parameters_of, tag_of
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.context import how_to_skip, some, template_of
from tierctl.engine.state.snapshot.fence import innermost
from tierctl.errors import Mismatch


class LiveNames:
    """The names that parameters have in a live state."""

    def __init__(self, state: Mapping[Any, Any], selection: Selection) -> None:
        self._state = state
        self._selection = selection

    @cached_property
    def modules(self) -> list[tuple[str, Module]]:
        """Those that the state's containers hold, with their paths."""
        return [item for item in self._walk(self._state, "", deep=False) if isinstance(item[1], Module)]

    def usual(self, parameters: Sequence[Tensor]) -> list[str | None]:
        """The name of each in `modules`. If a checkpoint has the same, nothing more need be searched."""
        return [self._in_modules.get(id(parameter)) for parameter in parameters]

    def positions(self, parameters: Sequence[Tensor]) -> dict[str, int | None]:
        """For every name of a tensor in the state, its index among `parameters`, if it is one of them."""
        return dict(zip(self._tensors, positions_among(parameters, self._tensors.values()), strict=True))

    @cached_property
    def _in_modules(self) -> dict[int, str]:
        members = Members()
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
        """The modules and tensors in `value`; if `deep`, also in the state of the objects to be restored."""
        if isinstance(value, Module | Tensor):
            yield path, value
        elif (stateful := as_stateful(value)) is not None:
            if deep and not isinstance(value, Optimizer) and self._selection.would_touch(path):
                yield from self._walk(template_of(stateful), path, deep=deep)
        elif isinstance(value, Mapping | list | tuple):
            keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
            for key, item in zip(keys, value.values() if isinstance(value, Mapping) else value, strict=True):
                if type(item) not in SCALARS:
                    yield from self._walk(item, join(path, key), deep=deep)
        elif (converter := converter_for(value)) and converter.is_container:
            yield from self._walk(converter.encode(value), path, deep=deep)


def fitted(node: Node, optimizer: Optimizer, names: LiveNames, path: str, *, allow_renamed: bool) -> Node:
    """The node as this very optimizer would have saved it.

    Parameters without a name are matched by position. With `allow_renamed`, so are those whose saved name
    the live state does not have at all.
    """
    if tag_of(node) != "optimizer" or len(node) < 5:
        return node
    parameters, skip = parameters_of(optimizer), how_to_skip([path])
    if is_named(node) and is_joined(node):
        return _stage_of(NamedOptimizer(node), optimizer, names.positions(parameters), path)
    if len(node[4]) != len(parameters) or node[4] == names.usual(parameters):
        return node
    order = _order(node[4], names.positions(parameters), allow_renamed=allow_renamed)
    if order is None:
        raise Mismatch(f"{path} has other parameters than in the checkpoint; {skip}")
    if order == sorted(order):
        return node
    # LBFGS keeps one history for all its parameters, flattened in their order.
    if not has_torchs_form(node) or isinstance(innermost(optimizer), LBFGS):
        raise Mismatch(f"{path} has its parameters in another order than in the checkpoint; {skip}")
    if (result := reordered(node, order)) is None:
        raise Mismatch(f"{path} has its parameters in other groups than in the checkpoint; {skip}")
    return result


def _order(
    saved: list[str | None], positions: Mapping[str, int | None], *, allow_renamed: bool
) -> list[int] | None:
    """For each live parameter, the index of its saved one. None if they are not the same parameters."""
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


def _stage_of(
    saved: NamedOptimizer, optimizer: Optimizer, positions: Mapping[str, int | None], path: str
) -> Node:
    """The share of this optimizer in one that was joined from the stages of a pipeline."""
    skip, count = how_to_skip([path]), len(parameters_of(optimizer))
    by_preference = sorted(positions, key=lambda name: name in saved.places)
    name_at = {positions[name]: name for name in by_preference}
    if any(position not in name_at for position in range(count)):
        raise Mismatch(
            f"{path} was split over the stages of a pipeline, and is matched by the names of its parameters, "
            f"so their modules must be in the state; {skip}"
        )
    rest = iter(names := [name_at[position] for position in range(count)])
    groups = [[next(rest) for _ in group["params"]] for group in optimizer.param_groups]
    if absent := [name for name in names if name not in saved.places]:
        raise Mismatch(f"the checkpoint's {path} is not for {some(absent)}; {skip}")
    if len(groups) != len(saved.groups) or any(
        saved.places[name][0] != index for index, group in enumerate(groups) for name in group
    ):
        raise Mismatch(f"{path} has its parameters in other groups than in the checkpoint; {skip}")
    return saved.node(groups, numbered=True)
