"""The errors that tierctl raises. `exit_status` is the exit status of the `tierctl` command for each."""

from collections.abc import Iterable, Mapping
from typing import Any


class Error(Exception):
    """The base class of tierctl's errors. The message says what failed, where, and what to do."""

    exit_status = 1


class PolicyError(Error):
    """The policy cannot be read, or one of its settings is invalid."""

    exit_status = 2


class UsageError(Error):
    """A call or a command has an invalid argument, or is not allowed at this point, as after `close`."""

    exit_status = 2


class NotFound(Error):
    """No checkpoint has the given step, id or label."""

    exit_status = 3


class TierError(Error):
    """A storage operation failed. Drivers raise `Missing`, `Frozen`, `Full`, `Denied` or `Unreachable`."""


class Missing(TierError):
    """A file does not exist on the tier."""


class Frozen(TierError):
    """A file is in cold storage, such as S3 Glacier, and must be thawed before it can be read."""

    exit_status = 75


class Full(TierError):
    """The tier has no room: its free space, its `capacity` or a quota is used up."""


class Denied(TierError):
    """The tier denies access: a permission is missing, or the credentials are wrong."""


class Unreachable(TierError):
    """The tier is not mounted, does not answer, or failed in a way that may be temporary."""


class Corrupt(Error):
    """Stored bytes do not match their checksum, or cannot be parsed. `tierctl verify` finds such copies."""


class NewerFormat(Error):
    """A later release of tierctl wrote the data, in a format that this release cannot read."""


class Unsupported(Error):
    """The state holds a value that cannot be saved. `tierctl.register` adds support for a type."""


class Mismatch(Error):
    """The checkpoint does not fit the state: a key, a shape or a dtype differs.

    Attributes:
        missing: The paths that the state has and the checkpoint lacks.
        unexpected: The paths that the checkpoint has and the state lacks.
        mismatched: A description of each other difference, by its path.
        suggestion: The `strict`, `rename`, `resize` and `skip` with which `restore` would get past them.
    """

    def __init__(
        self,
        message: str = "",
        *,
        missing: Iterable[str] = (),
        unexpected: Iterable[str] = (),
        mismatched: Mapping[str, str] | None = None,
        suggestion: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.missing, self.unexpected = list(missing), list(unexpected)
        self.mismatched, self.suggestion = dict(mismatched or {}), dict(suggestion or {})


class Refused(Error):
    """The request was rejected, usually because it could lose a checkpoint or break the run's order."""


class Replaced(Error):
    """Another job or a rollback has taken over the run. This job cannot save until it restores."""


class SaveFailed(Error):
    """A checkpoint did not reach a tier to which the policy sends it."""


class RankFailed(Error):
    """Another rank has died, has failed, or has made a different call. The message names the rank."""


class Timeout(Error, TimeoutError):
    """A wait reached its `timeout`, or saw no progress for the policy's `save.timeout`."""
