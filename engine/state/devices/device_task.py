"""Runs work on a device, and waits for it with a timeout, which torch's own blocking calls lack."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager
from functools import partial

import torch

from tierctl._native import Job
from tierctl.errors import Timeout
from tierctl.tiers.util.threads import spawn

TIMEOUT = 600.0
"""The default timeout, in seconds without progress."""
_TIME_TO_STOP = 5.0

Steps = Generator[int, None, None]
"""A generator that does some work in each step, and yields the number of bytes that it has handled."""


class DeviceTask:
    """Runs torch's calls on a daemon thread. It has the interface of the copy engine's `Job`."""

    def __init__(self, steps: Steps) -> None:
        self.bytes_done = 0
        self._cancelled = threading.Event()
        self._future = spawn(partial(self._run, steps))

    def wait(self, seconds: float) -> bool:
        """Returns whether the task ended within `seconds`. Raises if it failed or was cancelled."""
        if not wait([self._future], seconds).done:
            return False
        self._future.result()
        return True

    def cancel(self, seconds: float) -> bool:
        """Stops the task after its current step. Returns whether the current step ended within `seconds`."""
        self._cancelled.set()
        return bool(wait([self._future], seconds).done)

    def _run(self, steps: Steps) -> None:
        with torch.inference_mode(), closing(steps):
            for size in steps:
                self.bytes_done += size
                if self._cancelled.is_set():
                    raise RuntimeError("the work on the device was cancelled")


def wait_for(
    job: Job | DeviceTask, what: str, timeout: float | None = None, poll: Callable[[], None] | None = None
) -> None:
    """Waits for a job, and raises `Timeout` once it has made no progress for `timeout` seconds.

    Each single wait is short, so that Python can handle signals. An interruption leaves the job running.
    `poll` is called after each wait, soon at first and then ever more rarely, and once the job has ended.
    """
    limit = TIMEOUT if timeout is None else timeout
    longest = min(0.2, limit)
    step, done, idle = min(0.001, longest) if poll else longest, job.bytes_done, 0.0
    while not job.wait(step):
        # Adding up the waits, unlike a clock, excludes time for which the process was suspended.
        before, done = done, job.bytes_done
        idle = idle + step if done == before else 0.0
        if idle >= limit:
            job.cancel(0)
            raise Timeout(f"{what} made no progress for {limit:g} s; is the GPU stuck?")
        if poll:
            poll()
        step = min(3 * step, longest)
    if poll:
        poll()


@contextmanager
def cancelled_on_failure(job: Job | DeviceTask | None) -> Iterator[None]:
    """Cancels the job if the block fails or is interrupted, since its memory will be reused."""
    try:
        yield
    except BaseException:
        if job:
            job.cancel(_TIME_TO_STOP)
        raise


def finish(
    job: Job | DeviceTask, what: str, timeout: float | None = None, poll: Callable[[], None] | None = None
) -> None:
    """Waits for the job, and cancels it if the wait fails or is interrupted."""
    with cancelled_on_failure(job):
        wait_for(job, what, timeout, poll)


def call_with_timeout(call: Callable[[], object], what: str, timeout: float | None = None) -> None:
    """Runs `call`, which may block on a device, on a new thread. A timeout abandons that thread."""
    wait_for(DeviceTask(one_step(call)), what, timeout)


def one_step(call: Callable[[], object]) -> Steps:
    call()
    yield 0
