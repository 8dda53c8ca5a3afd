"""Finds the names that an optimizer's parameters have in a live state."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tierctl.engine.state.flatten.converters import converter_for
from tierctl.engine.state.flatten.names import ModuleMembers, positions_among
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.flatten.tree import SCALARS, as_stateful, join
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.context import template_of
from tierctl.engine.state.shards.shard import Shard

Positions = dict[str, int | None]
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

    def positions(self, parameters: Sequence[Tensor]) -> Positions:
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
