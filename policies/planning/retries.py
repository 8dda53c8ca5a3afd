"""Remembers what has failed, and when the scheduler tries it again."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from tierctl.errors import Error, Full, TierError
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.tasks import Failure, Postponed
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.watchdog import Hung

# Delays before a retry, in seconds. The urgent limit applies while a save waits for memory.
_FIRST_DELAY, _FIRST_DELAY_IF_POSTPONED = 1.0, 0.04
_LONGEST_DELAY, _LONGEST_URGENT_DELAY = 60.0, 4.0
_MAX_POSTPONEMENTS = 6

FIRST_LISTINGS_TIMEOUT = 2.0
"""The seconds that a scheduler with retries waits for every tier's first listing before it plans."""

Key = tuple[str, str, str]
"""An action's tier, kind and subject. For a whole tier, the kind is "list" or "hang"."""


def key_of(action: Action) -> Key:
    return action.tier, action.kind, action.subject


def listing_key(tier: str) -> Key:
    return tier, "list", ""


def hang_key(tier: str) -> Key:
    return tier, "hang", ""


class RetryState(NamedTuple):
    """The last error of something that has failed `tries` times in a row."""

    error: Error
    tries: int
    retry_at: float
    is_failure: bool
    """False for an action that has only been postponed, and has had fewer than `_MAX_POSTPONEMENTS` tries."""


class Retries:
    """A RetryState for everything whose last try failed. Unless `enabled`, only a postponement is retried."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        self.states: dict[Key, RetryState] = {}
        self.refusing: set[str] = set()
        """The tiers on which a write of a copy or of marks has failed since their last successful copy."""
        self._reported: set[Key] = set()

    def failed(self, failure: Failure, now: float, *, is_urgent: bool) -> Failure | None:
        """Schedule the retry. Returns `failure` if the caller should report it, which happens only once."""
        tier, action, error = failure
        if isinstance(action, Copy | CopyMarks) and isinstance(error, TierError):
            self.refusing.add(tier)
            if isinstance(error, Hung):  # Each of the tier's other actions would take as long to fail.
                self._count_try(hang_key(tier), error, now, is_urgent)
        key = key_of(action) if action else listing_key(tier)
        self._count_try(key, error, now, is_urgent)
        if not self.states[key].is_failure or key in self._reported:
            return None
        self._reported.add(key)
        return failure

    def _count_try(self, key: Key, error: Error, now: float, is_urgent: bool) -> None:
        tries = self.states[key].tries + 1 if key in self.states else 1
        is_postponed = isinstance(error, Postponed)
        is_failure = not is_postponed or tries >= _MAX_POSTPONEMENTS
        backoff = Backoff(
            first=_FIRST_DELAY_IF_POSTPONED if is_postponed else _FIRST_DELAY,
            longest=_LONGEST_URGENT_DELAY if is_urgent else _LONGEST_DELAY,
        )
        retry_at = now + backoff.delay(tries - 1) if self.enabled or not is_failure else math.inf
        self.states[key] = RetryState(error, tries, retry_at, is_failure)

    def listed(self, tier: str) -> None:
        self.states.pop(listing_key(tier), None)
        self._reported.discard(listing_key(tier))

    def succeeded(self, action: Action) -> None:
        self.states.pop(key_of(action), None)
        self.states.pop(hang_key(action.tier), None)
        if isinstance(action, Copy):
            self.refusing.discard(action.tier)
        if isinstance(action, Delete):  # A write that failed for lack of room may fit now.
            self._forget(lambda key, error: key[0] == action.tier and isinstance(error, Full))

    def forget_tiers(self, tiers: Container[str]) -> None:
        self._forget(lambda key, _: key[0] in tiers)

    def forget_unplanned(self, todo: Sequence[Action], others: Sequence[Action], request: Request) -> None:
        """Forget the failures of the actions that a new plan no longer has in `todo`.

        A failed urgent copy leaves the plan, in favour of another tier or of a deletion for room. That
        failure is kept, or else the next plan would make the same copy again without a delay.
        """
        if not (self.states or self._reported):
            return
        current = {*map(key_of, todo), *(hang_key(action.tier) for action in todo)}
        urgent = {request.evict, request.flush, *(a.subject for a in (*todo, *others) if _makes_room(a))}
        current |= {key for key in (*self.states, *self._reported) if key[1] == "list" or key[2] in urgent}
        self._forget(lambda key, _: key not in current)
        self._reported &= current

    def forget_old_spills(self, todo: Sequence[Action], request: Request, now: float) -> None:
        """Forget a failed spill once its retry delay is over, so that the planner can choose its tier again.

        Otherwise an old failure could make a full tier evict a checkpoint that it could have spilled.
        """
        for key in self.states.keys() - map(key_of, todo) if self.states else ():
            if key[1] == Copy.kind and key[2] not in (request.evict, request.flush) and self.is_due(key, now):
                del self.states[key]

    def _forget(self, matches: Callable[[Key, Error], bool]) -> None:
        self.states = {key: state for key, state in self.states.items() if not matches(key, state.error)}

    def is_due(self, key: Key, now: float) -> bool:
        return key not in self.states or self.states[key].retry_at <= now

    def failure_of(self, action: Action) -> Error | None:
        """The error that blocks an action: its own, or one that affects its whole tier."""
        # A failed write of marks blocks only copies: a tier too full for a mark must still delete.
        marks = [key_of(CopyMarks((), action.tier))] if isinstance(action, Copy) else []
        for key in (listing_key(action.tier), *marks, key_of(action), hang_key(action.tier)):
            if (state := self.states.get(key)) and state.is_failure:
                return state.error
        return None

    def amend(self, request: Request, tiers: Sequence[str]) -> Request:
        """Returns a copy of `request` whose `failing` and `full` name the tiers on which a write has failed.

        `tiers` are the reachable tiers, fastest first. If a save waits for memory and every lower tier is
        failing or cannot be listed, the result also asks the planner to make room in memory.
        """
        writes = [
            (tier, state.error)
            for (tier, kind, _), state in self.states.items()
            if state.is_failure and kind in (Copy.kind, CopyMarks.kind, "hang")
        ]
        failing = frozenset(tier for tier, _ in writes)
        full = frozenset(tier for tier, error in writes if isinstance(error, Full))
        memory, *lower = tiers
        if request.evict and all(tier in failing or listing_key(tier) in self.states for tier in lower):
            # With no tier to spill to, memory counts as full, and the planner deletes one held copy.
            return replace(request, failing=failing, full=full | {memory}, incoming=(memory, 1))
        return replace(request, failing=failing, full=full)


def _makes_room(action: Action) -> bool:
    return (
        action.for_room
        if isinstance(action, Delete)
        else isinstance(action, Copy) and bool(action.makes_room_on)
    )
