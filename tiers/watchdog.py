"""Enforces a tier's timeout on calls to its driver, and adds the tier's name to their errors."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, TypeVar

from tierctl.errors import Error, TierError, Unreachable
from tierctl.tiers.blocks import Block
from tierctl.tiers.driver import Stream
from tierctl.tiers.util.threads import spawn

R = TypeVar("R")

_SLOWEST_SYNC = 20e6
"""The lowest rate, in bytes per second, at which healthy storage is assumed to sync a file."""


class Hung(Unreachable):
    """A call timed out. The next call to that tier is likely to time out too."""


class _SourceFailed(BaseException):
    """Wraps an error from a stream's source, so that the driver does not handle it as its own."""


class Watchdog:
    """Runs each call on a separate thread, and abandons the thread when the call times out.

    A thread is needed because a call to a hard mount whose server is down never returns.
    """

    def __init__(self, tier: str, timeout: float | None, may_hang: Callable[[], bool] = lambda: True) -> None:
        self._tier = tier
        self._timeout = timeout
        self._may_hang = may_hang
        self._abandoned: set[Future[Any]] = set()

    @property
    def is_stuck(self) -> bool:
        """Whether a call that timed out has still not returned."""
        return bool(self._abandoned)

    def call(self, call: Callable[[], R], size: int = 0) -> R:
        """Run `call` with the timeout, extended by the time to sync `size` bytes, which shows no progress."""
        started = time.monotonic() + size / _SLOWEST_SYNC
        return self._watch(call, lambda: started)

    def write(self, write: Callable[[Stream], None], stream: Stream) -> None:
        """Run `write` with a timeout that restarts on progress, and pauses while `stream` reads a block."""
        last_alive = time.monotonic()
        given_up = False

        def alive() -> None:
            nonlocal last_alive
            if given_up:
                raise Unreachable("the write was abandoned")
            last_alive = time.monotonic()

        def blocks() -> Iterator[Block]:
            nonlocal last_alive
            source = iter(stream)
            while True:
                alive()
                last_alive = math.inf
                try:
                    block = next(source, None)
                except Exception as error:
                    raise _SourceFailed from error
                finally:
                    alive()
                if block is None:
                    return
                yield block

        try:
            self._watch(lambda: write(replace(stream, blocks=blocks(), alive=alive)), lambda: last_alive)
        except _SourceFailed as failed:
            raise failed.__cause__ or failed from None
        finally:
            given_up = True

    def _watch(self, call: Callable[[], R], last_alive: Callable[[], float]) -> R:
        future: Future[R] | None
        try:
            if self._timeout is None or not self._may_hang():
                return call()
            future = spawn(call)
            while (left := last_alive() + self._timeout - time.monotonic()) > 0:
                if wait([future], min(left, self._timeout)).done:
                    return future.result()
            self._abandoned.add(future)
            future.add_done_callback(self._abandoned.discard)
            raise Hung(f"no answer for {self._timeout:g} s")
        except TierError as error:
            raise type(error)(f'tier "{self._tier}": {error}') from error
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise Unreachable(f'tier "{self._tier}": {type(error).__name__}: {error}') from error
        finally:
            # Break the cycle future -> traceback -> this frame, which would keep the callers' buffers alive.
            future = None
