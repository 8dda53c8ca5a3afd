"""Random number generators as objects with a state."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


class RNG:
    """The global generators of Python, numpy and torch, those of the accelerator included."""

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        state = {
            "python": [version, np.array(words, np.uint32), gauss],
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
        # Asking an accelerator that is not in use would start it.
        return state | {
            name: module.get_rng_state_all() for name, module in _accelerators() if module.is_initialized()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for name, module in _accelerators():
            if name in state and module.is_available():
                module.set_rng_state_all(state[name][: module.device_count()])


def _accelerators() -> list[tuple[str, Any]]:
    return [("cuda", torch.cuda), ("xpu", torch.xpu)]


@dataclass(frozen=True)
class _Adapter:
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


def adapt_generator(value: object) -> _Adapter | None:
    """A generator of one's own, under the method names that everything else has."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return _Adapter(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Adapter(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, random.Random):
        return _Adapter(value.getstate, value.setstate)
    return None
