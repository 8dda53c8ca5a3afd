"""The tasks that the scheduler hands out, and the results and errors that come back to it."""

from collections.abc import Sequence
from typing import NamedTuple

from tierctl.errors import Corrupt, Error
from tierctl.policies.planning.actions import Action, Copy, CopyMarks, Delete, Replicate
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory, Listing

Place = tuple[str, str]
"""Identifies a copy, as (tier, checkpoint)."""


class ListTier(NamedTuple):
    """List a tier."""

    tier: str


class Batch(NamedTuple):
    """Take these actions on one tier in order, and stop at the first that fails."""

    tier: str
    actions: Sequence[Action]
    inventory: Inventory
    """What the actions were planned from."""


class ReadBack(NamedTuple):
    """Verify the copies that a deletion relies on. The tier's other tasks continue meanwhile."""

    deletion: Delete
    inventory: Inventory


class ReadAgain(NamedTuple):
    """Read a damaged checkpoint, to find out whether it has become readable."""

    checkpoint: str
    inventory: Inventory


Task = ListTier | Batch | ReadBack | ReadAgain


class Result(NamedTuple):
    """How a task ended."""

    error: Error | None = None
    """Why the task failed. In a Batch, it belongs to the first action that is not in `done`."""
    done: Sequence[Action] = ()
    """The actions of a Batch that succeeded."""
    sealed: Manifest | None = None
    """The manifest of the copy that a Batch made."""
    listing: Listing | None = None
    """What a ListTier found."""


class Postponed(Error):
    """The tiers have changed since the action was planned, so it has to be planned again."""


class Unrepaired(Corrupt):
    """A copy that a deletion relies on is damaged, and could not be repaired."""

    place: Place = "", ""
    is_lost = False
    """Whether no other copy that this node can read has the damaged bytes intact."""


class Failure(NamedTuple):
    """A failure to tell the user about. `action` is None if the tier could not be listed."""

    tier: str
    action: Action | None
    error: Error

    def __str__(self) -> str:
        return describe_failure(self.action, self.error) if self.action else str(self.error)


def describe_failure(action: Action, error: Error) -> str:
    if isinstance(action, Copy):
        return f'step {action.checkpoint.step} did not reach tier "{action.tier}": {error}'
    if isinstance(action, Replicate):
        return f'the replicas of {action.subject} did not reach tier "{action.tier}": {error}'
    if isinstance(action, CopyMarks):
        return f'the run\'s marks did not reach tier "{action.tier}": {error}'
    return f'{action.subject} could not be deleted from tier "{action.tier}": {error}'
