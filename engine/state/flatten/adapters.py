"""Provides `state_dict` and `load_state_dict` for objects that lack them, or whose own are unsuitable."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.swa_utils import SWALR

from tierctl.engine.state.flatten.state_adapters import adapter_for


class Adapter(NamedTuple):
    """The two methods with which an object is saved and restored."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]
    generator: str | None = None
    """The kind of a random number generator. Only generators of one kind can load each other's state."""
    is_zero: bool = False
    """Whether the object is a ZeRO-1 optimizer."""


def adapt(value: Any) -> Any:
    """Returns an adapter of either kind if `value` needs one, `value` if its own methods work, or None."""
    if (adapter := adapter_for(value)) is not None:
        return adapter
    can_save = callable(getattr(value, "state_dict", None))
    if not (can_save and callable(getattr(value, "load_state_dict", None))):
        return _adapt_generator(value)
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if isinstance(value, getattr(zero, "ZeroRedundancyOptimizer", ())):
        return Adapter(partial(_zero_state, value), partial(_load_zero_state, value), is_zero=True)
    return Adapter(partial(_swa_state, value), value.load_state_dict) if isinstance(value, SWALR) else value


def generator_kind(stateful: Any) -> str | None:
    """Returns the generator kind of a result of `adapt`, or None if it is not a random number generator."""
    return stateful.generator if type(stateful) is Adapter else None


def new_generator(kind: str) -> object | None:
    """Creates a generator of that kind. Returns None for an accelerator's, or an algorithm numpy lacks."""
    name, _, detail = kind.removesuffix(")").partition("(")
    if name == "torch.Generator":
        return torch.Generator() if detail == "cpu" else None
    if name == "random.Random":
        return random.Random()
    if detail not in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
        return None
    bits = getattr(np.random, detail)()
    return np.random.Generator(bits) if name == "numpy.random.Generator" else np.random.RandomState(bits)


def _adapt_generator(value: object) -> Adapter | None:
    if isinstance(value, torch.Generator):
        return Adapter(value.get_state, value.set_state, f"torch.Generator({value.device.type})")
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        kind = f"numpy.random.Generator({type(bits).__name__})"
        return Adapter(lambda: bits.state, partial(setattr, bits, "state"), kind)
    if isinstance(value, np.random.RandomState):
        get_state = partial(value.get_state, legacy=False)
        return Adapter(
            get_state, value.set_state, f"numpy.random.RandomState({get_state()['bit_generator']})"
        )
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Adapter(value.getstate, value.setstate, "random.Random()")
    return None


def _zero_state(optimizer: Any) -> dict[str, Any]:
    """Returns this rank's shard of a ZeRO-1 optimizer, whose own `state_dict` needs all shards on one rank.

    The outer groups are saved too: a scheduler writes to them, and each step copies them to the shard.
    """
    if optimizer._overlap_with_ddp:
        raise NotImplementedError("with overlap_with_ddp=True, its shard has no state dict; leave that out")
    settings = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    return {"shard": optimizer.optim, "param_groups": settings}


def _load_zero_state(optimizer: Any, state: dict[str, Any]) -> None:
    for group, settings in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update(settings)


def _swa_state(scheduler: SWALR) -> dict[str, Any]:
    """Returns the state dict without `anneal_func`, a function that older releases of torch include.

    The scheduler's constructor sets that function, so it need not be restored.
    """
    return {key: value for key, value in scheduler.state_dict().items() if key != "anneal_func"}
