"""The mover: lists the tiers, plans, and carries the plan out, with one worker per tier."""

import math
import queue
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial

from tierctl.engine.executor import Executor, Postponed
from tierctl.errors import Corrupt, Error, Full, Missing
from tierctl.policies.actions import Action, Copy, CopyMarks, Delete, after
from tierctl.policies.planner import plan
from tierctl.policies.situation import Request
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.manifest import Manifest
from tierctl.tiers.threads import spawn

Key = tuple[str, str, str]
"""An action's tier, kind and subject; a listing has the kind "list"."""

_LONGEST_PAUSE = 60.0
_MOST_POSTPONEMENTS = 6


def key_of(action: Action) -> Key:
    return action.tier, type(action).__name__, action.subject


def listing_key(tier: str) -> Key:
    return tier, "list", ""


@dataclass(frozen=True)
class Setback:
    error: Error
    count: int
    retry_at: float

    @property
    def is_failure(self) -> bool:
        return not isinstance(self.error, Postponed) or self.count >= _MOST_POSTPONEMENTS


class Mover:
    """Keeps no queue: each turn plans anew. All methods but `post` belong to one thread."""

    def __init__(self, executor: Executor, in_scope: Callable[[Action], bool], *, retries: bool) -> None:
        self.run = executor.run
        self.request = Request()
        self.inventory = self.run.inventory({})
        self.todo: list[Action] = []
        """The part of the current plan that is this mover's to do, running actions included."""
        self.is_planned = False
        """Whether `todo` is up to date."""
        self.setbacks: dict[Key, Setback] = {}
        self.damaged: dict[str, Error] = {}
        self.busy: dict[str, list[Action]] = {}
        """What each working tier is at; nothing, if it is being listed."""
        self.stale: set[str] = set(self.run.tiers)
        self.listed_at: dict[str, float] = {}
        """When the listing of each tier began."""
        self.on_done: Callable[[Action], None] = lambda action: None
        self.on_failure: Callable[[Key, Error], None] = lambda key, error: None
        self._executor = executor
        self._in_scope = in_scope
        self._retries = retries
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._patient_until = time.monotonic() + (2 if retries else math.inf)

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
        while not self.is_settled():
            self.turn(1)

    def turn(self, patience: float) -> None:
        """Take in what has happened, waiting that long for something to, and start what can start."""
        retry_times = [s.retry_at - time.monotonic() for s in self.setbacks.values()]
        try:
            event = self._events.get(timeout=min([patience, *(left for left in retry_times if left > 0)]))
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

    def is_settled(self, ignoring: Iterable[str] = ()) -> bool:
        waiting = (action for action in self.todo if not self.failure_of(action))
        active = {*self.busy, *self.stale, *(action.tier for action in waiting)}
        return self.is_planned and not active.difference(ignoring)

    def failure_of(self, action: Action) -> Error | None:
        # A tier that is too full for a mark is the very one that deletions must go on in.
        marks = [key_of(CopyMarks((), action.tier))] if isinstance(action, Copy) else []
        for key in (listing_key(action.tier), *marks, key_of(action)):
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

    def _plan(self) -> None:
        copying = {
            key[0]: s.error for key, s in self.setbacks.items() if key[1].startswith("Copy") and s.is_failure
        }
        request = replace(
            self.request,
            damaged=frozenset(self.damaged),
            failing=frozenset(copying),
            full=frozenset(tier for tier, error in copying.items() if isinstance(error, Full)),
        )
        actions = plan(self.run.policy, self.inventory, datetime.now(timezone.utc), request).actions
        self.todo = [action for action in actions if action.tier in self.run.tiers and self._in_scope(action)]
        current = {*map(key_of, self.todo), *map(listing_key, self.run.tiers)}
        self.setbacks = {key: setback for key, setback in self.setbacks.items() if key in current}
        self.is_planned = True

    def _dispatch(self, tier: str) -> None:
        if tier in self.stale or (listing_key(tier) in self.setbacks and self._is_due(listing_key(tier))):
            self.stale.discard(tier)
            self.busy[tier] = []
            spawn(partial(self._list, tier, time.monotonic()))
            return
        if self.inventory[tier].error or not self.is_planned:
            return
        mine = [action for action in self.todo if action.tier == tier]
        due = [action for action in mine if self._is_due(key_of(action))]
        batch: list[Action] = [action for action in due if not isinstance(action, Copy)]
        if not batch and not any(isinstance(action, CopyMarks) for action in mine):
            copies = [action for action in due if isinstance(action, Copy) and not self._awaits_drain(action)]
            batch += copies[:1]
        if batch:
            self.busy[tier] = batch
            spawn(partial(self._act, tier, batch, self.inventory))

    def _is_due(self, key: Key) -> bool:
        return key not in self.setbacks or self.setbacks[key].retry_at <= time.monotonic()

    def _awaits_drain(self, copy: Copy) -> bool:
        """A lower tier reads from the first disk that takes the checkpoint, and leaves memory alone."""
        if not all(self.run.tiers[name].driver.in_memory for name in self.inventory.sources(copy.subject)):
            return False
        same = (other for other in self.todo if isinstance(other, Copy) and other.subject == copy.subject)
        return not copy.urgent and next((c for c in same if not self.failure_of(c)), copy) is not copy

    # On a worker's thread

    def _list(self, tier: str, began: float) -> None:
        try:
            listing = self.run.listing(tier)
        except Exception as error:
            listing = Listing(error=_as_error(error))
        self.post(partial(self._listed, tier, began, listing))

    def _act(self, tier: str, batch: list[Action], inventory: Inventory) -> None:
        done, sealed, failed = [], None, None
        for action in batch:
            try:
                sealed = self._executor.perform(action, inventory)
                done.append(action)
            except Exception as error:
                failed = action, _as_error(error)
                break
        self.post(partial(self._acted, tier, done, sealed, failed))

    # Back on the mover's

    def _listed(self, tier: str, began: float, listing: Listing) -> None:
        self.busy.pop(tier, None)
        self.listed_at[tier] = began
        self.inventory = self.inventory.having(tier, listing)
        if listing.error:
            self._set_back(listing_key(tier), listing.error)
        else:
            self.setbacks.pop(listing_key(tier), None)

    def _acted(
        self, tier: str, done: list[Action], sealed: Manifest | None, failed: tuple[Action, Error] | None
    ) -> None:
        del self.busy[tier]
        self.inventory = self.inventory.having(tier, after(self.inventory[tier], done, sealed))
        for action in done:
            self.setbacks.pop(key_of(action), None)
            self.on_done(action)
        if any(isinstance(action, Delete) for action in done):
            self.setbacks = {
                k: s for k, s in self.setbacks.items() if k[0] != tier or not isinstance(s.error, Full)
            }
        if sealed:  # Its lease may be in the listing of its source.
            self.stale |= {name for name in self.run.tiers if self.inventory[name].leases}
        if not failed:
            return
        action, error = failed
        if isinstance(error, Missing):
            error = Postponed(str(error))
        if isinstance(error, Corrupt) and isinstance(action, Copy):
            self.damaged[action.subject] = error
        self._set_back(key_of(action), error)
        working = {name for name in self.run.tiers if not self.inventory[name].error}
        self.stale |= working if isinstance(error, Postponed) else {tier}

    def _set_back(self, key: Key, error: Error) -> None:
        before = self.setbacks.get(key)
        count = before.count + 1 if before else 1
        pause = min(_LONGEST_PAUSE, (0.02 if isinstance(error, Postponed) else 0.5) * 2 ** min(count, 16))
        setback = Setback(error, count, time.monotonic() + pause)
        self.setbacks[key] = (
            setback if self._retries or not setback.is_failure else replace(setback, retry_at=math.inf)
        )
        if setback.is_failure and not (before and before.is_failure):
            self.on_failure(key, error)


def describe_failure(action: Action, error: Error) -> str:
    if isinstance(action, Copy):
        return f'step {action.checkpoint.step} did not reach tier "{action.tier}": {error}'
    if isinstance(action, CopyMarks):
        return f'the run\'s marks did not reach tier "{action.tier}": {error}'
    return f'{action.subject} could not be deleted from tier "{action.tier}": {error}'


def _as_error(error: Exception) -> Error:
    """Without its traceback, whose frames hold buffers and mappings."""
    kind = type(error) if isinstance(error, Error) else Error
    return kind(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}")
