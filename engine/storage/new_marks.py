"""Looks for the marks that others have put on a tier since it was listed."""

from collections.abc import Container, MutableMapping
from contextlib import suppress

from tierctl.errors import Corrupt, Error, Missing, NewerFormat
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier


def new_mark_names(tier: Tier, inventory: Inventory) -> list[str]:
    """Other than receipts, which come and go with every copy."""
    known = {*inventory.marks.by_name, *inventory.unreadable_marks}
    return [name for name in _names_beyond(tier, known) if not name.startswith("receipt-")]


def learn_new_starts(tier: Tier, known: MutableMapping[str, Mark]) -> None:
    """Those that can be read. A listing tells of the rest, and of a tier that is down."""
    with suppress(Error):
        for name in _names_beyond(tier, known):
            if name.startswith("start-"):
                with suppress(Corrupt, NewerFormat, Missing):  # It must not hide a rival's.
                    known[name] = tier.mark(name)


def _names_beyond(tier: Tier, known: Container[str]) -> list[str]:
    return [name for name in tier.mark_names() if name not in known]
