"""Replaces the policy of a script that `tierctl drill` has started, so that it cannot open the real run."""

import os
import resource
from contextlib import suppress

from pydantic import BaseModel, ConfigDict, ValidationError

from tierctl.errors import PolicyError
from tierctl.policies.config.env_vars import MAX_SIZE
from tierctl.policies.config.schema import Policy

DRILL_VARIABLE = "TIERCTL_DRILL"
"""Names a file with a DrillOverride. Every process of `tierctl drill -- COMMAND` inherits it."""
NO_DRILL = "no"
"""The value of the variable that declares a job to be a real one."""
LOST_VARIABLE = f"was started by a drill and has lost {DRILL_VARIABLE}"
"""Part of the error for a script that lacks the variable. The drill searches the output for it."""

# Two signs of a drill that survive a cleared environment. The supervisor stays an ancestor of every process
# of the command, also under sudo. The limit, unused since Linux 2.4, is inherited even into a PID namespace.
SUPERVISOR_NAME = "tierctl-drill"
RLIMIT_LOCKS, LOCKS_UNDER_DRILL = 10, 2_147_480_311
SUPERVISOR_ARGUMENTS = SUPERVISOR_NAME, RLIMIT_LOCKS, LOCKS_UNDER_DRILL


class DrillOverride(BaseModel):
    """Gives a script the policy `scratch` in place of the policy of `run`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    run: str
    scratch: Policy
    allowed: tuple[str, ...] = ()
    """Other runs, whose policies the script gets unchanged."""

    def applied_to(self, policy: Policy) -> Policy:
        if policy.run == self.run:
            return self.scratch
        if policy.run in (self.scratch.run, *self.allowed):
            return policy
        raise PolicyError(
            f'this is a drill of the run "{self.run}", and the script opens the run "{policy.run}". Give the '
            "drill the script's policy; or, if the script only reads that run, name it with --allow-run"
        )


def with_drill_override(policy: Policy) -> Policy:
    """Returns the policy that this process must use. Raises PolicyError if a drill forbids the run."""
    if (path := os.environ.get(DRILL_VARIABLE, "")) in ("", NO_DRILL):
        if _is_under_drill():
            raise PolicyError(
                f'this process {LOST_VARIABLE}, so it would open the real run "{policy.run}". Pass the '
                f"variable on, as with sudo --preserve-env={DRILL_VARIABLE}, or run the drill inside "
                "the wrapper"
            )
        return policy
    try:
        with open(path, "rb") as file:
            override = DrillOverride.model_validate_json(file.read(MAX_SIZE))
    except (OSError, ValidationError):
        raise PolicyError(
            f"{DRILL_VARIABLE} names {path}, where no drill was found: it has ended, or is another "
            "machine's or user's. Outside a drill, unset the variable"
        ) from None
    return override.applied_to(policy)


def _is_under_drill() -> bool:
    with suppress(OSError, ValueError):
        if LOCKS_UNDER_DRILL in resource.getrlimit(RLIMIT_LOCKS):
            return True
    process = "self"
    with suppress(OSError, IndexError):
        while process != "0":
            with open(f"/proc/{process}/stat", errors="replace") as stat:
                name, _, fields = stat.read().partition("(")[2].rpartition(")")
            if name == SUPERVISOR_NAME:
                return True
            process = fields.split()[1]
    return False
