"""Keeps a script under drill away from real runs, however it names its policy."""

import os

from pydantic import BaseModel, ConfigDict, ValidationError

from tierctl.errors import PolicyError
from tierctl.policies.expansion import MAX_SIZE
from tierctl.policies.schema import Policy

DRILL_VARIABLE = "TIERCTL_DRILL"
"""Names a file with a Diversion, for all that `tierctl drill -- COMMAND` starts."""


class Diversion(BaseModel):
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
    if not (path := os.environ.get(DRILL_VARIABLE)):
        return policy
    try:
        with open(path, "rb") as file:
            diversion = Diversion.model_validate_json(file.read(MAX_SIZE))
    except (OSError, ValidationError):
        raise PolicyError(
            f"{DRILL_VARIABLE} names {path}, where no drill is to be found: it has ended, or runs on another "
            "machine. Outside a drill, unset the variable"
        ) from None
    return diversion.applied_to(policy)
