"""The mover: lists the tiers, plans, and carries the plan out, with one worker per tier."""

import math
import queue
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from itertools import takewhile
from typing import Any

from tierctl.engine.mover.damage import DamagedCheckpoints
from tierctl.engine.mover.executor import Executor, Postponed
from tierctl.engine.mover.read_back import Place, Unrepaired
from tierctl.engine.mover.retries import (
    Key,
    RetryState,
    as_error,
    hang_key,
    key_of,
    listing_key,
    with_setbacks,
)
from tierctl.engine.mover.retries import describe_failure as describe_failure
from tierctl.errors import Corrupt, Error, Full, Missing, TierError
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Replicate, after
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.planner import plan
from tierctl.policies.planning.scheduler import Scheduler
from tierctl.policies.planning.tasks import Batch, Failure, ListTier, ReadBack, Result, Task
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn
from tierctl.tiers.watchdog import Hung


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
        """Have the next `turn` call `callback`."""
        self._callbacks.put(callback)

    def turn(self, timeout: float) -> None:
        """Wait up to `timeout` for something to happen, take in all that has, and start the next tasks."""
        scheduler = self.scheduler
        with suppress(queue.Empty):
            self._callbacks.get(timeout=min(timeout, scheduler.time_to_wait(time.monotonic())))()
            while True:
                self._callbacks.get_nowait()()
        was_planned = scheduler.is_planned
        tasks = scheduler.next(time.monotonic(), datetime.now(timezone.utc))
        if scheduler.is_planned and not was_planned:
            self._executor.notices.check(scheduler.inventory)
        for task in tasks:
            spawn(partial(self._work, task))

    def drain(self) -> None:
        """Work until nothing is left but what has failed."""
        self.turn(0)
        while self.scheduler.working():
            self.turn(1)

    def _work(self, task: Task) -> None:
        """Execute a task and post its result. Only this runs on the worker threads."""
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


