"""Chooses the memory into which each saved tensor is read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import Parameter

from tierctl._native import advise_huge_pages
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten.tree import have_same_bytes, is_dense, is_trainable, view_key
from tierctl.engine.state.flatten.wrappers import without_wrappers
from tierctl.engine.state.restore.context import Context
from tierctl.engine.state.restore.requests import (
    ReadRequest,
    is_ordinary,
    overlap_request,
    why_unfit,
    why_unwritable,
)
from tierctl.engine.state.shards.boxes import Box
from tierctl.engine.state.shards.local import local_tensor
from tierctl.engine.state.shards.new_dtensors import NewDTensors, with_saved_strides
from tierctl.engine.state.shards.process_group import is_distributed
from tierctl.engine.state.shards.spec import Sharding, ShardingResolver
from tierctl.engine.state.shards.strides import strides_for
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.errors import Mismatch, Unsupported
from tierctl.tiers.format.record import are_dense_strides

# An object's state dict may have tensors that it shares with others. Below this size, filling one in place is
# not worth that risk, and the object gets a new tensor through `load_state_dict`.
_MIN_REUSED_BYTES = 1 << 20
_HOST = torch.device("cpu")
_HUGE_PAGE = 2 << 20


class HostState(dict[Any, Any]):
    """A state whose new tensors are created in host memory, whatever device they were saved from."""


@dataclass(slots=True)
class _Pending:
    """A saved tensor that will be read into `live` or into a new tensor. `Targets.place` sets `result`."""

    stored: StoredTensor
    live: Tensor | None
    device: torch.device | None
    context: Context
    result: Tensor | None = None


class Targets:
    """Collects the destination of each saved tensor during matching. `place` then allocates the new ones."""

    def __init__(self, *, on_host: bool) -> None:
        self._resolver = ShardingResolver()
        self._dtensors = NewDTensors(self._resolver, without_wrappers)
        self.holders = self._dtensors.holders
        """The state's modules and objects by path. New tensors may be sharded like their parameters."""
        self.taken: set[str] = set()
        """The names of the saved tensors that have a destination on this rank, even an empty one."""
        self._on_host = on_host
        self._regions: list[tuple[ReadRequest, str]] = []
        """The reads into live Shards and resized tensors, with their paths."""
        self._doubles: list[tuple[Tensor, Tensor, str]] = []
        """For each region whose memory another saved tensor fills: that memory, a copy, and an error."""
        self._claims: dict[object, tuple[StoredTensor, str]] = {}
        """For the memory of each live tensor that will be filled, the saved tensor and its path."""
        self._claimed_addresses: set[int] = set()
        self._chosen: list[tuple[StoredTensor, Tensor, Tensor | None]] = []
        """Each saved tensor, its destination, and the parameter whose optimizer state it is, if any."""
        self._pending: list[_Pending] = []
        self._resized: list[tuple[StoredTensor, _Pending, Tensor | float]] = []
        """For each new tensor of another shape: the saved tensor, the new one, and its value outside that."""
        self._live: list[ReadRequest] = []
        self._trainables: dict[tuple[int, type], Tensor] = {}

    def add_module(self, module: Module) -> None:
        """Registers the tensors that DDP replicates in `module`, so that only one rank reads each."""
        if is_distributed():
            self._resolver.add_module(module)

    def fill(self, stored: StoredTensor, live: Tensor, path: str) -> None:
        """Registers that `live` must receive `stored`. Raises `Mismatch` if it cannot."""
        if why := why_unfit(stored, live):
            raise Mismatch(f"{path} {why}")
        self.taken.add(stored.name)
        if (other := self._claim(stored, live, path)) is not None:
            raise Mismatch(f"{path} and {other} are one tensor here, but two in the checkpoint")
        self._dtensors.add(stored, live)

    def fill_overlap(self, stored: StoredTensor, live: Tensor, path: str) -> None:
        """Like `fill`, for a tensor of another shape. Its other elements keep their values."""
        if why := why_unfit(stored, live, is_resized=True):
            raise Mismatch(f"{path} {why}")
        self.taken.add(stored.name)
        request = overlap_request(stored, live, self._sharding_of(stored, live, None), is_live=True)
        if request.box.volume:
            self._regions.append((request, path))

    def fill_regions(
        self, stored: StoredTensor, regions: list[tuple[Box, Tensor]], path: str, *, is_resized: bool = False
    ) -> None:
        """Registers that each tensor must receive its box of `stored`."""
        self.taken.add(stored.name)
        for box, view in regions:
            if why := why_unwritable(view):
                raise Mismatch(f"{path} {why}")
            if box.volume:
                sharding = None if box.size == stored.shape else Sharding.of_region(stored.shape, box)
                self._regions.append((ReadRequest(stored, view, sharding, True, is_resized), path))

    def provide(
        self, stored: StoredTensor, live: Tensor | None, device: torch.device | None, context: Context
    ) -> Callable[[], Tensor]:
        """Registers a saved tensor, and returns a function that gives its destination after `place`.

        The destination is `live` if that is worthwhile, or else a new tensor on `device` with the saved
        strides.
        """
        pending = _Pending(stored, live, device, context)
        self._pending.append(pending)
        self._dtensors.add(stored, live)
        self.taken.add(stored.name)
        return lambda: pending.result  # type: ignore[return-value]

    def provide_resized(
        self, stored: StoredTensor, shape: tuple[int, ...], neutral: Tensor | float, context: Context
    ) -> Callable[[], Tensor]:
        """Like `provide`, for a new tensor of another shape. Outside the overlap, it is `neutral`."""
        resized = stored._replace(shape=shape, size=math.prod(shape) * stored.dtype.itemsize, strides=None)
        pending = _Pending(resized, None, context.device, context)
        self._resized.append((stored, pending, neutral))
        self.taken.add(stored.name)
        return lambda: pending.result  # type: ignore[return-value]

    def as_trainable(self, tensor: Tensor, kind: Any, *, requires_grad: bool) -> Tensor:
        """Returns `tensor` as a `kind`, which is Parameter or Tensor.

        Tied tensors become one object, since an optimizer would otherwise step them twice.
        """
        if is_trainable(tensor):
            return tensor
        key = id(tensor), kind
        if key not in self._trainables:
            alias = Parameter(tensor, requires_grad=False) if kind is Parameter else tensor.detach()
            self._trainables[key] = alias.requires_grad_(requires_grad)
        return self._trainables[key]

    def place(self) -> list[ReadRequest]:
        """Allocates the new tensors and returns all the reads.

        Call it once the whole state is known to fit.
        """
        for pending in self._pending:
            if pending.live is not None and self._reuse(pending):
                pending.result = pending.live
        live_count = len(self._chosen)
        if unplaced := [pending for pending in self._pending if pending.result is None]:
            self._allocate(unplaced)
        requests = []
        may_be_sharded = is_distributed()
        for index, (stored, tensor, owner) in enumerate(self._chosen):
            if (memory := tensor if type(tensor) is Tensor else local_tensor(tensor).detach()).numel():
                sharding = self._sharding_of(stored, tensor, owner) if may_be_sharded else None
                requests.append(ReadRequest(stored, memory, sharding, index < live_count))
        self._live = [request for request in requests if request.is_live]
        return requests + self._region_requests() + self._resized_requests()

    def live_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """After `place`: yields the live tensors that are filled whole or resized, by their saved names."""
        resized = (request for request, _ in self._regions if request.is_resized)
        return ((request.stored.name, request.tensor) for request in (*self._live, *resized))

    def require_equal_doubles(self) -> None:
        """After the reads: raises if Shards that share memory have received different values."""
        for live, double, message in self._doubles:
            if not have_same_bytes(live, double):
                raise Mismatch(message)

    def _region_requests(self) -> list[ReadRequest]:
        """Returns the reads into Shards. A save does not tie those, so two may rightly share memory."""
        requests, filled = [], {key: (stored, None, path) for key, (stored, path) in self._claims.items()}
        for request, path in self._regions:
            claim: Any = request.stored, request.box, path
            first = filled.setdefault(view_key(request.tensor), claim)
            if first is claim:
                requests.append(request)
            elif first[0] is not request.stored or first[1] != request.box:
                double = torch.empty_like(request.tensor)
                message = f"{path} and {first[2]} are one tensor here, but differ in the checkpoint"
                self._doubles.append((request.tensor, double, message))
                requests.append(request._replace(tensor=double, is_live=False))
        return requests

    @torch.inference_mode(False)
    def _resized_requests(self) -> list[ReadRequest]:
        requests = []
        for stored, pending, neutral in self._resized:
            tensor = pending.result = self._new_tensor(pending, pending.device or _HOST)
            with torch.no_grad():
                local_tensor(tensor)[...] = local_tensor(neutral) if isinstance(neutral, Tensor) else neutral
            sharding = self._sharding_of(stored, tensor, pending.context.like)
            requests.append(overlap_request(stored, tensor, sharding, is_live=False))
        return [request for request in requests if request.box.volume]

    def _sharding_of(self, stored: StoredTensor, tensor: Tensor, owner: Tensor | None) -> Sharding | None:
        """Returns how a destination is distributed. Optimizer state follows a parameter of its shape."""
        try:
            if (sharding := self._resolver.of(tensor)) or owner is None:
                return sharding
            return self._resolver.of(owner) if is_ordinary(owner) and owner.shape == tensor.shape else None
        except Unsupported as error:
            raise Mismatch(f"{stored.name} cannot be restored: {error}") from None

    @torch.inference_mode(False)  # Training could not write to tensors that were created in inference mode.
    def _allocate(self, unplaced: list[_Pending]) -> None:
        """Creates new tensors. If a saved tensor already has a destination on the device, that is reused."""
        wanted = {id(pending.stored) for pending in unplaced}
        known = {(id(s), tensor.device): tensor.detach() for s, tensor, _ in self._chosen if id(s) in wanted}
        for pending in unplaced:
            stored = pending.stored
            device = pending.device or self._device_for(stored, pending.live)
            if (tensor := known.get(key := (id(stored), device))) is None:
                tensor = known[key] = self._new_tensor(pending, device)
                self._chosen.append((stored, tensor, pending.context.like))
            pending.result = tensor

    def _new_tensor(self, pending: _Pending, device: torch.device) -> Tensor:
        """Creates a tensor, sharded and strided like its parameter, its live value or the saved one."""
        stored, live, like, in_object = (
            pending.stored,
            pending.live,
            pending.context.like,
            pending.context.in_object,
        )
        is_row_major = like is None or (type(like) is Parameter and is_dense(like) and like.is_contiguous())
        if (
            is_row_major
            and stored.strides == ()
            and (type(live) is Tensor or (live is None and not in_object))
        ):
            return _empty_tensor(stored, device, ())  # A shortcut for the usual case.
        saved = stored.strides or ()
        is_like_live = self._takes_live_format(pending)
        sharded: Tensor | None = self._dtensors.create(stored, live, like, in_object=in_object)
        if sharded is not None:
            return sharded if is_like_live else with_saved_strides(sharded, saved)
        strides = _strides_like(live if like is None else like, stored.shape) if is_like_live else saved
        return _empty_tensor(stored, device, strides)

    def _reuse(self, pending: _Pending) -> bool:
        """Claims the live tensor as the destination, if it fits and is either needed or worth reusing."""
        stored, live = pending.stored, pending.live
        if live is None or self._is_small_and_unused(stored, live) or why_unfit(stored, live):
            return False
        memory = local_tensor(live)
        is_needed = view_key(memory) in self._claims or is_trainable(live)
        if not is_needed and (stored.size < _MIN_REUSED_BYTES or self._has_other_strides(pending, memory)):
            return False
        return self._claim(stored, live, "", pending.context.like) is None

    def _is_small_and_unused(self, stored: StoredTensor, live: Tensor) -> bool:
        """A shortcut of `_reuse` for most of an optimizer's tensors."""
        is_plain = type(live) is Tensor and live.layout is torch.strided and not live.requires_grad
        return is_plain and stored.size < _MIN_REUSED_BYTES and live.data_ptr() not in self._claimed_addresses

    def _has_other_strides(self, pending: _Pending, memory: Tensor) -> bool:
        """Whether the live tensor lacks the strides that the restored one should have.

        It is false for a tensor with gaps, which is a view of a larger tensor and must be filled in place.
        """
        if self._takes_live_format(pending) or not are_dense_strides(memory.shape, memory.stride()):
            return False
        return memory.stride() != strides_for(memory.shape, pending.stored.strides or ())

    def _takes_live_format(self, pending: _Pending) -> bool:
        """Whether a tensor gets the memory format of its parameter or live value, not the saved one."""
        saved, parameter = pending.stored.strides, pending.context.like
        if saved is None or parameter is None or not is_ordinary(memory := local_tensor(parameter)):
            return saved is None
        if parameter.shape != pending.stored.shape or (not saved and memory.is_contiguous()):
            return False
        # State that had its parameter's format keeps following it, even if the model's format has changed.
        claim = self._claims.get(view_key(memory))
        return pending.context.is_fused or (claim is not None and claim[0].strides == saved)

    def _claim(
        self, stored: StoredTensor, live: Tensor, path: str, owner: Tensor | None = None
    ) -> str | None:
        """Reserves the memory of `live` for `stored`.

        If another saved tensor has reserved that memory already, returns that tensor's path.
        """
        if not (memory := local_tensor(live)).numel():
            return None
        claim = stored, path
        other, other_path = first = self._claims.setdefault(view_key(memory), claim)
        if first is claim:
            self._claimed_addresses.add(memory.data_ptr())
            self._chosen.append((stored, live, owner))
        return None if other is stored else other_path

    def _device_for(self, stored: StoredTensor, live: Tensor | None) -> torch.device:
        if live is not None and not live.is_meta:
            return live.device
        return _HOST if stored.on_host or self._on_host else gpu.accelerators.default_device()


def _empty_tensor(stored: StoredTensor, device: torch.device, strides: tuple[int, ...]) -> Tensor:
    """Allocates an ordinary tensor for `stored`. Empty `strides` mean row-major."""
    if strides:
        strides = strides_for(stored.shape, strides)
        tensor = torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=device)
    else:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device=device)
    if stored.size >= _HUGE_PAGE and tensor.is_cpu:
        advise_huge_pages(tensor.data_ptr(), tensor.nbytes)  # Page faults cost more than the copy.
    return tensor


def _strides_like(like: Tensor | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns dense strides in the memory format of `like`, or an empty tuple for row-major."""
    if like is None or not is_ordinary(like) or like.shape != shape:
        return ()
    if like.ndim < 3 and like.is_contiguous():
        return ()
    return torch.empty_like(like.as_subclass(Tensor), device="meta").stride()
