"""Finds the marks that other processes have written to a tier since it was listed."""

from collections.abc import MutableMapping

from tierctl.errors import Corrupt, Error, Missing, NewerFormat
from tierctl.tiers.format.marks import Mark, Receipt, Start
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring


def new_mark_names(tier: Tier, inventory: Inventory) -> list[str]:
    """The tier's marks that the inventory lacks, except receipts, which change with each copy."""
    known = {*inventory.marks.by_name, *inventory.unreadable_marks}
    return [n for n in tier.mark_names() if n not in known and not n.startswith(f"{Receipt.kind}-")]


def learn_new_starts(tier: Tier, known: MutableMapping[str, Mark]) -> None:
    """Add the tier's new `Start` marks to `known`. Errors are left for the next listing to report."""
    with ignoring(Error, doing="looking for new generations"):
        for name in tier.mark_names():
            if name not in known and name.startswith(f"{Start.kind}-"):
                # One unreadable mark must not hide a competing writer's `Start` mark.
                with ignoring(Corrupt, NewerFormat, Missing, doing="reading a new mark"):
                    known[name] = tier.mark(name)