class Mover:
    """Keeps no queue: each turn plans anew. All methods but `post` belong to one thread."""

    def __init__(self, executor: Executor, in_scope: Callable[[Action], bool], *, retries: bool) -> None:
        self.run = executor.run
        self.request = Request()
        self.inventory = self.run.inventory({})
        self.todo: list[Action] = []
        """The part of the current plan that is this mover's to do, running actions included."""
        self.beyond: list[Action] = []
        """The rest of it."""
        self.is_planned = False
        """Whether `todo` is up to date."""
        self.setbacks: dict[Key, RetryState] = {}
        self.damaged = DamagedCheckpoints()
        self.unrepaired: dict[Place, Error] = {}
        """The copies that a deletion relied on, and that were found damaged."""
        self.busy: dict[str, list[Action]] = {}
        """What each working tier is at; nothing, if it is being listed."""
        self.stale: set[str] = set(self.run.tiers)
        self.listed_at: dict[str, float] = {}
        """When the listing of each tier began."""
        self.listing_since: dict[str, float] = {}
        """When each listing that is under way began."""
        self.on_done: Callable[[Action], None] = lambda action: None
        self.on_failure: Callable[[Key, Error], None] = lambda key, error: None
        self._executor = executor
        self._in_scope = in_scope
        self._retries = retries
        self._troubled: set[str] = set()
        """The tiers that did not take the last copy that they were sent."""
        self._reading_back: dict[str, bool] = {}
        """The tiers for whose deletions a copy is being read back, and whether that counts as work."""
        self._told: set[Key] = set()
        """The failures that `on_failure` has heard of, and that have not ended since."""
        self._is_vacating = False
        """Whether the save that waits for memory is the one for which a deletion was last started."""
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._patient_until = time.monotonic() + (2 if retries else math.inf)

    def ask(self, request: Request) -> None:
        self.request = request
        self._is_vacating &= bool(request.evict)

    def post(self, event: Callable[[], None]) -> None:
        """Have `event` called in the mover's next turn."""
        self._events.put(event)

    def start_from(self, inventory: Inventory) -> None:
        for tier in self.run.tiers:
            self._listed(tier, time.monotonic(), inventory[tier])
        self.stale.clear()

    def settle(self) -> None:
        """Work until nothing is left but what failed."""
        self.turn(0)
        while self.working():
            self.turn(1)

    def turn(self, timeout: float) -> None:
        """Take in what has happened, waiting that long for something to, and start what can start."""
        retry_times = [s.retry_at - time.monotonic() for s in self.setbacks.values()]
        try:
            event = self._events.get(timeout=min([timeout, *(left for left in retry_times if left > 0)]))
            while True:
                event()
                self.is_planned = False
                event = self._events.get_nowait()
        except queue.Empty:
            pass
        # A tier that is slow to answer should not be planned around at once, nor waited for long.
        informed = len(self.listed_at) == len(self.run.tiers) or time.monotonic() > self._patient_until
        if informed and not self.is_planned:
            self._plan()
        for tier in self.run.tiers.keys() - self.busy.keys():
            self._dispatch(tier)
        for id in self.damaged.take_due(self.inventory, time.monotonic()):
            spawn(partial(self._read_again, id, self.inventory))

    def working(self) -> set[str]:
        """The tiers with work left. Retries do not count: on one that hangs, they never cease."""
        if not self.is_planned:
            return set(self.run.tiers)
        running = (action for batch in self.busy.values() for action in batch)
        active = {action.tier for action in (*self.todo, *running) if not self.failure_of(action)}
        active |= {tier for id in self.damaged.awaited for tier in self.inventory.sources(id)}
        active |= {tier for tier, is_work in self._reading_back.items() if is_work}
        listing = {*self.stale, *(tier for tier, batch in self.busy.items() if not batch)}
        return active | {tier for tier in listing if listing_key(tier) not in self.setbacks}

    def failure_of(self, action: Action) -> Error | None:
        # A tier that is too full for a mark is the very one that deletions must go on in.
        marks = [key_of(CopyMarks((), action.tier))] if isinstance(action, Copy) else []
        for key in (listing_key(action.tier), *marks, key_of(action), hang_key(action.tier)):
            if (setback := self.setbacks.get(key)) and setback.is_failure:
                return setback.error
        return None

    def failures(self) -> list[str]:
        """Why the plan is not done, with each cause once."""
        causes: dict[str, str] = {}
        for action in sorted(self.todo, key=lambda action: not isinstance(action, Copy)):
            if error := self.failure_of(action):
                causes.setdefault(str(error), describe_failure(action, error))
        return list(causes.values())

    def try_again(self, tiers: Iterable[str]) -> None:
        tiers = set(tiers)
        self.setbacks = {key: setback for key, setback in self.setbacks.items() if key[0] not in tiers}
        self.stale |= tiers

    def preview(self, **changes: Any) -> list[Action]:
        """The plan for the tiers in reach, if the request had these changes."""
        request = with_setbacks(self.request, self.setbacks, list(self.run.tiers))
        request = replace(request, **{"damaged": frozenset(self.damaged.errors), **changes})
        actions = plan(self.run.policy, self.inventory, datetime.now(timezone.utc), request).actions
        return [action for action in actions if action.tier in self.run.tiers]

    def read_back(self, action: Delete, *, is_work: bool = True) -> bool:
        """Whether a deletion has to wait for a read-back. Starts that beside the tier's worker."""
        is_due = self._executor.read_backs.is_due(action, self.inventory)
        if is_due and action.tier not in self._reading_back:
            self._reading_back[action.tier] = is_work
            spawn(partial(self._read_back, action, self.inventory))
        return is_due

    def stop_retrying(self) -> None:
        self._retries = False

    def _plan(self) -> None:
        self._executor.notices.check(self.inventory)
        self.todo, self.beyond = [], []
        for action in self.preview():
            (self.todo if self._in_scope(action) else self.beyond).append(action)
        current = {*map(key_of, self.todo), *map(listing_key, self.run.tiers)}
        current |= {hang_key(action.tier) for action in self.todo}
        # A refuge that failed drops out of the plan, and must not be chosen again for that.
        current |= {key for key in self.setbacks if key[2] in (self.request.evict, self.request.rescue)}
        self.setbacks = {key: setback for key, setback in self.setbacks.items() if key in current}
        self._told &= current
        self.is_planned = True

    def _dispatch(self, tier: str) -> None:
        if tier in self.stale or (listing_key(tier) in self.setbacks and self._is_due(listing_key(tier))):
            self.stale.discard(tier)
            self.busy[tier], self.listing_since[tier] = [], time.monotonic()
            spawn(partial(self._list, tier, self.listing_since[tier]))
            return
        if self.inventory[tier].error or not self.is_planned or not self._is_due(hang_key(tier)):
            return
        mine = [action for action in self.todo if action.tier == tier]
        due = [action for action in mine if self._is_due(key_of(action))]
        awaited, deletions = self.damaged.awaited, (action for action in due if isinstance(action, Delete))
        waiting = {d.subject for d in deletions if d.subject in awaited or self.read_back(d)}
        spills = (a for a in self.todo if isinstance(a, Copy) and a.makes_room_on == tier)
        if waiting or not all(map(self.failure_of, spills)):
            # A copy that finds no room is about to get some.
            due = [a for a in due if not (a.obstacle if isinstance(a, Copy) else a.subject in waiting)]
        batch: list[Action] = [action for action in due if not isinstance(action, Copy | Replicate)]
        if not batch and not any(isinstance(action, CopyMarks) for action in mine):
            copies = [action for action in due if isinstance(action, Copy) and not self._awaits_drain(action)]
            # One that keeps failing must not keep the others from their first try.
            batch += sorted(copies, key=lambda copy: not copy.urgent and key_of(copy) in self.setbacks)[:1]
            batch += [action for action in due if isinstance(action, Replicate) and not batch][:1]
        if batch:
            self._is_vacating |= bool(self.request.evict) and any(map(self._frees_memory, batch))
            self.busy[tier] = batch
            spawn(partial(self._act, tier, batch, self.inventory))

    def _frees_memory(self, action: Action) -> bool:
        return isinstance(action, Delete) and action.for_room and self.run.tiers[action.tier].driver.in_memory

    def _is_due(self, key: Key) -> bool:
        return key not in self.setbacks or self.setbacks[key].retry_at <= time.monotonic()

    def _awaits_drain(self, copy: Copy) -> bool:
        """A lower tier reads from the first disk that takes the checkpoint, and leaves memory alone."""
        if not all(self.run.tiers[name].driver.in_memory for name in self.inventory.sources(copy.subject)):
            return False
        same = (other for other in self.todo if isinstance(other, Copy) and other.subject == copy.subject)
        unsound = self._troubled | self._down()
        earlier = takewhile(lambda other: other is not copy, same)
        return not copy.urgent and any(c.tier not in unsound and not self.failure_of(c) for c in earlier)

    # On a worker's thread

    def _list(self, tier: str, began: float) -> None:
        try:
            listing = self.run.listing(tier)
        except Exception as error:
            listing = Listing(error=as_error(error))
        self.post(partial(self._listed, tier, began, listing))

    def _act(self, tier: str, batch: list[Action], inventory: Inventory) -> None:
        done, sealed, failed = [], None, None
        for action in batch:
            try:
                sealed = self._executor.perform(action, inventory)
                done.append(action)
            except Exception as error:
                failed = action, as_error(error)
                break
        self.post(partial(self._acted, tier, done, sealed, failed))

    def _read_back(self, action: Delete, inventory: Inventory) -> None:
        try:
            self._executor.read_back(action, inventory)
        except Exception as error:
            self.post(partial(self._failed, action, as_error(error)))
        self.post(partial(self._was_read_back, action.tier))

    def _read_again(self, id: str, inventory: Inventory) -> None:
        began, is_whole = time.monotonic(), True
        try:
            self._executor.read_again(id, inventory)
        except Exception as error:
            log.debug("%s still cannot be read: %s", id, error)
            is_whole = False
        self.post(partial(self._was_read_again, id, began, is_whole))

    # Back on the mover's

    def _was_read_back(self, tier: str) -> None:
        del self._reading_back[tier]
        self._forget_leases()

    def _forget_leases(self) -> None:
        """A lease that has just ended may be in a listing, or in one that is under way."""
        listing = {name for name, batch in self.busy.items() if not batch} - self._down()
        self.stale |= listing | {name for name in self.run.tiers if self.inventory[name].leases}

    def _was_read_again(self, id: str, began: float, is_whole: bool) -> None:
        self.damaged.finished(id, began, time.monotonic(), is_whole=is_whole)
        self.stale.update(self.inventory.sources(id))

    def _listed(self, tier: str, began: float, listing: Listing) -> None:
        self.busy.pop(tier, None)
        self.listing_since.pop(tier, None)
        self.listed_at[tier] = began
        self.inventory = self.inventory.having(tier, listing)
        if listing.error:
            self._set_back(listing_key(tier), listing.error)
        else:
            self.setbacks.pop(listing_key(tier), None)
            self._told.discard(listing_key(tier))

    def _acted(
        self, tier: str, done: list[Action], sealed: Manifest | None, failed: tuple[Action, Error] | None
    ) -> None:
        del self.busy[tier]
        self.inventory = self.inventory.having(tier, after(self.inventory[tier], done, sealed))
        for action in done:
            self._succeeded(action)
        if sealed or failed:
            self._forget_leases()
        if any(isinstance(action, Replicate) for action in done):
            self.stale.add(tier)
        if failed:
            self._failed(*failed)

    def _succeeded(self, action: Action) -> None:
        tier = action.tier
        self.setbacks.pop(key_of(action), None)
        self.setbacks.pop(hang_key(tier), None)
        if isinstance(action, Copy):
            self._troubled.discard(tier)
            self.unrepaired.pop((tier, action.subject), None)
        if isinstance(action, Delete):
            self.setbacks = {
                k: s for k, s in self.setbacks.items() if k[0] != tier or not isinstance(s.error, Full)
            }
        # The trainer may have seen the copy go, saved, and asked for more before this is heard.
        if self._is_vacating and self._frees_memory(action):
            self.ask(replace(self.request, evict=None))
        self.on_done(action)

    def _failed(self, action: Action, error: Error) -> None:
        if isinstance(error, Missing):
            error = Postponed(str(error))
        if isinstance(error, Corrupt) and isinstance(action, Copy):
            self.damaged.add(action.subject, error, time.monotonic())
        if isinstance(error, Unrepaired):
            (tier, id), self.unrepaired[error.place] = error.place, error
            self.stale.add(tier)
            if error.is_lost and (id == action.subject or id not in self.inventory.shares):
                self.damaged.add(id, error, time.monotonic())
        self._set_back(key_of(action), error)
        if isinstance(action, Copy | CopyMarks) and isinstance(error, TierError):
            self._troubled.add(action.tier)
            if isinstance(error, Hung):  # Each of the tier's other actions would take as long to fail.
                self._set_back(hang_key(action.tier), error, quietly=True)
        self.stale |= self.run.tiers.keys() - self._down() if isinstance(error, Postponed) else {action.tier}

    def _down(self) -> set[str]:
        return {name for name in self.run.tiers if self.inventory[name].error}

    def _set_back(self, key: Key, error: Error, *, quietly: bool = False) -> None:
        before, is_urgent = self.setbacks.get(key), bool(self.request.evict)
        self.setbacks[key] = setback = RetryState.after(
            before, error, is_urgent=is_urgent, retries=self._retries
        )
        if setback.is_failure and not quietly and key not in self._told:
            self._told.add(key)
            self.on_failure(key, error)
