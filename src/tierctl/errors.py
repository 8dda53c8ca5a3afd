"""Every error that tierctl raises, and the exit status that each gives the command."""


class Error(Exception):
    """The base of all errors. A message says what failed, where, and what to do."""

    exit_status = 1


class PolicyError(Error):
    """The policy cannot be read or makes no sense."""

    exit_status = 2


class UsageError(Error):
    """A call or a command was given arguments that cannot work."""

    exit_status = 2


class NotFound(Error):
    """No checkpoint has that name."""

    exit_status = 3


class TierError(Error):
    """A tier did not do what was asked. Drivers raise one of the five subclasses."""


class Missing(TierError):
    """The file does not exist."""


class Frozen(TierError):
    """The file must be thawed before it can be read."""

    exit_status = 75


class Full(TierError):
    """The tier has no room, or a quota is used up."""


class Denied(TierError):
    """The tier refuses this user."""


class Unreachable(TierError):
    """The tier is not mounted, does not answer, or failed in a way that may pass."""


class Corrupt(Error):
    """Stored bytes do not match their checksum, or make no sense."""


class NewerFormat(Error):
    """A later release of tierctl wrote this."""


class Unsupported(Error):
    """The state holds a value that cannot be saved."""


class Mismatch(Error):
    """The checkpoint does not fit the state that should receive it."""


class Refused(Error):
    """Going ahead could lose a checkpoint or confuse the run's order."""


class Replaced(Error):
    """Another job or a rollback has taken over the run."""


class SaveFailed(Error):
    """A checkpoint did not get where the policy sends it."""


class RankFailed(Error):
    """Another rank has died, failed, or called something else. The message names it."""


class Timeout(Error, TimeoutError):
    """A wait reached its deadline."""
