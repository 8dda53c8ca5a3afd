"""The lease by which a drill keeps jobs from opening the real run. See `operations/drill/notice.py`."""

import os
from collections.abc import Mapping

from tierctl.errors import Refused
from tierctl.policies.config.drill_override import DRILL_VARIABLE, LOST_VARIABLE, NO_DRILL
from tierctl.tiers import layout
from tierctl.tiers.inventory import Listing

DRILL_LEASE = layout.scratch_id("d" * 8)


def refuse_during_drill(run: str, listings: Mapping[str, Listing]) -> None:
    """For a job that is opening `run`."""
    is_announced = any(
        lease.checkpoint == DRILL_LEASE for found in listings.values() for lease in found.leases
    )
    if is_announced and os.environ.get(DRILL_VARIABLE) != NO_DRILL:
        raise Refused(
            f'a drill of the run "{run}" has just started its script through ssh, a container or a '
            f"scheduler, and this may be that script, which {LOST_VARIABLE}. If this is a real job, start "
            f"it with {DRILL_VARIABLE}={NO_DRILL}"
        )
