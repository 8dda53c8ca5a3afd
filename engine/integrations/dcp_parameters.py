"""Works out which tensors of a DCP state dict are trainable, since DCP gives a writer detached tensors."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter
from torch.optim import Optimizer

from tierctl.engine.api.checkpointer import Checkpointer
from tierctl.engine.state.flatten.live_objects import instances_of
from tierctl.engine.state.flatten.parameters import AnnotatedState
from tierctl.engine.state.flatten.tree import join, parameters_of

_last_search = weakref.WeakKeyDictionary[Checkpointer, tuple[int, list[weakref.ref[Optimizer]]]]()
"""The result of the last search for optimizers, with the number of tensors that the state had then."""


def annotated(
    state: dict[str, Any], ckpt: Checkpointer, replicated: list[tuple[str, DTensor]]
) -> AnnotatedState:
    """Wraps `state` with the information about which of its tensors are trainable.

    A tensor is trainable if it shares its memory with a parameter of a live optimizer. A tensor under the key
    "model" may be a copy, so it also counts as trainable if an optimizer's state dict lists its name. The
    state dicts from `get_state_dict` do list names.

    The tensors in `replicated` that are neither trainable nor an optimizer's are marked as buffers.
    """
    dicts = list(_dicts_in(state, ""))
    names = {name for _, each in dicts for name in _parameter_names(each)}
    models = ((path, each) for path, each in dicts if path.rpartition(".")[2] == "model")
    paths = {join(path, name) for path, model in models for name in names & model.keys()}
    count = sum(isinstance(value, Tensor) for _, each in dicts for value in each.values())
    optimizers = _live_optimizers(ckpt, count) if ckpt.policy.save.check_finite or replicated else []
    if replicated:
        of_optimizers = tuple(join(path, "") for path, each in dicts if "param_groups" in each)
        others = [(path, dtensor) for path, dtensor in replicated if not path.startswith(of_optimizers)]
        _mark_buffers(others, optimizers, paths)
    return AnnotatedState(state, optimizers=optimizers, paths=paths)


def _mark_buffers(tensors: list[tuple[str, DTensor]], optimizers: list[Optimizer], paths: set[str]) -> None:
    """Marks the tensors that are not trainable as buffers.

    Like DDP's buffers, they may then differ between ranks. A restore at another world size gives every rank
    the values of rank 0.
    """
    parameters = (parameter for optimizer in optimizers for parameter in parameters_of(optimizer))
    addresses = {parameter.data_ptr() for parameter in parameters if type(parameter) is Parameter}
    for path, dtensor in tensors:
        if path not in paths and dtensor.to_local().data_ptr() not in addresses:
            vars(dtensor)["_is_buffer"] = True  # As nn.Buffer does.


def _live_optimizers(ckpt: Checkpointer, tensor_count: int) -> list[Optimizer]:
    """Finds the process's optimizers. The slow search is repeated only when they or the state change."""
    count, references = _last_search.get(ckpt, (None, []))
    found = [optimizer for reference in references if (optimizer := reference()) is not None]
    if count != tensor_count or len(found) < len(references):
        found = [each for each in instances_of(Optimizer, bool) if "param_groups" in vars(each)]
        _last_search[ckpt] = tensor_count, [weakref.ref(optimizer) for optimizer in found]
    return found


def _dicts_in(value: Any, path: str) -> Iterator[tuple[str, dict[Any, Any]]]:
    if isinstance(value, dict):
        yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list):
                yield from _dicts_in(item, join(path, key))


def _parameter_names(group: dict[Any, Any]) -> list[str]:
    """The parameter names in `group`, if that dict is one of an optimizer's `param_groups`."""
    names = group.get("param_names", group.get("params"))
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []
