"""Executes the scheduler's tasks on real tiers, each task on a thread of its own."""

import queue
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial

from tierctl.engine.mover.executor import Executor
from tierctl.errors import Error
from tierctl.policies.planning.actions import Action
from tierctl.policies.planning.scheduler import Scheduler
from tierctl.policies.planning.tasks import Batch, Failure, ListTier, ReadBack, Result, Task, Unrepaired
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn


class Workers:
    """Runs a Scheduler. Any thread may call `post`; everything else, callbacks included, is on one thread."""

    def __init__(
        self,
        executor: Executor,
        *,
        retries: bool,
        on_done: Callable[[Action], None],
        on_failure: Callable[[Failure], None] = lambda failure: None,
    ) -> None:
        run = executor.run
        self.scheduler = Scheduler(
            run.policy,
            run.inventory({}),
            run.tiers,
            retries=retries,
            needs_read_back=executor.read_backs.is_due,
        )
        self._executor = executor
        self._on_done = on_done
        self._on_failure = on_failure
        self._callbacks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def post(self, callback: Callable[[], None]) -> None:
        """Queues `callback` for the next `turn`."""
        self._callbacks.put(callback)

    def turn(self, timeout: float) -> None:
        """Waits up to `timeout` for a posted callback, runs all queued ones, and starts the next tasks."""
        scheduler = self.scheduler
        with suppress(queue.Empty):
            self._callbacks.get(timeout=min(timeout, scheduler.time_to_wait(time.monotonic())))()
            while True:
                self._callbacks.get_nowait()()
        was_planned = scheduler.is_planned
        tasks = scheduler.next(time.monotonic(), datetime.now(timezone.utc))
        if scheduler.is_planned and not was_planned:
            self._executor.keep_warnings.check(scheduler.inventory)
        for task in tasks:
            spawn(partial(self._work, task))

    def drain(self) -> None:
        """Runs tasks until only failed work is left."""
        self.turn(0)
        while self.scheduler.working():
            self.turn(1)

    def _work(self, task: Task) -> None:
        """Executes a task and posts its result. Only this runs on the worker threads."""
        executor = self._executor
        done: list[Action] = []
        sealed = listing = failure = None
        try:
            if isinstance(task, ListTier):
                doing = f'listing tier "{task.tier}"'
                listing = executor.run.listing(task.tier)
            elif isinstance(task, Batch):
                for action in task.actions:
                    doing = f'the {action.kind} of {action.subject} on tier "{task.tier}"'
                    sealed = executor.perform(action, task.inventory)
                    done.append(action)
            elif isinstance(task, ReadBack):
                doing = f"the read-back before deleting {task.deletion.subject}"
                executor.read_back(task.deletion, task.inventory)
            else:
                doing = f"reading {task.checkpoint} again"
                executor.read_again(task.checkpoint, task.inventory)
        except Exception as error:
            failure = _without_traceback(error)
        if cause := failure or (listing and listing.error):
            log.debug("%s did not succeed, and may be retried: %s", doing, cause)
        self.post(partial(self._finished, task, Result(failure, done, sealed, listing)))

    def _finished(self, task: Task, result: Result) -> None:
        failure = self.scheduler.finished(task, result, time.monotonic())
        for action in result.done:
            self._on_done(action)
        if failure:
            self._on_failure(failure)


def _without_traceback(error: Exception) -> Error:
    """An Error that is safe to keep: the frames of a traceback hold buffers and mappings."""
    if isinstance(error, Unrepaired):
        return error.with_traceback(None)
    return type(error)(str(error)) if isinstance(error, Error) else Error(f"{type(error).__name__}: {error}")
