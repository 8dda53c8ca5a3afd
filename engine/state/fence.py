"""Lets a lazy snapshot run beside training, up to the next optimizer step."""

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np
import torch
from torch import Tensor, strided
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tierctl.engine.state.placement import Mask, Numbers
from tierctl.engine.state.sharding import is_dtensor, local_of
from tierctl.engine.state.tree import parameters_of
from tierctl.errors import SaveFailed
from tierctl.tiers.threads import spawn

# A write shows in a version counter only when it ends. So the look at the counters waits for the
# fence, or this long after the copy, by when a write that overlapped the copy is over.
_GRACE = 1.0

# These write nothing themselves, and call the step of the optimizer inside.
_MERE_WRAPPERS = frozenset({"AcceleratedOptimizer"})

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


def changes_only_in_step(optimizers: Sequence[Optimizer], addresses: Numbers, sizes: Numbers) -> Mask:
    """Which of the given stretches of memory are these optimizers' trained parameters and state.

    A frozen parameter is not the optimizer's to change: it may be a teacher's, averaged by hand.
    """
    owned: list[Any] = []
    for optimizer in map(innermost, filter(_step_meets_fence, optimizers)):
        owned += [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        for state in optimizer.state.values():
            owned += state.values() if isinstance(state, dict) else ()
    extents = {
        tensor.data_ptr(): tensor.nbytes
        for tensor in (
            local_of(value) if type(value) not in (Tensor, Parameter) and is_dtensor(value) else value
            for value in owned
        )
        if type(tensor) in (Tensor, Parameter) and tensor.layout is strided and not tensor.is_inference()
    }
    return np.array([extents.get(address, -1) for address in addresses.tolist()], np.int64) >= sizes


class Fence:
    """Holds up every optimizer's step while tensors are being copied, and notices other writes to them."""

    def __init__(self, watched: Sequence[Tensor], path_of: Callable[[int], str]) -> None:
        """To be made before the copy starts. `path_of` names a tensor by its index in `watched`."""
        self.waited = 0.0
        """For how many seconds it held up training."""
        self._watched = watched
        self._versions = [tensor._version for tensor in watched]
        self.storages = list(map(Tensor.untyped_storage, watched))
        """A tensor would not keep its memory alive if it were given other `.data`, as offloading does."""
        self._addresses = [storage.data_ptr() for storage in self.storages]
        self._path_of = path_of
        self._lock = threading.RLock()
        self._passed = threading.Event()
        self._finish: Callable[[], None] | None = None
        self._failure: Exception | None = None

    def arm(self, finish: Callable[[], None]) -> None:
        """`finish` waits for the copy."""
        self._finish = finish
        _hook_optimizers()
        _standing.add(self)

    def wait(self) -> None:
        """Afterwards the state is free to change. A failure is the checkpoint's, kept for `verdict`."""
        began = time.monotonic()
        self._wait_for_copy()
        with self._lock:
            if not self._passed.is_set():
                self.waited = time.monotonic() - began
                self._failure = self._failure or self._stray_write()
                self._watched, self.storages, self._finish = (), [], None
                self._passed.set()

    def is_copied_within(self, timeout: float) -> bool:
        """Waits for the copy, for at most that many seconds. The fence stays up."""
        return self._finish is None or bool(wait([spawn(self._wait_for_copy)], timeout).done)

    def verdict(self) -> None:
        """For the thread that seals: raises unless the copy is whole and of one moment."""
        self._wait_for_copy()
        self._passed.wait(_GRACE)
        self.remove()
        if self._failure:
            raise self._failure

    def remove(self) -> None:
        """Wait, and let the optimizers forget this fence."""
        self.wait()
        _standing.discard(self)

    def _wait_for_copy(self) -> None:
        try:
            if finish := self._finish:
                finish()
        except Exception as error:
            # Made anew, since the traceback would keep the state's memory alive.
            self._failure = self._failure or SaveFailed(str(error))

    def _stray_write(self) -> SaveFailed | None:
        for index, tensor in enumerate(self._watched):
            is_moved = self.storages[index].data_ptr() != self._addresses[index]
            if is_moved or tensor._version != self._versions[index]:
                return SaveFailed(
                    f"{self._path_of(index)} was {'moved' if is_moved else 'written to'} while its lazy "
                    "snapshot was open; call ckpt.fence() before changing parameters outside an optimizer "
                    "step, or save eagerly"
                )
        return None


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
