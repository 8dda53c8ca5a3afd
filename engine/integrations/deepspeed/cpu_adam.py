"""Restores the part of DeepSpeedCPUAdam's state that its state dict lacks."""

from typing import Any

import torch

_NEGLIGIBLE = 1e-10
"""A power of a beta below this does not change a float32 bias correction."""


def is_cpu_adam(optimizer: object) -> bool:
    return any(kind.__name__ == "DeepSpeedCPUAdam" for kind in type(optimizer).__mro__)


def replay_bias_correction(optimizer: Any) -> None:
    """Brings the kernel's powers of the betas to the restored step, by stepping a scratch parameter.

    While the betas stay the same, the kernel multiplies the powers once in each step. After a jump it calls
    `pow`, which rounds differently, so a resumed run would not be bit-equal.
    """
    betas = tuple(optimizer.defaults["betas"])
    steps = max((int(state["step"]) for state in optimizer.state.values() if state), default=0)
    is_constant = all(tuple(group["betas"]) == betas for group in optimizer.param_groups)
    if is_constant and max(betas) ** steps > _NEGLIGIBLE:
        scratch = torch.zeros(4, 1, dtype=torch.float32, device="cpu").unbind()
        for step in range(1, steps + 1):
            optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, 0.0, *betas, 1.0, 0.0, True, *scratch)
