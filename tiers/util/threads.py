"""Runs calls on daemon threads, so that a call that is stuck in a dead file system never blocks exit."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def spawn(call: Callable[[], R], *, daemon: bool = True) -> Future[R]:
    """Run `call` on a new thread. If no thread can start, run it synchronously instead."""
    if started := try_to_spawn(call, daemon=daemon):
        return started
    future: Future[R] = Future()
    run_into(future, [call])
    return future


def try_to_spawn(call: Callable[[], R], *, daemon: bool = True) -> Future[R] | None:
    """Run `call` on a new thread. Returns None, without running it, if no thread can start."""
    future: Future[R] = Future()
    try:
        threading.Thread(target=run_into, args=(future, [call]), name="tierctl", daemon=daemon).start()
    except RuntimeError:  # Python is shutting down, or no address space is left for a stack.
        return None
    return future


class ReusedThread:
    """Runs calls in order on one thread, which Python waits for at exit. It saves starting a new one."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "tierctl")

    def submit(self, call: Callable[[], R]) -> Future[R]:
        try:
            return self._executor.submit(call)
        except RuntimeError:  # Python is shutting down, or the thread could not start.
            self._executor.shutdown(wait=False, cancel_futures=True)
            return spawn(call, daemon=False)

    def close(self) -> None:
        """Lets the thread end after the calls that were submitted."""
        self._executor.shutdown(wait=False)


def failed(error: BaseException) -> Future[R]:
    """A future that has already failed with `error`."""
    future: Future[R] = Future()
    future.set_exception(error)
    return future


def run_into(future: Future[R], holder: list[Callable[[], R]]) -> None:
    """Pop the call from `holder`, run it, and put its outcome into `future`.

    A failure's traceback keeps this frame alive. Popping keeps the frame from holding the call's buffers.
    """
    try:
        future.set_result(holder.pop()())
    except BaseException as error:
        future.set_exception(error)
        del future  # Break the reference cycle future -> traceback -> this frame.


def pipeline(call: Callable[[T], R], items: Iterable[T], width: int) -> Iterator[R]:
    """Like `map(call, items)`, with up to `width` calls at once. On exit it waits for the running calls."""
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(spawn(partial(call, item)))
            if len(running) >= width:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        wait(running)


def for_each(call: Callable[[T], object], items: Iterable[T], width: int) -> None:
    """Call `call` on every item, in any order, from `width` threads. The first failure stops the rest."""
    remaining = iter(items)
    lock = threading.Lock()
    stopped = threading.Event()

    def work() -> None:
        try:
            while not stopped.is_set():
                with lock:
                    taken = list(islice(remaining, 1))
                if not taken:
                    return
                call(taken.pop())
        except BaseException:
            stopped.set()
            raise

    workers = [spawn(work) for _ in range(width - 1)]
    try:
        work()
    finally:
        wait(workers)
    for worker in workers:
        worker.result()
