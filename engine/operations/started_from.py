"""Finds the source from which a checkpoint's history was started."""

from tierctl.policies.planning.lineage import line_through
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Start
from tierctl.tiers.inventory import Inventory


def source_of(inventory: Inventory, checkpoint: Manifest) -> str | None:
    """Describes that source, if there was one. It is in a start mark, which outlives every prune."""
    sources = {start.generation: start.source for start in inventory.marks.of(Start)}
    newest_first = reversed(line_through(checkpoint))
    return next(filter(None, (sources.get(position.generation) for position in newest_first)), None)
