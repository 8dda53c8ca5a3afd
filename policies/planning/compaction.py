"""Decides when a summary replaces the marks of a run's older generations, and which marks those are."""

from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers.format.marks import Finish, Start
from tierctl.tiers.format.summary import Summary, summarize
from tierctl.tiers.inventory import Inventory

MOST_STARTS = 12
"""With more start marks than this outside the summaries, a new summary is due."""
KEPT_STARTS = 4


def next_summary(inventory: Inventory) -> Summary | None:
    """The summary that is due, if any. It has the earlier ones, and all but the newest generations."""
    marks = inventory.marks
    if len(marks.recent_starts) <= MOST_STARTS or inventory.newer_marks:
        return None
    limit = max([marks.recent_starts[KEPT_STARTS].generation, *(each.generation for each in marks.summaries)])
    old = [mark for mark in marks.current if isinstance(mark, Start | Finish) and mark.generation <= limit]
    old.sort(key=lambda mark: (mark.generation, mark.token))
    return summarize(marks.summaries, old, Lineage(inventory.with_weights).knowingly_abandoned(limit))
