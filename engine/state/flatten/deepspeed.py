"""Rejects objects that DeepSpeed manages, which can be resumed only through their engine.

ZeRO-3 leaves every parameter empty. The other stages keep master weights, from which the next step would
overwrite a restored model. Each check raises `error`, which differs between saves and restores.
"""

import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.state.flatten.live_objects import instances_of
from tierctl.engine.state.flatten.names import ModuleMembers
from tierctl.errors import Error

_REFUSAL = (
    '{} is {}, which cannot be resumed by itself; put the engine into the state, as in {{"model": engine}}, '
    "and it brings its module and its optimizer"
)
_ENGINE = "deepspeed.runtime.engine"
_ATTRIBUTES = frozenset({"ds_id", "_hp_mapping"})
"""DeepSpeed sets the first on a parameter under ZeRO-3, and the second on one that has a master copy."""


def reject_modules(members: ModuleMembers, error: type[Error]) -> None:
    """Raises if a module is a DeepSpeed engine, or has a parameter that DeepSpeed manages."""
    if engines := {kind for kind in set(map(type, members.modules)) if _inherits(kind, "DeepSpeedEngine")}:
        index = next(index for index, module in enumerate(members.modules) if type(module) in engines)
        raise error(
            _REFUSAL.format(members.prefixes[index].removesuffix("."), "a DeepSpeed engine in a module")
        )
    if not _ATTRIBUTES.isdisjoint(chain.from_iterable(map(vars, members.parameters))):
        for parameter, path in zip(members.parameters, members.names, strict=True):
            reject_parameter(parameter, path, error)


def reject_parameter(parameter: Tensor, path: str, error: type[Error]) -> None:
    if not _ATTRIBUTES.isdisjoint(vars(parameter)):
        raise error(_REFUSAL.format(path, "a parameter that DeepSpeed manages"))


def reject_optimizer(value: Any, path: str, error: type[Error]) -> None:
    """Raises for a DeepSpeed optimizer, also inside the wrapper that Accelerate puts around it."""
    inner = getattr(value, "optimizer", None) if isinstance(value, Optimizer) else None
    if any(_inherits(type(each), "DeepSpeedOptimizer") for each in (value, inner)):
        raise error(_REFUSAL.format(path, "a DeepSpeed optimizer"))


def reject_empty_weights(named: Iterable[tuple[str, Tensor]], error: type[Error]) -> None:
    """Raises for a weight that ZeRO-3 has emptied.

    The check uses the shape, since the tensors of a state dict lack DeepSpeed's attributes.
    """
    if "deepspeed.runtime.zero.stage3" in sys.modules:
        for path, tensor in named:
            if path.endswith(".weight") and tensor.shape == (0,):
                raise error(_REFUSAL.format(path, "empty, like a parameter that ZeRO-3 has partitioned"))


def reject_targets(
    named: Iterable[tuple[str, Tensor]], managed: Callable[[], set[int]], error: type[Error]
) -> None:
    """Raises if a restore would fill weights that an engine overwrites. `managed` is `managed_addresses`."""
    for path, tensor in named if _ENGINE in sys.modules else ():
        if tensor.data_ptr() in managed():
            raise error(_REFUSAL.format(path, "a parameter that DeepSpeed manages"))


def managed_addresses() -> set[int]:
    """Returns the addresses of the weights that an engine overwrites from its master weights.

    Under ZeRO 0, and in a state dict, nothing marks those tensors, so this searches for the engines.
    """
    kind = getattr(sys.modules.get(_ENGINE), "DeepSpeedEngine", None)
    engines = instances_of(kind, bool) if kind else []
    wrapped = (
        e for e in engines if getattr(e, "basic_optimizer", None) not in (None, vars(e).get("optimizer"))
    )
    return {p.data_ptr() for engine in wrapped for p in engine.parameters() if p.requires_grad}


def _inherits(kind: type, name: str) -> bool:
    """Whether `kind` derives from DeepSpeed's class of that name, which need not be importable."""
    return any(base.__name__ == name and base.__module__.startswith("deepspeed.") for base in kind.__mro__)
