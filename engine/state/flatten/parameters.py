"""Finds the parameters among a state's tensors, and describes those of a restored checkpoint."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from tierctl.engine.state.flatten.live_objects import instances_of
from tierctl.engine.state.flatten.names import Members
from tierctl.engine.state.flatten.tree import FlatState, join, parameters_of
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.shards.spec import is_dtensor, local_of
from tierctl.tiers.format.manifest import Manifest

_SLAB = 1 << 22
"""How many elements are converted at a time, where torch cannot reduce their own type."""


class AnnotatedState(dict[Any, Any]):
    """A state of detached tensors, with what tells which of them are parameters.

    `modules` has the live module of each state dict, by its path. `optimizers` have parameters that share
    memory with tensors of the state. `paths` are those of further trainable tensors.
    """

    def __init__(
        self,
        state: Mapping[Any, Any],
        *,
        modules: Mapping[str, Module] | None = None,
        optimizers: Iterable[Optimizer] = (),
        paths: Iterable[str] = (),
    ) -> None:
        super().__init__(state)
        self.modules = dict(modules or {})
        self.optimizers = list(optimizers)
        self.paths = frozenset(paths)


class Search(NamedTuple):
    """What searching the process found out about tensors that the state's own objects do not explain."""

    covered: frozenset[str]
    """The paths that the state had at any search."""
    is_trainable: dict[str, bool]
    """By the path of each that is a parameter."""


class Parameters(NamedTuple):
    """Which of a state's tensors are parameters."""

    is_trainable: dict[int, bool]
    """By the index of each."""
    addresses: list[int]
    inputs: object
    """With the addresses, what this was worked out from. It holds none of the state's memory."""
    search: Search


def find_parameters(
    state: Mapping[Any, Any], flat: FlatState, addresses: Sequence[int], previous: Parameters | None
) -> Parameters:
    """Returns `previous` if nothing that it depends on has changed."""
    modules, optimizers, paths = flat.modules, flat.optimizers, frozenset[str]()
    held = list(_attributes_of(flat.objects))
    if isinstance(state, AnnotatedState):
        modules, paths = modules | state.modules, state.paths
        held += [*state.modules.values(), *state.optimizers]
    live: list[Tensor] = [tensor for tensor in flat.tensors if type(tensor) is Parameter]
    live += [dtensor for dtensor in flat.dtensors.values() if isinstance(dtensor, Parameter)]
    for optimizer in dict.fromkeys([*optimizers, *(each for each in held if isinstance(each, Optimizer))]):
        live += parameters_of(optimizer)
    live += flat.members.parameters
    for module in (each for each in held if isinstance(each, Module)):
        live += Members().add(module, "").parameters
    by_id = dict(zip(map(id, live), live, strict=True))

    inputs = flat.paths, paths, list(by_id), [parameter.requires_grad for parameter in by_id.values()]
    is_same = previous and previous.inputs == inputs
    if previous and is_same and previous.addresses == [addresses[index] for index in previous.is_trainable]:
        return previous
    found = _match(flat, addresses, by_id, modules)
    if paths:
        found |= {index: True for index, path in enumerate(flat.paths) if path in paths}
    search = _searched(flat, addresses, found, modules, previous.search if previous else None)
    if by_path := search.is_trainable:
        found = {index: by_path[path] for index, path in enumerate(flat.paths) if path in by_path} | found
    return Parameters(found, [addresses[index] for index in found], inputs, search)


def _searched(
    flat: FlatState,
    addresses: Sequence[int],
    found: Mapping[int, bool],
    modules: Mapping[str, Module],
    last: Search | None,
) -> Search:
    """Searches Python's objects for parameters, since nothing leads to them from `model.state_dict()`.

    That is slow, and is done only for new paths that could be weights: floating tensors of at least one
    dimension, outside the live modules and the state of optimizers.
    """
    last = last or Search(frozenset(), {})
    in_modules = tuple(join(path, "") for path in modules)
    unknown = [
        path
        for index, (path, tensor) in enumerate(zip(flat.paths, flat.tensors, strict=True))
        if not (index in found or path in last.covered or path.startswith(in_modules) or ".state." in path)
        and tensor.ndim
        and (tensor.is_floating_point() or tensor.is_complex())
    ]
    # An optimizer that has gained state may be training a parameter that was frozen.
    if not all(last.is_trainable.values()):
        unknown += [path for path in flat.paths if ".state." in path and path not in last.covered]
    if not unknown:
        return last
    tensors = instances_of(Tensor, lambda tensors: any(map(_is_parameter, tensors)))
    matched = _match(flat, addresses, {id(each): each for each in tensors if _is_parameter(each)}, {})
    by_path = {flat.paths[index]: is_so for index, is_so in matched.items() if index not in found}
    return Search(last.covered.union(flat.paths), last.is_trainable | by_path)


