"""Chooses the memory into which each saved tensor is read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from tierctl._native import advise_huge_pages
from tierctl.engine.state import gpu
from tierctl.engine.state.part import Stored
from tierctl.engine.state.placement import Placement
from tierctl.engine.state.snapshot import view_key
from tierctl.engine.state.tree import is_dense
from tierctl.errors import Mismatch

# An object may hand out tensors that it shares with others. Below this size, overwriting one is
# not worth that risk, and the object gets a new tensor through `load_state_dict`.
_WORTH_REUSING = 1 << 20
_HUGE_PAGE = 2 << 20


@dataclass
class _Wish:
    stored: Stored
    live: Tensor | None
    device: torch.device | None
    like: Tensor | None
    result: Tensor | None = None


def _is_ordinary(tensor: Tensor) -> bool:
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_dense(tensor) and not dispatches and not torch.nn.parameter.is_lazy(tensor)


def why_unfit(stored: Stored, live: Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(live):
        return "is not initialised; run the model once first"
    if not _is_ordinary(live):
        return "is an ordinary tensor in the checkpoint, but not here"
    if live.shape != stored.shape:
        return f"has shape {list(stored.shape)} in the checkpoint and {list(live.shape)} here"
    if live.dtype != stored.dtype:
        return f"is {stored.dtype} in the checkpoint and {live.dtype} here"
    if live.numel() and not live.data_ptr():
        return "has no memory to fill; call to_empty() on a model built on the meta device"
    if live.numel() and any(n > 1 and not step for n, step in zip(live.shape, live.stride(), strict=True)):
        return "is expanded, so its elements cannot differ; clone() it"
    return None


class Targets:
    def __init__(self, *, on_host: bool) -> None:
        self._on_host = on_host
        self._claims: dict[object, tuple[Stored, str]] = {}
        self._chosen: list[tuple[Stored, Tensor]] = []
        self._wishes: list[_Wish] = []
        self._parameters: dict[int, Parameter] = {}

    def fill(self, stored: Stored, live: Tensor, path: str) -> None:
        """`live` must receive it."""
        if why := why_unfit(stored, live):
            raise Mismatch(f"{path} {why}")
        if (rival := self._claim(stored, live, path)) is not None:
            raise Mismatch(f"{path} and {rival} are one tensor here, but two in the checkpoint")

    def provide(
        self,
        stored: Stored,
        live: Tensor | None = None,
        device: torch.device | None = None,
        like: Tensor | None = None,
    ) -> Callable[[], Tensor]:
        """`live` if that is worthwhile, or else a new tensor, on `device` and with the strides of `like`."""
        wish = _Wish(stored, live, device, like)
        self._wishes.append(wish)
        return lambda: wish.result  # type: ignore[return-value]

    def as_parameter(self, tensor: Tensor, *, requires_grad: bool) -> Parameter:
        """A tied parameter is one object, since an optimizer would otherwise step it twice."""
        if isinstance(tensor, Parameter):
            return tensor
        if id(tensor) not in self._parameters:
            self._parameters[id(tensor)] = Parameter(tensor, requires_grad)
        return self._parameters[id(tensor)]

    def place(self) -> Placement:
        """Allocates what is missing, now that the whole state is known to fit."""
        for wish in self._wishes:
            if wish.live is not None and self._reuse(wish.stored, wish.live):
                wish.result = wish.live
        # Whatever was tied to a tensor that has its memory by now shares that.
        known = {(id(stored), tensor.device): tensor.detach() for stored, tensor in self._chosen}
        for wish in self._wishes:
            if wish.result is None:
                stored, device = wish.stored, wish.device or self._device_for(wish.stored, wish.live)
                if (id(stored), device) not in known:
                    like = wish.live if wish.like is None else wish.like
                    known[id(stored), device] = _allocate(stored, device, like)
                    self._chosen.append((stored, known[id(stored), device]))
                wish.result = known[id(stored), device]

        chosen = sorted((pair for pair in self._chosen if pair[1].numel()), key=lambda pair: pair[0].offset)
        tensors = [tensor.detach() for _, tensor in chosen]
        rows = np.array([(t.data_ptr(), s.offset, t.nbytes) for s, t in chosen], np.int64).reshape(-1, 3)
        return Placement(tensors, rows[:, 0], gpu.accelerators.devices_of(tensors), rows[:, 1], rows[:, 2])

    def _reuse(self, stored: Stored, live: Tensor) -> bool:
        if why_unfit(stored, live):
            return False
        worthwhile = stored.size >= _WORTH_REUSING or view_key(live) in self._claims
        return worthwhile and self._claim(stored, live, "") is None

    def _claim(self, stored: Stored, live: Tensor, path: str) -> str | None:
        """Returns the path of whatever else is to be read into that memory."""
        if not live.numel():
            return None
        key = view_key(live)
        if key not in self._claims:
            self._claims[key] = stored, path
            self._chosen.append((stored, live))
        rival, rival_path = self._claims[key]
        return None if rival is stored else rival_path

    def _device_for(self, stored: Stored, live: Tensor | None) -> torch.device:
        if live is not None and not live.is_meta:
            return live.device
        return torch.device("cpu") if stored.on_host or self._on_host else gpu.accelerators.default_device()


def _allocate(stored: Stored, device: torch.device, like: Tensor | None) -> Tensor:
    if like is not None and _is_ordinary(like) and like.shape == stored.shape:
        # Fused optimizers need their state in the memory format of the parameter.
        strides = torch.empty_like(like.as_subclass(Tensor), device="meta").stride()
        tensor = torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=device)
    else:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        advise_huge_pages(tensor.data_ptr(), tensor.nbytes)  # Page faults cost more than the copy.
    return tensor
