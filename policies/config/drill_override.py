"""Keeps a script under drill away from real runs, however it names its policy."""

import os
import resource
from contextlib import suppress

from pydantic import BaseModel, ConfigDict, ValidationError

from tierctl.errors import PolicyError
from tierctl.policies.config.env_vars import MAX_SIZE
from tierctl.policies.config.schema import Policy

DRILL_VARIABLE = "TIERCTL_DRILL"
"""Names a file with a Diversion, for all that `tierctl drill -- COMMAND` starts."""
NO_DRILL = "no"
"""As the variable's value, says that a job is a real one."""
LOST_VARIABLE = f"was started by a drill and has lost {DRILL_VARIABLE}"
"""In each refusal of such a script, where the drill looks for it."""

# Two marks that a cleared environment does not remove. The supervisor stays an ancestor of all that the
# command starts, also under sudo. The limit, unused since Linux 2.4, also reaches into a PID namespace.
SUPERVISOR_NAME = "tierctl-drill"
RLIMIT_LOCKS, LOCKS_UNDER_DRILL = 10, 2_147_480_311


class DrillOverride(BaseModel):
    """The script gets `scratch` in place of the policy of `run`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    run: str
    scratch: Policy
    allowed: tuple[str, ...] = ()
    """Other runs, which the script gets as they are."""

    def applied_to(self, policy: Policy) -> Policy:
        if policy.run == self.run:
            return self.scratch
        if policy.run in (self.scratch.run, *self.allowed):
            return policy
        raise PolicyError(
            f'this is a drill of the run "{self.run}", and the script opens the run "{policy.run}". Give the '
            "drill the script's policy; or, if the script only reads that run, name it with --allow-run"
        )


def diverted(policy: Policy) -> Policy:
    """The policy that this process is to use. Raises PolicyError where a drill allows it none."""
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
            diversion = DrillOverride.model_validate_json(file.read(MAX_SIZE))
    except (OSError, ValidationError):
        raise PolicyError(
            f"{DRILL_VARIABLE} names {path}, where no drill is to be found: it has ended, or is another "
            "machine's or user's. Outside a drill, unset the variable"
        ) from None
    return diversion.applied_to(policy)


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
