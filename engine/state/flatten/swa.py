"""SWALR on older releases of torch, whose state dict holds a function."""

from typing import Any

from torch.optim.swa_utils import SWALR


class Annealing:
    """Leaves the function out, as newer releases do. The constructor chooses it."""

    def __init__(self, scheduler: SWALR) -> None:
        self._scheduler = scheduler
        self.load_state_dict = scheduler.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._scheduler.state_dict().items() if key != "anneal_func"}


def adapt_swa(value: object) -> Annealing | None:
    return Annealing(value) if isinstance(value, SWALR) else None
