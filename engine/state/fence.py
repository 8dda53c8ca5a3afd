"""Lets a lazy snapshot run beside training, up to the next optimizer step."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from tierctl.engine.state.placement import Mask, Numbers
from tierctl.engine.state.tree import is_dense, parameters_of
from tierctl.errors import SaveFailed

# A write shows in a version counter only when it ends. So the look at the counters waits for the
# fence, or this long after the copy, by when a write that overlapped the copy is over.
_GRACE = 1.0


def innermost(optimizer: Any) -> Optimizer:
    """Wrappers such as Accelerate's hand each step, and so the hooks, to the optimizer inside."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer  # type: ignore[no-any-return]


def changes_only_in_step(optimizers: Sequence[Optimizer], addresses: Numbers, sizes: Numbers) -> Mask:
    """Which of the given stretches of memory are these optimizers' parameters and state."""
    tensors: list[Any] = []
    for optimizer in map(innermost, optimizers):
        if hasattr(optimizer, "_optimizer_step_pre_hooks"):
            tensors += parameters_of(optimizer)
            tensors += [
                v for state in optimizer.state.values() if isinstance(state, dict) for v in state.values()
            ]
    extents = {
        t.data_ptr(): t.nbytes
        for t in tensors
        if isinstance(t, Tensor) and is_dense(t) and not t.is_inference()
    }
    return np.array([extents.get(address, -1) for address in addresses.tolist()], np.int64) >= sizes


class Fence:
    """Watches the tensors that are still being copied."""

    def __init__(
        self, optimizers: Sequence[Optimizer], watched: Mapping[int, Tensor], paths: Sequence[str]
    ) -> None:
        self._optimizers = [o for o in map(innermost, optimizers) if hasattr(o, "_optimizer_step_pre_hooks")]
        self._watched = watched
        self._versions = [tensor._version for tensor in watched.values()]
        self._paths = paths
        self._lock = threading.RLock()
        self._passed = threading.Event()
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._finish: Callable[[], None] | None = None
        self._failure: Exception | None = None

    def arm(self, finish: Callable[[], None]) -> None:
        """`finish` waits for the copy."""
        self._finish = finish
        for optimizer in self._optimizers:
            hook = optimizer.register_step_pre_hook(lambda *_: self.wait())
            hooks: Any = optimizer._optimizer_step_pre_hooks
            hooks.move_to_end(hook.id, last=False)  # Other hooks may write.
            self._hooks.append(hook)

    def wait(self) -> None:
        """Afterwards the state is free to change. A failure is the checkpoint's, kept for `verdict`."""
        if self._passed.is_set():
            return
        with self._lock:
            self._wait_for_copy()
            for (index, tensor), version in zip(self._watched.items(), self._versions, strict=False):
                if tensor._version != version and not self._failure:
                    self._failure = SaveFailed(
                        f"{self._paths[index]} was written to while its lazy snapshot was open; call "
                        "ckpt.fence() before changing parameters outside an optimizer step, or save eagerly"
                    )
            self._watched, self._finish = {}, None
            self._passed.set()

    def verdict(self) -> None:
        """For the thread that seals: raises unless the copy is whole and of one moment."""
        self._wait_for_copy()
        self._passed.wait(_GRACE)
        self.wait()
        if self._failure:
            raise self._failure

    def remove(self) -> None:
        """On the training thread, and outside a step, which iterates over the hooks."""
        self.wait()
        for hook in self._hooks:
            hook.remove()

    def _wait_for_copy(self) -> None:
        try:
            if finish := self._finish:
                finish()
        except Exception as error:
            self._failure = self._failure or error
