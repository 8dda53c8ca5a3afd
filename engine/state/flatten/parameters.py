"""Finds the parameters among a state's tensors, so that a save can check them for NaNs and infinities."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.live_objects import instances_of
from tierctl.engine.state.flatten.names import ModuleMembers
from tierctl.engine.state.flatten.tree import join, parameters_of
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.shards.local import inner_tensors
from tierctl.tiers.format.manifest import Manifest

_BATCH = 1 << 22
"""How many elements of an 8-bit type are converted at a time. torch cannot reduce those types directly."""


class AnnotatedState(dict[Any, Any]):
    """A state of detached tensors, with hints that identify the parameters among them.

    `modules` maps the path of each state dict to its live module. The parameters of `optimizers` share memory
    with tensors of the state. `paths` lists the paths of any other trainable tensors. `preprocessors` are
    tokenizers that an export needs, by a name for each, without being keys of the state.
    """

    def __init__(
        self,
        state: Mapping[Any, Any],
        *,
        modules: Mapping[str, Module] | None = None,
        optimizers: Iterable[Optimizer] = (),
        paths: Iterable[str] = (),
        preprocessors: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(state)
        self.modules = dict(modules or {})
        self.optimizers = list(optimizers)
        self.paths = frozenset(paths)
        self.preprocessors = dict(preprocessors or {})


class _ProcessSearch(NamedTuple):
    """The result of searching the process for parameters that no object in the state accounts for."""

    covered: frozenset[str]
    """The paths that earlier searches have covered. They do not trigger another search."""
    is_trainable: dict[str, bool]
    """Whether each parameter that was found is trainable, by its path."""


class Parameters(NamedTuple):
    """The parameters among a state's tensors."""

    is_trainable: dict[int, bool]
    """Whether each parameter is trainable, by its index among the tensors."""
    addresses: list[int]
    inputs: object
    """Together with `addresses`, everything that the result depends on. It references no tensor."""
    search: _ProcessSearch


def hints_of(flat: FlatState) -> AnnotatedState:
    return flat.state if isinstance(flat.state, AnnotatedState) else AnnotatedState({})


def find_parameters(flat: FlatState, addresses: Sequence[int], previous: Parameters | None) -> Parameters:
    """Finds the parameters among `flat.tensors`. Returns `previous` if its inputs are unchanged."""
    hints = hints_of(flat)
    modules, paths = flat.modules | hints.modules, hints.paths
    held = [*_attributes_of(flat.objects), *hints.modules.values(), *hints.optimizers]
    held += [optimizer for adapter in flat.adapters for optimizer in adapter.optimizers()]
    live: list[Tensor] = [tensor for tensor in flat.tensors if type(tensor) is Parameter]
    live += [t for t in (*flat.wrappers.values(), *flat.subclasses.values()) if isinstance(t, Parameter)]
    for optimizer in dict.fromkeys([*flat.optimizers, *(o for o in held if isinstance(o, Optimizer))]):
        live += parameters_of(optimizer)
    live += flat.members.parameters
    for module in (each for each in held if isinstance(each, Module)):
        live += ModuleMembers().add(module, "").parameters
    by_id = dict(zip(map(id, live), live, strict=True))

    inputs = flat.paths, paths, flat.regions, list(by_id), [each.requires_grad for each in by_id.values()]
    is_same = previous and previous.inputs == inputs
    if previous and is_same and previous.addresses == [addresses[index] for index in previous.is_trainable]:
        return previous
    found = _match(flat, addresses, by_id, modules)
    found |= {index: True for index, is_trainable in flat.regions.items() if is_trainable}
    if paths:
        found |= {index: True for index, path in enumerate(flat.paths) if path in paths}
    last_search = previous.search if previous else _ProcessSearch(frozenset(), {})
    search = _search_process(flat, addresses, found, modules, last_search)
    if by_path := search.is_trainable:
        found = {index: by_path[path] for index, path in enumerate(flat.paths) if path in by_path} | found
    return Parameters(found, [addresses[index] for index in found], inputs, search)


