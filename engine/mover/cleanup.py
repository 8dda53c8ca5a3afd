"""Finds and removes the files that belong to no copy, and that the planner therefore does not see."""

import time
from collections.abc import Container, Iterator
from contextlib import suppress

from tierctl.engine.memory.slots import remove_orphans
from tierctl.engine.storage.run import Run
from tierctl.errors import Missing, TierError
from tierctl.tiers import layout
from tierctl.tiers.format.run_marks import RunMarks
from tierctl.tiers.listing import UNCLAIMED_GRACE_PERIOD
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring


def stale_temporary_files(tier: Tier) -> Iterator[str]:
    """Yields the temporary files of marks, leases, journal pages and policies left by killed writers.

    They have no lease, so only their age shows that nobody is writing them.
    """
    for folder in ("", f"{layout.MARKS}/", f"{layout.LEASES}/", f"{layout.JOURNAL}/"):
        for name in filter(layout.is_temporary, (folder + entry.name for entry in tier.list_folder(folder))):
            with suppress(Missing):
                if (written := tier.modified(name)) and time.time() - written > UNCLAIMED_GRACE_PERIOD:
                    yield name


def tidy_node_tier(run: Run, name: str, elsewhere: Container[str]) -> None:
    """Removes the run from a per-node tier, if the tier holds no copy or lease of it any more.

    Of the marks, it removes only those that a persistent tier has too: those named in `elsewhere`, and those
    in a summary that is.
    """
    tier = run.tiers[name]
    with ignoring(TierError, doing=f'tidying tier "{name}"'):
        if tier.driver.in_memory:
            remove_orphans(tier)
        listing = run.listing(name)
        if listing.error or listing.copies or listing.unreadable or listing.leases or listing.components:
            return
        stored = RunMarks(mark for name, mark in list(run.known_marks.items()) if name in elsewhere)
        for mark in tier.mark_names():
            if (mark in listing.marks and mark in elsewhere) or stored.is_summarized(mark):
                tier.remove_mark(mark)
        if not any(entry.name == layout.POOL for entry in tier.list_folder()):
            tier.tidy()
