"""Keeps DataLoader workers alive through a preemption signal.

torchrun and Slurm signal a rank's workers together with the rank. A DataLoader raises as soon as one of
its workers dies, which would end the loop before it could save. So each worker ignores these signals.
A worker still exits when its DataLoader shuts down, on `Process.terminate`, and when the rank has exited.
"""

import functools
import multiprocessing
import os
import queue
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from operator import getitem
from typing import Any, NoReturn

from tierctl.engine.state.flatten.live_objects import instances_of

_WORKER_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")
_TERMINATE = signal.SIGRTMIN + 9
"""What `Process.terminate` sends to a protected worker in place of SIGTERM."""
_EXIT_TIMEOUT = 1.0

_signals: list[int] = []
"""The signals that the open Checkpointers handle."""


@contextmanager
def protected_from(signals: Collection[int]) -> Iterator[None]:
    """Makes the running workers, and those that start within the block, ignore `signals` permanently."""
    _hook_process_start()
    _signals.extend(signals)
    try:
        for worker, index_queue in _running_workers():
            # A running worker executes our code only by unpickling a message, between two batches.
            with suppress(ValueError):  # The DataLoader has closed the queue.
                index_queue.put(_Call(_protect_running_worker, tuple(_signals)))
                _adapt_handle(worker)
        yield
    finally:
        for number in signals:
            _signals.remove(number)


# In the rank


class _Call:
    """An object whose unpickling calls a function, and returns that function's result."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


@functools.cache
def _hook_process_start() -> None:
    """Wraps `Process.start`, once and permanently. Only DataLoader workers are affected."""
    start = BaseProcess.start

    @functools.wraps(start)
    def start_process(process: Any) -> None:
        target = getattr(process, "_target", None)
        if _signals and getattr(target, "__module__", None) in _WORKER_MODULES:
            _start_worker(process, start)
        else:
            start(process)

    BaseProcess.start = start_process  # type: ignore[method-assign, assignment]
    os.register_at_fork(after_in_child=_forget_signals)


def _forget_signals() -> None:
    global _signals
    _signals = []


def _start_worker(worker: Any, start: Callable[[BaseProcess], None]) -> None:
    """Starts a worker with the signals blocked until it installs its handlers, seconds later under spawn."""
    blocked = (*_signals, _TERMINATE)
    name = worker._name
    worker._target = functools.partial(_run_worker, worker._target, tuple(_signals))
    method = getattr(worker, "_start_method", None) or multiprocessing.get_start_method()
    if method != "fork":
        resource_tracker.ensure_running()  # Starting it unblocks SIGTERM.
    if method == "forkserver":
        forkserver.ensure_running()  # Its other children must not inherit the mask.
        # The worker inherits nothing from this process, and its name is the first thing that it unpickles.
        block_signals = _Call(signal.pthread_sigmask, signal.SIG_BLOCK, blocked)
        worker._name = _Call(getitem, (name, block_signals), 0)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        start(worker)
    finally:
        worker._name = name
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _adapt_handle(worker)


def _adapt_handle(worker: Any) -> None:
    """Keeps `terminate`, `join` and `is_alive` working for a worker that ignores SIGTERM."""
    popen = worker._popen
    popen.terminate = functools.partial(_terminate, weakref.proxy(popen))
    if popen.method == "forkserver":
        # The signal ends the fork server, whose pipe would then report the worker as dead.
        with suppress(OSError, AttributeError):  # Linux has pidfds since 5.3.
            descriptor = os.pidfd_open(popen.pid)
            os.dup2(descriptor, popen.sentinel, inheritable=False)
            os.close(descriptor)


def _terminate(popen: Any) -> None:
    popen._send_signal(_TERMINATE)
    if popen.wait(_EXIT_TIMEOUT) is None:  # Python runs no handler while the worker is in native code.
        popen.kill()


def _running_workers() -> Iterable[tuple[Any, Any]]:
    """Each worker that is not yet protected, with the queue from which it takes its work."""
    children: list[Any] = multiprocessing.active_children()
    unprotected = {child for child in children if child.daemon and "terminate" not in vars(child._popen)}
    if not (unprotected and (module := sys.modules.get("torch.utils.data.dataloader"))):
        return []

    def queues_of(iterators: list[Any]) -> dict[Any, Any]:
        queues: dict[Any, Any] = {}
        for fields in map(vars, iterators):
            queues.update(zip(fields.get("_workers", ()), fields.get("_index_queues", ()), strict=False))
        return {worker: queues[worker] for worker in unprotected if worker in queues}

    iterators = instances_of(module._BaseDataLoaderIter, lambda found: queues_of(found).keys() == unprotected)
    return queues_of(iterators).items()


# In the worker


def _run_worker(loop: Callable[..., None], signals: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Runs torch's worker loop. The loop first installs torch's handlers, and ours are installed next."""
    handling: Any = import_module("torch.utils.data._utils.signal_handling")
    install = handling._set_worker_signal_handlers

    def install_both() -> None:
        install()
        _protect_this_worker(signals)

    handling._set_worker_signal_handlers = install_both
    loop(*args, **kwargs)


def _protect_running_worker(signals: tuple[int, ...]) -> NoReturn:
    _protect_this_worker(signals)
    raise queue.Empty  # The worker's loop then asks for the next message.


def _protect_this_worker(signals: tuple[int, ...]) -> None:
    for number in signals:
        signal.signal(number, lambda *_: None)  # Programs that the worker starts would inherit SIG_IGN.
        signal.siginterrupt(number, False)
    signal.signal(_TERMINATE, lambda *_: os._exit(0))
    # torch watches the parent process, which may be a fork server, and only between batches.
    module: Any = import_module(_WORKER_MODULES[0])
    module.ManagerWatchdog.is_alive = lambda _: True
    threading.Thread(target=_exit_with_rank, name="tierctl-watch", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*signals, _TERMINATE])


def _exit_with_rank() -> None:
    """Waits until the rank has exited, and then ends this worker."""
    rank = multiprocessing.parent_process()
    assert rank and rank.pid
    with suppress(OSError):
        while rank.is_alive():
            rank.join(1)
            os.kill(rank.pid, 0)  # Another child of the rank may hold the pipe open that `join` waits on.
    os._exit(0)