def _search_process(
    flat: FlatState,
    addresses: Sequence[int],
    found: Mapping[int, bool],
    modules: Mapping[str, Module],
    last: _ProcessSearch,
) -> _ProcessSearch:
    """Searches all of Python's objects for parameters, since a plain state dict has no reference to them.

    That is slow, so it is done only when a new path could be a weight: a floating tensor of at least one
    dimension, outside the live modules and the state of optimizers.
    """
    in_modules = tuple(join(path, "") for path in modules)
    unknown = [
        path
        for index, (path, tensor) in enumerate(zip(flat.paths, flat.tensors, strict=True))
        if not (index in found or path in last.covered or path.startswith(in_modules) or ".state." in path)
        and index not in flat.regions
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
    by_path = {flat.paths[index]: matched[index] for index in matched if index not in found}
    return _ProcessSearch(last.covered.union(flat.paths), last.is_trainable | by_path)


def _is_parameter(tensor: Tensor) -> bool:
    """Excludes other subclasses, such as the fake tensors of torch.compile, which have no memory."""
    kind = type(tensor)
    return kind is Parameter or (hasattr(kind, "__tensor_flatten__") and isinstance(tensor, Parameter))


def _match(
    flat: FlatState, addresses: Sequence[int], live: Mapping[int, Tensor], modules: Mapping[str, Module]
) -> dict[int, bool]:
    """Returns whether each tensor that is one of the `live` parameters is trainable, by its index.

    A state dict has detached tensors, so they are matched by their memory, and failing that by name.
    """
    by_extent: dict[tuple[int, int], bool] = {}
    trainable: dict[int, tuple[int, int]] = {}
    for key, parameter in live.items():
        for extent in _extents_of(parameter):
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
    """Yields each object's attributes, since its `state_dict` may wrap that of a module or an optimizer."""
    for each in objects:
        for value in getattr(each, "__dict__", {}).values():
            is_list = isinstance(value, list | tuple) and value and isinstance(value[0], Module | Optimizer)
            yield from value if is_list else [value]


def _extents_of(parameter: Tensor) -> list[tuple[int, int]]:
    """Returns the address and size of each piece of a parameter's memory on this rank."""
    try:
        inner = [parameter] if type(parameter) is Parameter else inner_tensors(parameter)
        return [(tensor.data_ptr(), tensor.nbytes) for tensor in inner] or [(0, 1)]
    except (RuntimeError, ValueError):  # It is sparse or uninitialised.
        return [(0, 1)]


def _by_name(flat: FlatState, modules: Mapping[str, Module], keys: set[int]) -> list[int]:
    """Returns the indices of the tensors at the paths of the parameters whose ids are in `keys`.

    This finds tensors that do not share a parameter's memory: a hook's copies, or a converter's pieces.
    """
    names = {
        without_wrappers(join(path, name))
        for path, module in modules.items()
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if id(parameter) in keys
    }
    paths = map(without_wrappers, flat.paths if names else ())
    return [index for index, path in enumerate(paths) if path in names or path.rpartition(".")[0] in names]


class Baseline(NamedTuple):
    """Records which parameters may hold a NaN or an infinity on this rank, based on a restored checkpoint."""

    names: frozenset[str]
    """The names of the tensors that the checkpoint is known to have."""
    exempt: tuple[str, ...]
    """The exempt parameters in its manifest."""
    infinite: frozenset[str]
    """If its save did not check values: the tensors that have an infinity and no NaN."""
    unread: frozenset[str]
    """If its save did not check values: the tensors that this rank did not restore, and so cannot judge."""

    @classmethod
    def of(cls, manifest: Manifest, names: Iterable[str], read: Iterable[tuple[str, Tensor]]) -> "Baseline":
        """Builds a baseline from the `names` of all saved tensors, and the tensors that this rank `read`."""
        if manifest.exempt is not None:
            return cls(frozenset(map(without_wrappers, names)), manifest.exempt, frozenset(), frozenset())
        tensors = [(without_wrappers(name), tensor) for name, tensor in read]
        infinite = frozenset(name for name, tensor in tensors if math.isinf(largest_magnitude(tensor)))
        known = frozenset(name for name, _ in tensors)
        return cls(known, (), infinite, frozenset(map(without_wrappers, names)) - known)


def largest_magnitude(tensor: Tensor) -> float:
    """Returns the largest absolute value, or NaN if the tensor contains a NaN.

    The real and imaginary parts of a complex number count as separate values.
    """
    if not (tensor.numel() and (tensor.is_floating_point() or tensor.is_complex())):
        return 0.0
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    batches: Iterable[Tensor] = [values]
    if values.itemsize == 1:
        batches = (batch.float() for batch in values.reshape(-1).split(_BATCH))
    try:
        return float(torch.stack([end for batch in batches for end in batch.aminmax()]).abs().max())
    except RuntimeError:  # torch cannot compute with the packed types, none of which has an infinity.
        return 0.0
