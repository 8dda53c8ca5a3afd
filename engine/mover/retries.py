"""What a mover remembers of the actions that failed, and when it tries them again."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tierctl.engine.mover.executor import Postponed
from tierctl.engine.mover.read_back import Unrepaired
from tierctl.errors import Error, Full
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Replicate
from tierctl.policies.planning.context import Request

Key = tuple[str, str, str]
"""An action's tier, kind and subject; for the tier as a whole, the kind is "list" or "hang"."""

# The longest time between two tries, in seconds: as a rule, and while a save waits for memory.
_LONGEST_PAUSE, _LONGEST_URGENT_PAUSE = 60.0, 4.0
_MOST_POSTPONEMENTS = 6


def key_of(action: Action) -> Key:
    return action.tier, type(action).__name__, action.subject


def listing_key(tier: str) -> Key:
    return tier, "list", ""


def hang_key(tier: str) -> Key:
    return tier, "hang", ""


@dataclass(frozen=True)
class RetryState:
    error: Error
    count: int
    retry_at: float

    @property
    def is_failure(self) -> bool:
        return not isinstance(self.error, Postponed) or self.count >= _MOST_POSTPONEMENTS

    @classmethod
    def after(
        cls, before: "RetryState | None", error: Error, *, is_urgent: bool, retries: bool
    ) -> "RetryState":
        """The pause doubles each time. Without `retries`, only a postponed action is tried again."""
        count = before.count + 1 if before else 1
        longest = _LONGEST_URGENT_PAUSE if is_urgent else _LONGEST_PAUSE
        pause = min(longest, (0.02 if isinstance(error, Postponed) else 0.5) * 2 ** min(count, 16))
        setback = cls(error, count, time.monotonic() + pause)
        return setback if retries or not setback.is_failure else replace(setback, retry_at=math.inf)


def with_setbacks(request: Request, setbacks: Mapping[Key, RetryState], tiers: Sequence[str]) -> Request:
    """The request, with the tiers that are failing or full by the mover's own experience."""
    failed = [(key, setback.error) for key, setback in setbacks.items() if setback.is_failure]
    copying = [(tier, error) for (tier, kind, _), error in failed if kind in ("Copy", "CopyMarks", "hang")]
    request = replace(
        request,
        failing=frozenset(tier for tier, _ in copying),
        full=frozenset(tier for tier, error in copying if isinstance(error, Full)),
    )
    memory, *lower = tiers
    if request.evict and all(tier in request.failing or listing_key(tier) in setbacks for tier in lower):
        # With no tier to spill to, memory is a tier whose space has run out, and one held copy goes.
        return replace(request, full=request.full | {memory}, incoming=(memory, 1))
    return request


def describe_failure(action: Action, error: Error) -> str:
    if isinstance(action, Copy):
        return f'step {action.checkpoint.step} did not reach tier "{action.tier}": {error}'
    if isinstance(action, Replicate):
        return f'the replicas of {action.subject} did not reach tier "{action.tier}": {error}'
    if isinstance(action, CopyMarks):
        return f'the run\'s marks did not reach tier "{action.tier}": {error}'
    return f'{action.subject} could not be deleted from tier "{action.tier}": {error}'


def as_error(error: Exception) -> Error:
    """Without its traceback, whose frames hold buffers and mappings."""
    if isinstance(error, Unrepaired):
        return error.with_traceback(None)
    kind = type(error) if isinstance(error, Error) else Error
    return kind(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}")
