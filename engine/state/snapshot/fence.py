"""Lets a lazy snapshot run beside training, up to the next optimizer step."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from itertools import filterfalse, repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, strided
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tierctl.engine.state.flatten.tree import parameters_of
from tierctl.engine.state.shards.spec import is_dtensor, local_of
from tierctl.engine.state.snapshot.samples import Samples
from tierctl.engine.state.snapshot.tensor_copy import Mask, Numbers
from tierctl.errors import SaveFailed
from tierctl.tiers.util.threads import spawn

# A write shows in a version counter only when it ends. So the look at the counters waits for the
# fence, or this long after the copy, by when a write that overlapped the copy is over.
_GRACE = 1.0

# These write nothing themselves, and call the step of the optimizer inside.
_MERE_WRAPPERS = frozenset({"AcceleratedOptimizer"})

_PLAIN = (Tensor, Parameter)

# Offloaders call the first; `share_memory_` and sending a tensor to another process call one of the others.
_FREEING = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")

_standing: set["Fence"] = set()


def innermost(optimizer: Any) -> Optimizer:
    """Wrappers such as Accelerate's hand each step, and so the hooks, to the optimizer inside."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer  # type: ignore[no-any-return]


def _step_meets_fence(optimizer: Any) -> bool:
    """Whether torch's hooks run before anything in its step can write."""
    kind, patch = type(optimizer), vars(optimizer).get("step")
    if patch is not None and not (
        getattr(patch, "_wrapped_by_lr_sched", False) and getattr(patch, "__wrapped__", None) is kind.step
    ):
        return False
    if kind.__name__ in _MERE_WRAPPERS:
        return _step_meets_fence(optimizer.optimizer)
    return bool(getattr(kind.step, "hooked", False))


