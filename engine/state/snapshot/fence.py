"""Makes optimizer steps wait until a lazy snapshot has copied the tensors that they would overwrite."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, strided
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tierctl.engine.state.flatten.tree import parameters_of
from tierctl.engine.state.shards.local import inner_tensors, is_wrapper, local_tensor
from tierctl.engine.state.snapshot.copy_plan import Mask, Numbers
from tierctl.errors import SaveFailed
from tierctl.tiers.util.threads import spawn

# A version counter changes only when a write ends. So the last check of the counters happens at the fence, or
# this many seconds after the copy, when any write that overlapped the copy has ended.
_GRACE = 1.0

# Optimizers that write nothing themselves, and only call the step of the optimizer inside.
_FORWARDING_WRAPPERS = frozenset({"AcceleratedOptimizer"})

_PLAIN = (Tensor, Parameter)

# The methods that free a storage's memory. Offloaders call the first. `share_memory_`, and sending a tensor
# to another process, call one of the others.
_FREEING = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")

_active: set["Fence"] = set()


def innermost(optimizer: Any) -> Optimizer:
    """Unwraps an optimizer from wrappers such as Accelerate's. Only the inner optimizer runs the hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer  # type: ignore[no-any-return]


def _runs_step_hooks(optimizer: Any) -> bool:
    """Whether torch's pre-step hooks run before anything in the optimizer's step can write."""
    kind, patch = type(optimizer), vars(optimizer).get("step")
    is_by_scheduler = getattr(patch, "_wrapped_by_lr_sched", False)
    if patch is not None and not (is_by_scheduler and getattr(patch, "__wrapped__", None) is kind.step):
        return False
    if kind.__name__ in _FORWARDING_WRAPPERS:
        return _runs_step_hooks(optimizer.optimizer)
    return bool(getattr(kind.step, "hooked", False))


