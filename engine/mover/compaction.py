"""Replaces the marks of a run's older generations with a summary, once in each job."""

from collections.abc import Iterable

from tierctl.engine.storage.run import Run
from tierctl.errors import Error
from tierctl.policies.planning.compaction import next_summary
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.format.summary import Summary, may_be_summary
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring


def compact(run: Run, inventory: Inventory, *, leads: bool) -> None:
    """Makes a summary if one is due, and stores it on this mover's tiers that have marks which it replaces.

    The planner copies it to the other tiers, like any mark. A failure loses nothing, and the next job
    tries again.
    """
    summaries = inventory.marks.summaries
    if leads or run.home.driver.per_node:
        with ignoring(Error, doing="summarizing the marks of earlier jobs"):
            if summary := next_summary(inventory):
                run.home.add_mark(summary)
                run.known_marks[summary.name] = summary
                summaries = [summary]
    for name in run.listed(inventory):
        tier = run.tiers[name]
        if tier.driver.per_node or (leads and (tier is run.home or run.policy.tier(name).promote == "auto")):
            for summary in summaries:
                with ignoring(Error, doing="removing the marks that a summary replaces"):
                    if tier.replaced_by(summary):
                        tier.add_mark(summary)


def copy_marks(run: Run, marks: Iterable[Mark], tier: Tier) -> None:
    """Writes marks to a tier, and a summary in place of those that it has replaced since they were planned.

    Checkpoints wait for their tier's marks, and a long history would take minutes to write.
    """
    written: set[str] = set()
    for mark in marks:
        names = sorted(filter(may_be_summary, list(run.known_marks)), reverse=True)
        known = map(run.known_marks.get, names)
        new = next((each for each in known if isinstance(each, Summary) and each.replaces(mark.name)), mark)
        if new.name not in written:
            tier.add_mark(new)
            written.add(new.name)
