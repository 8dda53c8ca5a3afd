"""Names parameters by their paths in the state, without what DDP and torch.compile add to these."""

from collections.abc import Iterable, Sequence

from torch import Tensor, strided
from torch.nn import Module, Parameter

from tierctl.engine.state.wrappers import WRAPPERS

Submodules = list[tuple[str, Module]]
"""Each with the prefix of its parameters' names, such as "model.head."."""


def submodules(module: Module, path: str) -> Submodules:
    """The module and all below it, each once. A save has no time for the generators of `named_modules`."""
    found: Submodules = []
    seen: set[int] = set()

    def visit(part: Module, prefix: str) -> None:
        seen.add(id(part))
        found.append((prefix, part))
        for name, child in part._modules.items():
            if child is not None and id(child) not in seen:
                visit(child, prefix if name in WRAPPERS else f"{prefix}{name}.")

    visit(module, f"{path}." if path else "")
    return found


def parameter_names(parts: Submodules) -> dict[int, str]:
    """By the id of each parameter. One that is tied has the first of its names."""
    named = [(id(p), prefix + name) for prefix, part in parts for name, p in part._parameters.items()]
    return dict(reversed(named))


def positions_among(parameters: Sequence[Tensor], tensors: Iterable[Tensor]) -> list[int | None]:
    """For each tensor, the index of the parameter that it is, or that a `state_dict` detached it from."""
    by_id = {id(parameter): index for index, parameter in enumerate(parameters)}
    by_memory = {key: index for index, parameter in enumerate(parameters) if (key := _memory_of(parameter))}
    return [by_id[id(t)] if id(t) in by_id else by_memory.get(_memory_of(t)) for t in tensors]


def _memory_of(tensor: Tensor) -> tuple[object, ...]:
    """Empty for a tensor that has no ordinary memory."""
    if type(tensor) not in (Tensor, Parameter) or tensor.layout is not strided or tensor.is_nested:
        return ()
    return (tensor.data_ptr(), tensor.shape) if tensor.data_ptr() else ()
