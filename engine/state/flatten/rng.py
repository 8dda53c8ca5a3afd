"""Random number generators as objects with a state."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tierctl.engine.state.devices.gpu import indices_in_use


class RNG:
    """The global generators of Python, numpy and torch, those of the accelerator included."""

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        state: dict[str, Any] = {
            "python": [version, np.array(words, np.uint32), gauss],
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
        for name, module in _accelerators():
            if module.is_initialized():  # Asking an accelerator that is not in use would start it.
                state[name] = module.get_rng_state_all()
                state[f"{name}_in_use"] = indices_in_use(module) or [module.current_device()]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for name, module in _accelerators():
            if name in state and module.is_available():
                _restore_devices(module, state[name], state.get(f"{name}_in_use"))


def _restore_devices(module: Any, states: list[torch.Tensor], used: list[int] | None) -> None:
    """Each device gets the state of its index, unless the process has moved to it from another device."""
    count = module.device_count()
    if used is None:  # Not stored, but a generator that was used has an offset, which follows its seed.
        used = [index for index, state in enumerate(states) if state[-8:].any()]
    sources = {index: index for index in range(min(count, len(states)))}
    in_use = indices_in_use(module)
    if not in_use and len(used) == 1 and dist.is_available() and dist.is_initialized():
        sources = dict.fromkeys(range(count), used[0])  # This rank has yet to choose its device.
    elif not set(in_use) <= set(used):
        sources |= zip(in_use, used, strict=False)
    for index, source in sources.items():
        module.set_rng_state(states[source], index)


def _accelerators() -> list[tuple[str, Any]]:
    return [("cuda", torch.cuda), ("xpu", torch.xpu)]


@dataclass(frozen=True)
class Generator:
    """A generator of one's own, under the method names that everything else has."""

    kind: str
    """Only generators of the same kind can take each other's state."""
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def adapt_generator(value: object) -> Generator | None:
    if isinstance(value, torch.Generator):
        return Generator(f"torch.Generator({value.device.type})", value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        kind = f"numpy.random.Generator({type(bits).__name__})"
        return Generator(kind, lambda: bits.state, partial(setattr, bits, "state"))
    if isinstance(value, np.random.RandomState):
        get_state = partial(value.get_state, legacy=False)
        kind = f"numpy.random.RandomState({get_state()['bit_generator']})"
        return Generator(kind, get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Generator("random.Random()", value.getstate, value.setstate)
    return None


def new_generator(kind: str) -> object | None:
    """None for an accelerator's, and for one whose algorithm numpy does not bring along."""
    name, _, detail = kind.removesuffix(")").partition("(")
    if name == "torch.Generator":
        return torch.Generator() if detail == "cpu" else None
    if name == "random.Random":
        return random.Random()
    if detail not in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
        return None
    bits = getattr(np.random, detail)()
    return np.random.Generator(bits) if name == "numpy.random.Generator" else np.random.RandomState(bits)
