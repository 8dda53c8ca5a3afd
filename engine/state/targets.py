"""Chooses the memory into which each saved tensor is read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from tierctl._native import advise_huge_pages
from tierctl.engine.state import gpu
from tierctl.engine.state.part import Stored
from tierctl.engine.state.placement import Placement
from tierctl.engine.state.snapshot import view_key
from tierctl.engine.state.tree import has_memory, is_dense, is_trainable
from tierctl.errors import Mismatch

# An object may hand out tensors that it shares with others. Below this size, overwriting one is
# not worth that risk, and the object gets a new tensor through `load_state_dict`.
_WORTH_REUSING = 1 << 20
_HUGE_PAGE = 2 << 20


@dataclass(slots=True)
class _Wish:
    stored: Stored
    live: Tensor | None
    device: torch.device | None
    like: Tensor | None
    result: Tensor | None = None


def _is_ordinary(tensor: Tensor) -> bool:
    kind = type(tensor)
    is_special = kind is not Tensor and (
        is_lazy(tensor) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )
    return not is_special and is_dense(tensor)


def _why_unfit(stored: Stored, live: Tensor) -> str | None:
    if not _is_ordinary(live):
        if is_lazy(live):
            return "is not initialised; run the model once first"
        return "is an ordinary tensor in the checkpoint, but not here"
    if live.shape != stored.shape:
        return f"has shape {list(stored.shape)} in the checkpoint and {list(live.shape)} here"
    if live.dtype != stored.dtype:
        return f"is {stored.dtype} in the checkpoint and {live.dtype} here"
    if not has_memory(live):
        return "has no memory to fill; call to_empty() on a model built on the meta device"
    if not live.is_contiguous() and any(
        extent > 1 and not step for extent, step in zip(live.shape, live.stride(), strict=True)
    ):
        return "is expanded, so its elements cannot differ; clone() it"
    return None


class Targets:
    """Collects where tensors are wanted during matching; `place` then settles them all at once."""

    def __init__(self, *, on_host: bool) -> None:
        self._on_host = on_host
        self._claims: dict[object, tuple[Stored, str]] = {}
        self._chosen: list[tuple[Stored, Tensor]] = []
        self._wishes: list[_Wish] = []
        self._trainables: dict[tuple[int, type], Tensor] = {}

    def fill(self, stored: Stored, live: Tensor, path: str) -> None:
        """`live` must receive it."""
        if why := _why_unfit(stored, live):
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

    def as_trainable(self, tensor: Tensor, kind: Any, *, requires_grad: bool) -> Tensor:
        """`kind` is Parameter or Tensor. Tied ones are one object, or an optimizer would step them twice."""
        if is_trainable(tensor):
            return tensor
        key = id(tensor), kind
        if key not in self._trainables:
            alias = Parameter(tensor, requires_grad=False) if kind is Parameter else tensor.detach()
            self._trainables[key] = alias.requires_grad_(requires_grad)
        return self._trainables[key]

    def place(self) -> Placement:
        """Allocates what is missing, now that the whole state is known to fit."""
        for wish in self._wishes:
            if wish.live is not None and self._reuse(wish.stored, wish.live):
                wish.result = wish.live
        if unmet := [wish for wish in self._wishes if wish.result is None]:
            self._allocate(unmet)

        chosen = sorted((pair for pair in self._chosen if pair[0].size), key=lambda pair: pair[0].offset)
        tensors = [tensor if type(tensor) is Tensor else tensor.detach() for _, tensor in chosen]
        rows = np.array([(t.data_ptr(), s.offset, s.size) for s, t in chosen], np.int64).reshape(-1, 3)
        return Placement(tensors, rows[:, 0], gpu.accelerators.devices_of(tensors), rows[:, 1], rows[:, 2])

    @torch.inference_mode(False)  # Training could not write to tensors made in that mode.
    def _allocate(self, wishes: list[_Wish]) -> None:
        """Whatever was tied to a tensor that has its memory already shares that."""
        wanted = {id(wish.stored) for wish in wishes}
        known = {(id(s), tensor.device): tensor.detach() for s, tensor in self._chosen if id(s) in wanted}
        for wish in wishes:
            stored, device = wish.stored, wish.device or self._device_for(wish.stored, wish.live)
            if (id(stored), device) not in known:
                tensor = _new_tensor(stored, device, wish.live if wish.like is None else wish.like)
                known[id(stored), device] = tensor
                self._chosen.append((stored, tensor))
            wish.result = known[id(stored), device]

    def _reuse(self, stored: Stored, live: Tensor) -> bool:
        if _why_unfit(stored, live):
            return False
        worthwhile = stored.size >= _WORTH_REUSING or is_trainable(live) or view_key(live) in self._claims
        return worthwhile and self._claim(stored, live, "") is None

    def _claim(self, stored: Stored, live: Tensor, path: str) -> str | None:
        """Returns the path of whatever else is to be read into that memory."""
        if not stored.size:
            return None
        claim = stored, path
        rival, rival_path = first = self._claims.setdefault(view_key(live), claim)
        if first is claim:
            self._chosen.append((stored, live))
        return None if rival is stored else rival_path

    def _device_for(self, stored: Stored, live: Tensor | None) -> torch.device:
        if live is not None and not live.is_meta:
            return live.device
        return torch.device("cpu") if stored.on_host or self._on_host else gpu.accelerators.default_device()


def _new_tensor(stored: Stored, device: torch.device, like: Tensor | None) -> Tensor:
    if like is not None and _is_ordinary(like) and like.shape == stored.shape and not like.is_contiguous():
        # Fused optimizers need their state in the memory format of the parameter.
        strides = torch.empty_like(like.as_subclass(Tensor), device="meta").stride()
        tensor = torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=device)
    else:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
    if stored.size >= _HUGE_PAGE and tensor.is_cpu:
        advise_huge_pages(tensor.data_ptr(), tensor.nbytes)  # Page faults cost more than the copy.
    return tensor
