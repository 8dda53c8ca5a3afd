"""Background calls on daemon threads, so that one stuck in a dead file system never blocks exit."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def spawn(call: Callable[[], R], *, daemon: bool = True) -> Future[R]:
    """Where no thread can start, the caller does the work."""
    if started := try_to_spawn(call, daemon=daemon):
        return started
    future: Future[R] = Future()
    _fulfil(future, [call])
    return future


def try_to_spawn(call: Callable[[], R], *, daemon: bool = True) -> Future[R] | None:
    future: Future[R] = Future()
    try:
        threading.Thread(target=_fulfil, args=(future, [call]), name="tierctl", daemon=daemon).start()
    except RuntimeError:  # Python is shutting down, or no address space is left for a stack.
        return None
    return future


def failed(error: BaseException) -> Future[R]:
    future: Future[R] = Future()
    future.set_exception(error)
    return future


def _fulfil(future: Future[R], boxed: list[Callable[[], R]]) -> None:
    """The call comes in a box, since a failure's traceback holds this frame and must not hold its buffers."""
    try:
        future.set_result(boxed.pop()())
    except BaseException as error:
        future.set_exception(error)


def pipeline(call: Callable[[T], R], items: Iterable[T], width: int) -> Iterator[R]:
    """`map(call, items)` with up to `width` calls running. None is left running when it ends."""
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
    """Call on every item, in any order, from `width` threads. The first failure stops the rest."""
    remaining = iter(items)
    turn = threading.Lock()
    stopped = threading.Event()

    def work() -> None:
        try:
            while not stopped.is_set():
                with turn:
                    taken = list(islice(remaining, 1))
                if not taken:
                    return
                call(taken.pop())
        except BaseException:
            stopped.set()
            raise

    helpers = [spawn(work) for _ in range(width - 1)]
    try:
        work()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()
