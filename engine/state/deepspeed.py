"""Recognizes what DeepSpeed manages, which a checkpoint of state dicts cannot resume.

ZeRO-3 leaves every parameter empty. The other stages keep master weights, from which the next step would
overwrite a restored model.
"""

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.state.names import Submodules

_WAY_THAT_WORKS = (
    "leave it out of the state, and use DeepSpeed's own checkpoints on tierctl's tiers: "
    '"with ckpt.save_dir(step) as folder: engine.save_checkpoint(folder)", and engine.load_checkpoint '
    "within ckpt.restore_dir()"
)
_ENGINE = "DeepSpeedEngine"
_OPTIMIZER = "DeepSpeedOptimizer"
_MARKS = frozenset({"ds_id", "_hp_mapping"})
"""The attributes that ZeRO-3 gives to a parameter, and that a parameter with a master copy gets."""


def refusal_of_module(parts: Submodules) -> str | None:
    """Says why a module with these parts cannot be saved or restored, if DeepSpeed manages any."""
    if any(map(_is_engine, {type(part) for _, part in parts})):
        prefix = next(prefix for prefix, part in parts if _is_engine(type(part)))
        return _refusal(prefix.removesuffix("."), "a DeepSpeed engine")
    for prefix, part in parts:
        for name, parameter in part._parameters.items():
            if parameter is not None and not _MARKS.isdisjoint(vars(parameter)):
                return refusal_of_parameter(parameter, prefix + name)
    return None


def refusal_of_parameter(parameter: Tensor, path: str) -> str | None:
    is_managed = not _MARKS.isdisjoint(vars(parameter))
    return _refusal(path, "a parameter that DeepSpeed manages") if is_managed else None


def refusal_of_object(value: Any, path: str) -> str | None:
    """For DeepSpeed's optimizers, also inside the wrapper that Accelerate puts around them."""
    inner = getattr(value, "optimizer", None) if isinstance(value, Optimizer) else None
    is_managed = _is_optimizer(type(value)) or _is_optimizer(type(inner))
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


def _deepspeed_classes(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__ if str(base.__module__).startswith("deepspeed.")}


@lru_cache(1024)
def _is_engine(kind: type) -> bool:
    return _ENGINE in _deepspeed_classes(kind)


@lru_cache(1024)
def _is_optimizer(kind: type) -> bool:
    return _OPTIMIZER in _deepspeed_classes(kind)
