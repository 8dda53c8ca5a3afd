"""Chooses the memory into which each saved tensor is read."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import Parameter, is_lazy

from tierctl._native import advise_huge_pages
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten.tree import has_memory, is_dense, is_trainable
from tierctl.engine.state.restore.context import LENIENT, Context
from tierctl.engine.state.restore.layouts import (
    Example,
    Examples,
    examples_in,
    strides_for,
    with_saved_strides,
)
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.shards.spec import Sharding, Shardings, dtensor_like, is_dtensor, local_of
from tierctl.engine.state.snapshot.file_layout import Stored
from tierctl.engine.state.snapshot.snapshot import view_key
from tierctl.errors import Mismatch, Unsupported
from tierctl.tiers.format.record import are_dense_strides

# An object may hand out tensors that it shares with others. Below this size, overwriting one is
# not worth that risk, and the object gets a new tensor through `load_state_dict`.
_WORTH_REUSING = 1 << 20
_HUGE_PAGE = 2 << 20
_HOST = torch.device("cpu")


class HostState(dict[Any, Any]):
    """A state whose new tensors are made in host memory, wherever they were saved from."""


@dataclass(slots=True)
class _Wish:
    stored: Stored
    live: Tensor | None
    device: torch.device | None
    context: Context
    result: Tensor | None = None


class ReadRequest(NamedTuple):
    """Memory to fill: with the region that `sharding` says, or else with the whole tensor."""

    stored: Stored
    tensor: Tensor
    sharding: Sharding | None
    is_live: bool = False
    """Whether the memory is the live state's, as against that of a new tensor."""

    @property
    def box(self) -> Box:
        return self.sharding.box if self.sharding else Box.whole(self.stored.shape)


def _memory_of(tensor: Tensor) -> Tensor:
    return local_of(tensor) if type(tensor) is not Tensor and is_dtensor(tensor) else tensor


def _is_ordinary(tensor: Tensor) -> bool:
    kind = type(tensor)
    is_special = kind is not Tensor and (
        is_lazy(tensor) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )
    return not is_special and is_dense(tensor)