def fenced(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Those whose step waits at a fence before it writes, without their wrappers."""
    return [innermost(optimizer) for optimizer in optimizers if _step_meets_fence(optimizer)]


def written_by_steps(
    optimizers: Sequence[Optimizer], addresses: Numbers, sizes: Numbers
) -> tuple[Mask, dict[int, Any]]:
    """Which of the given stretches of memory are these optimizers' trained parameters and state; and the
    DTensors among those, by their address.

    A frozen parameter is not the optimizer's to change: it may be a teacher's, averaged by hand.
    """
    owned: list[Any] = []
    for optimizer in optimizers:
        owned += [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        for state in optimizer.state.values():
            owned += state.values() if isinstance(state, dict) else ()
    plain = [value for value in owned if type(value) in _PLAIN]
    dtensors = {}
    for dtensor in filter(is_dtensor, owned if len(plain) < len(owned) else ()):
        if type(local := local_of(dtensor)) in _PLAIN and local.layout is strided:
            plain.append(local)
            dtensors[local.data_ptr()] = dtensor
    plain = [tensor for tensor in filterfalse(Tensor.is_inference, plain) if tensor.layout is strided]
    extents = dict(zip(map(Tensor.data_ptr, plain), map(attrgetter("nbytes"), plain), strict=True))
    found = np.fromiter(map(extents.get, addresses.tolist(), repeat(-1)), np.int64, len(addresses))
    return found >= sizes, dtensors


def guard_storages(storages: Iterable[UntypedStorage]) -> None:
    """Have the methods that free a storage's memory wait at the fences first, from now on.

    torch keeps one Python object for a storage as long as that lives, and with it these attributes.
    """
    for storage in storages:
        if "resize_" not in (attributes := storage.__dict__):
            reference = weakref.ref(storage)
            attributes.update({name: functools.partial(_after_fences, reference, name) for name in _FREEING})


def _after_fences(reference: Callable[[], Any], method: str, *arguments: Any, **keywords: Any) -> Any:
    storage = reference()
    _wait_at_fences()
    return getattr(type(storage), method)(storage, *arguments, **keywords)


class Watch:
    """Notices writes to contiguous tensors: by their addresses, version counters and sampled values."""

    def __init__(
        self,
        tensors: list[Tensor],
        addresses: Numbers,
        sizes: Numbers,
        on_host: Mask,
        dtensors: dict[int, Any],
    ) -> None:
        """`dtensors` are the live ones, by address. Each has a version counter, and so has its local tensor;
        neither is that of the local tensor in a state dict."""
        self.storages = list(map(Tensor.untyped_storage, tensors))
        """A tensor would not keep its memory alive if it were given other `.data`, as offloading does."""
        guard_storages(self.storages)
        self._addresses = list(map(UntypedStorage.data_ptr, self.storages))
        self._versioned, self._numbers = list(tensors), list(range(len(tensors)))
        for number, address in enumerate(addresses.tolist() if dtensors else ()):
            if address and (dtensor := dtensors.get(address)) is not None:
                aliases = [alias for alias in (dtensor, local_of(dtensor)) if not alias.is_inference()]
                self._versioned += aliases
                self._numbers += [number] * len(aliases)
        self._versions = [tensor._version for tensor in self._versioned]
        self._samples = Samples(tensors, addresses, sizes, on_host)

    def first_change(self, synchronize: Callable[[], None]) -> tuple[int, str] | None:
        """The number of a tensor, and what was done to it. `synchronize` waits for the devices."""
        for number, (storage, address) in enumerate(zip(self.storages, self._addresses, strict=True)):
            if storage.data_ptr() != address:
                return number, "moved"
        for number, tensor, version in zip(self._numbers, self._versioned, self._versions, strict=True):
            if tensor._version != version:
                return number, "written to"
        changed = self._samples.first_changed(synchronize)
        return None if changed is None else (changed, "written to")


class Fence:
    """Holds up every optimizer's step while tensors are being copied, and notices other writes to them."""

    def __init__(self, watch: Watch, path_of: Callable[[int], str], synchronize: Callable[[], None]) -> None:
        """To be made before the copy starts. `path_of` names a tensor by its number in the watch."""
        self.waited = 0.0
        """For how many seconds it held up training."""
        self.is_torn = False
        """Whether a tensor was changed too soon."""
        self._look: Callable[[], tuple[int, str] | None] | None = lambda: watch.first_change(synchronize)
        self._path_of = path_of
        self._lock = threading.RLock()
        self._passed = threading.Event()
        self._finish: Callable[[], None] | None = None
        self._released: threading.Event | None = None
        self._failure: Exception | None = None

    def arm(self, finish: Callable[[], None]) -> None:
        """`finish` waits for the copy."""
        self._finish = finish
        _hook_optimizers()
        _standing.add(self)

    def keep_until(self, released: threading.Event) -> None:
        """Stay up after the copy, for a thread that may have to read the tensors again."""
        self._released = released

    def wait(self) -> None:
        """Afterwards the state is free to change. A failure is the checkpoint's, kept for `verdict`."""
        began = time.monotonic()
        self._wait_for_readers()
        with self._lock:
            if not self._passed.is_set():
                self._look_for_writes()
                self.waited = time.monotonic() - began
                self._look = self._finish = None
                self._passed.set()

    def is_copied_within(self, timeout: float) -> bool:
        """Waits for the copy, for at most that many seconds. The fence stays up."""
        return self._finish is None or bool(wait([spawn(self._wait_for_readers)], timeout).done)

    def check(self) -> None:
        """Waits for the copy, and raises if it has failed or is torn so far. The fence stays up."""
        self._wait_for_copy()
        self._look_for_writes()
        if self._failure:
            raise self._failure

    def verdict(self) -> None:
        """For the thread that seals: raises unless the copy is whole and of one moment."""
        self.check()  # A write may be undone again by the time of the next step.
        self._passed.wait(_GRACE)
        self.remove()
        if self._failure:
            raise self._failure

    def remove(self) -> None:
        """Wait, and let the optimizers forget this fence."""
        self.wait()
        _standing.discard(self)

    def _wait_for_readers(self) -> None:
        self._wait_for_copy()
        if self._released:
            self._released.wait()  # Each wait of the thread that sets it has a timeout.

    def _wait_for_copy(self) -> None:
        with self._keeping_failure():
            if finish := self._finish:
                finish()

    def _look_for_writes(self) -> None:
        with self._lock, self._keeping_failure():
            if not self._failure and self._look and (change := self._look()):
                self.is_torn = True
                raise SaveFailed(
                    f"{self._path_of(change[0])} was {change[1]} while its lazy snapshot was open, so this "
                    "job's later saves are eager; call ckpt.fence() before changing parameters outside an "
                    "optimizer step"
                )

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Made anew, since the traceback would keep the state's memory alive.
            self._failure = self._failure or SaveFailed(str(error))


@functools.cache
def _hook_optimizers() -> None:
    """One lasting hook for all optimizers.

    It runs before their own hooks, which may write, and it also stops an optimizer that shares
    parameters with a saved one, whose fused kernels no version counter would show.
    """
    register_optimizer_step_pre_hook(torch.compiler.disable(_wait_at_fences))
    os.register_at_fork(after_in_child=_standing.clear)


def _wait_at_fences(*_: object) -> None:
    for fence in _standing.copy():
        fence.remove()
