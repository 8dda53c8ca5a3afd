"""Removes what is left of a run on a node's tier once it holds no copies."""

from collections.abc import Container
from contextlib import suppress

from tierctl.engine.run import Run
from tierctl.engine.slots import remove_orphans
from tierctl.errors import TierError
from tierctl.tiers import layout


def tidy_node_tier(run: Run, name: str, elsewhere: Container[str]) -> None:
    """`elsewhere` are the names of the marks that a tier which stays has too."""
    tier = run.tiers[name]
    with suppress(TierError):
        if tier.driver.in_memory:
            remove_orphans(tier)
        listing = run.listing(name)
        if listing.error or listing.copies or listing.unreadable or listing.leases:
            return
        for mark in listing.marks:
            if mark in elsewhere:
                tier.remove_mark(mark)
        if not any(entry.name == layout.POOL for entry in tier.list_folder()):
            tier.tidy()