def fenced(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Returns the optimizers whose step waits at a fence before it writes, without their wrappers."""
    return [innermost(optimizer) for optimizer in optimizers if _runs_step_hooks(optimizer)]


def written_by_steps(
    optimizers: Sequence[Optimizer], others: Iterable[Tensor], addresses: Numbers, sizes: Numbers
) -> tuple[Mask, dict[int, Any]]:
    """Finds the memory ranges within the optimizers' trainable parameters or state, or within `others`.

    Returns a mask over the ranges, and the subclasses around them by address. Frozen parameters are excluded,
    since other code may write to them, as it does to a teacher's averaged weights. So are quantized
    parameters, whose scales a forward pass may update.
    """
    owned: list[Any] = list(others)
    for optimizer in optimizers:
        owned += [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        for state in optimizer.state.values():
            owned += state.values() if isinstance(state, dict) else ()
    plain = [value for value in owned if type(value) in _PLAIN]
    wrappers = {}
    for outer in owned if len(plain) < len(owned) else ():
        if not (isinstance(outer, Tensor) and is_wrapper(outer)):
            continue
        for inner in [local_tensor(outer)] if outer.requires_grad else inner_tensors(outer):
            if type(inner) in _PLAIN and inner.layout is strided:
                plain.append(inner)
                wrappers[inner.data_ptr()] = outer
    plain = [t for t in filterfalse(Tensor.is_inference, plain) if t.layout is strided and t.is_contiguous()]
    starts = np.array([0, *map(Tensor.data_ptr, plain)], np.int64)
    order = np.argsort(starts, kind="stable")
    lengths = np.array([0, *map(attrgetter("nbytes"), plain)], np.int64)
    ends = np.maximum.accumulate((starts + lengths)[order])
    return addresses + sizes <= ends[np.searchsorted(starts[order], addresses, side="right") - 1], wrappers


def guard_storages(storages: Iterable[UntypedStorage]) -> None:
    """Patches each storage so that the methods that free its memory first wait at the active fences.

    The patch is permanent, since torch keeps one Python object for the whole life of a storage.
    """
    for storage in storages:
        if "resize_" not in (attributes := storage.__dict__):
            reference = weakref.ref(storage)
            attributes.update({name: functools.partial(_after_fences, reference, name) for name in _FREEING})


def _after_fences(reference: Callable[[], Any], method: str, *arguments: Any, **keywords: Any) -> Any:
    storage = reference()
    _wait_at_fences()
    return getattr(type(storage), method)(storage, *arguments, **keywords)


class Fence:
    """Blocks every optimizer's step while a lazy snapshot is being copied, and checks for other writes.

    A detected write fails the save, since the snapshot may be inconsistent.
    """

    def __init__(self, find_change: Callable[[], str | None], wait_for_copy: Callable[[], None]) -> None:
        """Installs the fence. `find_change` describes a tensor that has changed, like "w was moved"."""
        self.waited = 0.0
        """How many seconds training was blocked."""
        self.is_torn = False
        """Whether a tensor changed while the snapshot was open, which makes the copy inconsistent."""
        self._find_change: Callable[[], str | None] | None = find_change
        self._finish: Callable[[], None] | None = wait_for_copy
        self._lock = threading.RLock()
        self._passed = threading.Event()
        self._released: threading.Event | None = None
        self._failure: Exception | None = None
        _hook_optimizers()
        _active.add(self)

    def keep_until(self, released: threading.Event) -> None:
        """Keeps blocking after the copy until `released` is set, so that the tensors can be read again."""
        self._released = released

    def wait(self) -> None:
        """Blocks until the state may change.

        A failed copy fails only the checkpoint, so this method does not raise. `check` and `validate` do.
        """
        began = time.monotonic()
        self._wait_for_readers()
        with self._lock:
            if not self._passed.is_set():
                self._check_for_writes()
                self.waited = time.monotonic() - began
                self._find_change = self._finish = None  # They reference the state's tensors.
                self._passed.set()

    def is_copied_within(self, timeout: float) -> bool:
        """Waits for the copy for at most `timeout` seconds. The fence stays in place."""
        return self._finish is None or bool(wait([spawn(self._wait_for_readers)], timeout).done)

    def check(self) -> None:
        """Waits for the copy, and raises if it has failed or is torn so far. The fence stays in place."""
        self._wait_for_copy()
        self._check_for_writes()
        if self._failure:
            raise self._failure

    def validate(self) -> None:
        """Removes the fence, and raises unless the copy is complete and consistent.

        The commit thread calls it.
        """
        self.check()  # Check now as well: a write may have been undone by the next step.
        self._passed.wait(_GRACE)
        self.remove()
        if self._failure:
            raise self._failure

    def remove(self) -> None:
        """Waits until the state may change, and then deactivates this fence."""
        self.wait()
        _active.discard(self)

    def _wait_for_readers(self) -> None:
        self._wait_for_copy()
        if self._released:
            self._released.wait()  # This ends, since the thread that sets it waits only with timeouts.

    def _wait_for_copy(self) -> None:
        with self._recording_failure():
            if finish := self._finish:
                finish()

    def _check_for_writes(self) -> None:
        with self._lock, self._recording_failure():
            if not self._failure and self._find_change and (change := self._find_change()):
                self.is_torn = True
                raise SaveFailed(
                    f"{change} while its lazy snapshot was open, so this job's later saves are eager; call "
                    "ckpt.fence() before changing parameters outside an optimizer step"
                )

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Store a new exception, since this one's traceback would keep the state's memory alive.
            self._failure = self._failure or SaveFailed(str(error))


@functools.cache
def _hook_optimizers() -> None:
    """Registers one permanent hook for all optimizers.

    It runs before their own hooks, which may write. It also blocks an unsaved optimizer that shares
    parameters with a saved one, whose fused kernels would change no version counter.
    """
    register_optimizer_step_pre_hook(torch.compiler.disable(_wait_at_fences))
    os.register_at_fork(after_in_child=_active.clear)


def _wait_at_fences(*_: object) -> None:
    for fence in _active.copy():
        fence.remove()