def _why_unfit(stored: Stored, whole: Tensor) -> str | None:
    live = _memory_of(whole)
    if not _is_ordinary(live):
        if is_lazy(live):
            return "is not initialised; run the model once first"
        return "is an ordinary tensor in the checkpoint, but not here"
    if whole.shape != stored.shape:
        return f"has shape {list(stored.shape)} in the checkpoint and {list(whole.shape)} here"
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
        self.holders: list[tuple[str, Any]] = []
        """The state's modules and objects, with their paths. New tensors may be sharded as theirs are."""
        self._on_host = on_host
        self._claims: dict[object, tuple[Stored, str]] = {}
        self._chosen: list[tuple[Stored, Tensor, Tensor | None]] = []
        """Each with the tensor that it belongs to, as an optimizer's state does to its parameter."""
        self._shardings = Shardings()
        self._wishes: list[_Wish] = []
        self._sharded: list[Example] = []
        """The DTensors to fill, also those of which this rank has nothing."""
        self._trainables: dict[tuple[int, type], Tensor] = {}

    def learn(self, module: Module) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._shardings.learn(module)

    def fill(self, stored: Stored, live: Tensor, path: str) -> None:
        """`live` must receive it."""
        if why := _why_unfit(stored, live):
            raise Mismatch(f"{path} {why}")
        if (rival := self._claim(stored, live, path)) is not None:
            raise Mismatch(f"{path} and {rival} are one tensor here, but two in the checkpoint")
        if type(live) is not Tensor and is_dtensor(live):
            self._sharded.append(Example(stored.name, live, stored))

    def provide(
        self,
        stored: Stored,
        live: Tensor | None = None,
        device: torch.device | None = None,
        context: Context = LENIENT,
    ) -> Callable[[], Tensor]:
        """`live` if that is worthwhile, or else a new tensor, on `device` and with the saved strides."""
        wish = _Wish(stored, live, device, context)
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

    def place(self) -> list[ReadRequest]:
        """Allocates what is missing, now that the whole state is known to fit."""
        for wish in self._wishes:
            if wish.live is not None and self._reuse(wish):
                wish.result = wish.live
        live_count = len(self._chosen)
        if unmet := [wish for wish in self._wishes if wish.result is None]:
            self._allocate(unmet)
        wants = []
        may_be_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
        for index, (stored, tensor, owner) in enumerate(self._chosen):
            if (memory := tensor if type(tensor) is Tensor else _memory_of(tensor).detach()).numel():
                sharding = self._sharding_of(stored, tensor, owner) if may_be_sharded else None
                wants.append(ReadRequest(stored, memory, sharding, index < live_count))
        return wants

    def _sharding_of(self, stored: Stored, tensor: Tensor, owner: Tensor | None) -> Sharding | None:
        if owner is not None and _is_ordinary(owner) and not is_dtensor(tensor):
            tensor = owner if owner.shape == tensor.shape else tensor
        try:
            return self._shardings.of(tensor)
        except Unsupported as error:
            raise Mismatch(f"{stored.name} cannot be restored: {error}") from None

    @torch.inference_mode(False)  # Training could not write to tensors made in that mode.
    def _allocate(self, wishes: list[_Wish]) -> None:
        """Whatever was tied to a tensor that has its memory already shares that."""
        wanted = {id(wish.stored) for wish in wishes}
        known = {(id(s), tensor.device): tensor.detach() for s, tensor, _ in self._chosen if id(s) in wanted}
        examples = self._examples() if any(w.context.in_object and w.live is None for w in wishes) else None
        for wish in wishes:
            stored, device = wish.stored, wish.device or self._device_for(wish.stored, wish.live)
            if (tensor := known.get(key := (id(stored), device))) is None:
                tensor = known[key] = self._new_tensor(wish, device, examples)
                self._chosen.append((stored, tensor, wish.context.like))
            wish.result = tensor

    def _examples(self) -> Examples | None:
        if "torch.distributed.tensor" not in sys.modules:
            return None
        found = self._sharded + [
            Example(w.stored.name, w.live, w.stored) for w in self._wishes if is_dtensor(w.live)
        ]
        found += [example for path, holder in self.holders for example in examples_in(holder, path)]
        return Examples(found, self._shardings) if found else None

    def _new_tensor(self, wish: _Wish, device: torch.device, examples: Examples | None) -> Tensor:
        stored, live, like = wish.stored, wish.live, wish.context.like
        is_row_major = like is None or (type(like) is Parameter and is_dense(like) and like.is_contiguous())
        if is_row_major and stored.strides == () and live is None and not examples:
            return _empty(stored, device, ())  # The usual case, which needs none of the choices below.
        if like is None or (live is not None and is_dtensor(live) and live.shape == stored.shape):
            like = live
        dtensor = None
        if like is None:
            dtensor = examples.new_dtensor(stored) if examples and wish.context.in_object else None
        elif is_dtensor(like) and (like.shape == stored.shape or stored.sharding):
            placements = json.loads(stored.sharding)[2] if stored.sharding else ()
            dtensor = dtensor_like(like, stored.shape, stored.dtype, placements)
        follows = self._follows_example(wish)
        if dtensor is not None:
            return dtensor if follows else with_saved_strides(dtensor, stored.strides or ())
        return _empty(stored, device, _strides_like(like, stored.shape) if follows else stored.strides or ())

    def _reuse(self, wish: _Wish) -> bool:
        stored, live = wish.stored, wish.live
        if live is None or _why_unfit(stored, live):
            return False
        is_claimed = view_key(_memory_of(live)) in self._claims
        is_needed = is_claimed or is_trainable(live)
        if not is_needed and (
            stored.size < _WORTH_REUSING or self._has_other_strides(wish, _memory_of(live))
        ):
            return False
        return self._claim(stored, live, "", wish.context.like) is None

    def _has_other_strides(self, wish: _Wish, memory: Tensor) -> bool:
        """One with gaps is part of a larger tensor, and is filled where it lies."""
        if self._follows_example(wish) or not are_dense_strides(memory.shape, memory.stride()):
            return False
        return memory.stride() != strides_for(memory.shape, wish.stored.strides or ())

    def _follows_example(self, wish: _Wish) -> bool:
        """Whether the tensor takes the memory format of its parameter or live tensor, not the saved one."""
        saved, parameter = wish.stored.strides, wish.context.like
        if saved is None or parameter is None or not _is_ordinary(memory := _memory_of(parameter)):
            return saved is None
        if parameter.shape != wish.stored.shape or (not saved and memory.is_contiguous()):
            return False
        # State that was laid out as its parameter stays so, also if the model has changed its format since.
        claim = self._claims.get(view_key(memory))
        return wish.context.is_fused or (claim is not None and claim[0].strides == saved)

    def _claim(self, stored: Stored, live: Tensor, path: str, owner: Tensor | None = None) -> str | None:
        """Returns the path of whatever else is to be read into that memory."""
        if not (memory := _memory_of(live)).numel():
            return None
        claim = stored, path
        rival, rival_path = first = self._claims.setdefault(view_key(memory), claim)
        if first is claim:
            self._chosen.append((stored, live, owner))
        return None if rival is stored else rival_path

    def _device_for(self, stored: Stored, live: Tensor | None) -> torch.device:
        if live is not None and not live.is_meta:
            return live.device
        return _HOST if stored.on_host or self._on_host else gpu.accelerators.default_device()


def _empty(stored: Stored, device: torch.device, strides: tuple[int, ...]) -> Tensor:
    if strides:
        strides = strides_for(stored.shape, strides)
        tensor = torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=device)
    else:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
    if stored.size >= _HUGE_PAGE and tensor.is_cpu:
        advise_huge_pages(tensor.data_ptr(), tensor.nbytes)  # Page faults cost more than the copy.
    return tensor


def _strides_like(like: Tensor | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Dense strides in the memory format of `like`. Empty for row-major."""
    if like is None or not _is_ordinary(like) or like.shape != shape:
        return ()
    if like.ndim < 3 and like.is_contiguous():
        return ()
    return torch.empty_like(like.as_subclass(Tensor), device="meta").stride()
