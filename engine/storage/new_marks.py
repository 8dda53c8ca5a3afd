"""Finds the marks that other processes have written to a tier since it was listed."""

from collections.abc import MutableMapping

from tierctl.errors import Corrupt, Error, Missing, NewerFormat
from tierctl.tiers.format.marks import Mark, Receipt, Start
from tierctl.tiers.format.run_marks import RunMarks
from tierctl.tiers.format.summary import Summary, may_be_summary
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring


def new_mark_names(tier: Tier, inventory: Inventory) -> list[str]:
    """The tier's marks that the inventory lacks.

    Receipts are left out, since they change with each copy, and so are summaries of marks that it has.
    """
    marks = inventory.marks

    def is_known_summary(name: str) -> bool:
        with ignoring(Corrupt, NewerFormat, Missing, doing="reading a new mark"):
            return may_be_summary(name) and isinstance(new := tier.mark(name), Summary) and marks.has_all(new)
        return False

    names = (n for n in tier.mark_names() if not (marks.has(n) or n in inventory.unreadable_marks))
    return [name for name in names if not (name.startswith(f"{Receipt.kind}-") or is_known_summary(name))]


def learn_new_starts(tier: Tier, known: MutableMapping[str, Mark]) -> None:
    """Add the tier's new `Start` marks to `known`. Errors are left for the next listing to report."""
    with ignoring(Error, doing="looking for new generations"):
        marks = RunMarks(list(known.values()))
        for name in tier.mark_names():
            if name.startswith(f"{Start.kind}-") and not marks.has(name):
                # One unreadable mark must not hide a competing writer's `Start` mark.
                with ignoring(Corrupt, NewerFormat, Missing, doing="reading a new mark"):
                    known[name] = tier.mark(name)
