"""Saves and restores the global random number generators."""

import random
from typing import Any

import numpy as np
import torch

from tierctl.engine.state.devices.gpu import indices_in_use
from tierctl.engine.state.shards.process_group import is_distributed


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
            if module.is_initialized():  # Reading the state of an unused accelerator would initialise it.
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


def _accelerators() -> list[tuple[str, Any]]:
    return [("cuda", torch.cuda), ("xpu", torch.xpu)]


def _restore_devices(module: Any, states: list[torch.Tensor], used: list[int] | None) -> None:
    """Restores each device's generator from the state that was saved at the same index.

    `used` has the indices of the devices that were in use at the save. If the process now uses other devices,
    those get the states of the `used` ones instead.
    """
    count = module.device_count()
    # Older checkpoints lack `used`. A generator that was used has a nonzero offset after its seed.
    if used is None:
        used = [index for index, state in enumerate(states) if state[-8:].any()]
    sources = {index: index for index in range(min(count, len(states)))}
    in_use = indices_in_use(module)
    if not in_use and len(used) == 1 and is_distributed():
        sources = dict.fromkeys(range(count), used[0])  # This rank has yet to choose its device.
    elif not set(in_use) <= set(used):
        sources |= zip(in_use, used, strict=False)
    for index, source in sources.items():
        module.set_rng_state(states[source], index)
