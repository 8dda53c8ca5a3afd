"""Names parameters by their paths in the state, without the prefixes that DDP and torch.compile add."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, strided
from torch.nn import Module, Parameter

from tierctl.engine.state.flatten.wrappers import WRAPPERS, without_wrappers


class ModuleMembers:
    """The submodules and parameters of some modules. `named_parameters` would be too slow for a save."""

    def __init__(self) -> None:
        self.modules: list[Module] = []
        self.prefixes: list[str] = []
        """The path of each of `modules` with a trailing dot, such as "model.head."."""
        self.parameters: list[Tensor] = []
        self.names: list[str] = []
        """The path of each of `parameters`. A tied parameter is listed under each of its paths."""
        self._seen: set[int] = set()

    def add(self, module: Module, path: str) -> "ModuleMembers":
        """Adds `module`, which is at `path` in the state, and everything inside it."""
        self._visit(module, f"{path}." if path else "")
        return self

    def names_by_id(self) -> dict[int, str]:
        """Returns the first name of each parameter, by the parameter's id."""
        return dict(zip(map(id, reversed(self.parameters)), reversed(self.names), strict=True))

    def _visit(self, module: Module, prefix: str) -> None:
        self._seen.add(id(module))
        self.modules.append(module)
        self.prefixes.append(prefix)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self.parameters.append(parameter)
                self.names.append(prefix + name)
        for name, child in module._modules.items():
            if child is not None and id(child) not in self._seen:
                self._visit(child, prefix if name in WRAPPERS else f"{prefix}{name}.")


def names_of(
    parameters: Sequence[Tensor], in_modules: Mapping[int, str], tensors: Iterable[Tensor], paths: list[str]
) -> list[str | None]:
    """Returns each parameter's name in a module, or else its path among the state's `tensors`.

    The name is None for a parameter that is in neither, or whose name is not unique.
    """
    names = list(map(in_modules.get, map(id, parameters)))
    if None in names:
        for path, position in zip(paths, positions_among(parameters, tensors), strict=True):
            if position is not None and names[position] is None:
                names[position] = without_wrappers(path)
    if len(set(names)) == len(names):
        return names
    counts = Counter(names)  # Different paths can have the same text, as the keys 1 and "1" do.
    return [name if counts[name] == 1 else None for name in names]


def positions_among(parameters: Sequence[Tensor], tensors: Iterable[Tensor]) -> list[int | None]:
    """Returns, for each tensor, the index of the parameter that it is or was detached from, or None."""
    by_id = {id(parameter): index for index, parameter in enumerate(parameters)}
    by_memory = {key: index for index, parameter in enumerate(parameters) if (key := _memory_of(parameter))}
    return [by_id[id(t)] if id(t) in by_id else by_memory.get(_memory_of(t)) for t in tensors]


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    """Returns a tensor's address and shape, or an empty tuple if it has no ordinary memory."""
    if type(tensor) not in (Tensor, Parameter) or tensor.layout is not strided or tensor.is_nested:
        return ()
    return (tensor.data_ptr(), tensor.shape) if tensor.data_ptr() else ()