def _is_parameter(tensor: Tensor) -> bool:
    """Other subclasses, such as the fake tensors of torch.compile, have no memory of their own."""
    return type(tensor) is Parameter or (is_dtensor(tensor) and isinstance(tensor, Parameter))


def _match(
    flat: FlatState, addresses: Sequence[int], live: Mapping[int, Tensor], modules: Mapping[str, Module]
) -> dict[int, bool]:
    """A state dict has detached tensors, so they are matched with the live parameters by their memory."""
    by_extent: dict[tuple[int, int], bool] = {}
    trainable: dict[int, tuple[int, int]] = {}
    for key, parameter in live.items():
        extent = _extent_of(parameter)
        if parameter.requires_grad:
            by_extent[extent], trainable[key] = True, extent
        else:
            by_extent.setdefault(extent, False)
    starts, tensors = {address for address, _ in by_extent if address}, flat.tensors
    extents = {i: (address, tensors[i].nbytes) for i, address in enumerate(addresses) if address in starts}
    found = {index: by_extent[extent] for index, extent in extents.items() if extent in by_extent}

    matched = set(extents.values())
    if unmatched := {key for key, extent in trainable.items() if extent[1] and extent not in matched}:
        found |= dict.fromkeys(_by_name(flat, modules, unmatched), True)
    return found


def _attributes_of(objects: Iterable[Any]) -> Iterator[Any]:
    """What objects hold whose `state_dict` wraps that of a module or an optimizer."""
    for each in objects:
        for value in getattr(each, "__dict__", {}).values():
            is_list = isinstance(value, list | tuple) and value and isinstance(value[0], Module | Optimizer)
            yield from value if is_list else [value]


def _extent_of(parameter: Tensor) -> tuple[int, int]:
    """The address and size of its memory on this rank."""
    try:
        local = (
            local_of(parameter) if type(parameter) is not Parameter and is_dtensor(parameter) else parameter
        )
        return local.data_ptr(), local.nbytes
    except (RuntimeError, ValueError):  # It is sparse or uninitialised, or a subclass that wraps others.
        return 0, 1


def _by_name(flat: FlatState, modules: Mapping[str, Module], keys: set[int]) -> list[int]:
    """The tensors that stand for the parameters with those ids: a hook's copies, or a converter's pieces."""
    names = {
        without_wrappers(join(path, name))
        for path, module in modules.items()
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if id(parameter) in keys
    }
    paths = map(without_wrappers, flat.paths if names else ())
    return [index for index, path in enumerate(paths) if path in names or path.rpartition(".")[0] in names]


class Baseline(NamedTuple):
    """What a restored checkpoint tells this rank of which parameters may hold a NaN or an infinity."""

    names: frozenset[str]
    """Of the tensors that it is known to have."""
    exempt: tuple[str, ...]
    """As its manifest lists them."""
    infinite: frozenset[str]
    """If its values were not checked when it was saved: the tensors with an infinity and no NaN."""
    unread: frozenset[str]
    """Likewise: the tensors that this rank did not restore, and so knows nothing of."""

    @classmethod
    def of(cls, manifest: Manifest, names: Iterable[str], read: Iterable[tuple[str, Tensor]]) -> "Baseline":
        """`names` are those of the checkpoint's tensors, and `read` has what this rank restored of them."""
        if manifest.exempt is not None:
            return cls(frozenset(map(without_wrappers, names)), manifest.exempt, frozenset(), frozenset())
        tensors = [(without_wrappers(name), tensor) for name, tensor in read]
        infinite = frozenset(name for name, tensor in tensors if math.isinf(largest_magnitude(tensor)))
        known = frozenset(name for name, _ in tensors)
        return cls(known, (), infinite, frozenset(map(without_wrappers, names)) - known)


def largest_magnitude(tensor: Tensor) -> float:
    """NaN if the tensor has one. Of a complex tensor, that of the real and imaginary parts."""
    if not (tensor.numel() and (tensor.is_floating_point() or tensor.is_complex())):
        return 0.0
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    slabs: Iterable[Tensor] = [values]
    if values.itemsize == 1:
        slabs = (slab.float() for slab in values.reshape(-1).split(_SLAB))
    try:
        return float(torch.stack([end for slab in slabs for end in slab.aminmax()]).abs().max())
    except RuntimeError:  # torch cannot compute with the packed types, none of which has an infinity.
        return 0.0
