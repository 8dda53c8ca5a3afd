"""The lease with which a drill keeps its script from opening the real run.

See `engine/operations/drill/launcher_guard.py`.
"""

import os
from collections.abc import Mapping

from tierctl.errors import Refused
from tierctl.policies.config.drill_override import DRILL_VARIABLE, LOST_VARIABLE, NO_DRILL
from tierctl.tiers import layout
from tierctl.tiers.inventory import Listing

DRILL_LEASE = layout.scratch_id("d" * 8)


def refuse_during_drill(run: str, listings: Mapping[str, Listing]) -> None:
    """Raise Refused if a drill holds the lease on `run`, unless `DRILL_VARIABLE` marks this job as real."""
    leased = {lease.checkpoint for listing in listings.values() for lease in listing.leases}
    if DRILL_LEASE in leased and os.environ.get(DRILL_VARIABLE) != NO_DRILL:
        raise Refused(
            f'a drill of the run "{run}" has just started its script through ssh, a container or a '
            f"scheduler, and this may be that script, which {LOST_VARIABLE}. If this is a real job, start "
            f"it with {DRILL_VARIABLE}={NO_DRILL}"
        )
