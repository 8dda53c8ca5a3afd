"""Recognizes what DeepSpeed manages, which a checkpoint of state dicts cannot resume.

ZeRO-3 leaves every parameter empty. The other stages keep master weights, from which the next step would
overwrite a restored model.
"""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.state.flatten.names import Members

_WAY_THAT_WORKS = (
    "leave it out of the state, and use DeepSpeed's own checkpoints on tierctl's tiers: "
    '"with ckpt.save_dir(step) as folder: engine.save_checkpoint(folder)", and engine.load_checkpoint '
    "within ckpt.restore_dir()"
)
_ENGINE = "DeepSpeedEngine"
_OPTIMIZER = "DeepSpeedOptimizer"
_MARKS = frozenset({"ds_id", "_hp_mapping"})
"""The attributes that ZeRO-3 gives to a parameter, and that a parameter with a master copy gets."""


def refusal_of_modules(members: Members) -> str | None:
    """Says why these modules cannot be saved or restored, if DeepSpeed manages any of them."""
    if engines := {kind for kind in set(map(type, members.modules)) if _is_of(_ENGINE, kind)}:
        index = next(index for index, module in enumerate(members.modules) if type(module) in engines)
        return _refusal(members.prefixes[index].removesuffix("."), "a DeepSpeed engine")
    if _MARKS.isdisjoint(chain.from_iterable(map(vars, members.parameters))):
        return None
    return next(filter(None, map(refusal_of_parameter, members.parameters, members.names)))


def refusal_of_parameter(parameter: Tensor, path: str) -> str | None:
    is_managed = not _MARKS.isdisjoint(vars(parameter))
    return _refusal(path, "a parameter that DeepSpeed manages") if is_managed else None


def refusal_of_object(value: Any, path: str) -> str | None:
    """For DeepSpeed's optimizers, also inside the wrapper that Accelerate puts around them."""
    inner = getattr(value, "optimizer", None) if isinstance(value, Optimizer) else None
    is_managed = _is_of(_OPTIMIZER, type(value)) or _is_of(_OPTIMIZER, type(inner))
    return _refusal(path, "a DeepSpeed optimizer") if is_managed else None


def refusal_of_weights(named: Iterable[tuple[str, Tensor]]) -> str | None:
    """A state dict's tensors have lost their attributes, so ZeRO-3's are known by their shape."""
    if "deepspeed.runtime.zero.stage3" in sys.modules:
        for path, tensor in named:
            if path.endswith(".weight") and tensor.shape == (0,):
                return _refusal(path, "empty, like a parameter that ZeRO-3 has partitioned")
    return None


def _refusal(path: str, what: str) -> str:
    return f"{path} is {what}, which tierctl cannot resume; {_WAY_THAT_WORKS}"


def _is_of(name: str, kind: type) -> bool:
    """Whether `kind` derives from DeepSpeed's class of that name, which need not be importable."""
    return any(base.__name__ == name and base.__module__.startswith("deepspeed.") for base in kind.__mro__)
