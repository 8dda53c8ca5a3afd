"""Checks the sizes of the copies that a deletion relies on, from the listing that it makes anyway."""

from collections.abc import Mapping

from tierctl.engine.mover.deletion import UnderLease
from tierctl.engine.storage.run import Run
from tierctl.errors import Corrupt, Missing
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.tasks import Place
from tierctl.tiers import layout
from tierctl.tiers.driver import Stat
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.scan import FROM_COPIES


def checked_by_scan(run: Run, action: Delete) -> list[Place]:
    """The copies of which only the sizes are checked, and whose tier shows those in a scan."""
    places = (place for place in action.relies_on if place not in action.read_back)
    return [place for place in places if run.tiers[place[0]].can_scan(FROM_COPIES)]


def looks_intact(run: Run, place: Place, inventory: Inventory, seen: UnderLease) -> bool:
    """Whether the copy is the planned one, has no known damage, and has files that add up to its size."""
    tier, id = run.tiers[place[0]], place[1]
    try:
        copy = seen.copies(tier).manifest(id)
    except (Missing, Corrupt):
        return False
    folders, planned = [id, *copy.components], inventory[tier.name].copies.get(id)
    if any(lease.purpose == "damage" for lease in seen.leases(tier, *folders)):
        return False
    if planned and not {*planned.parts_here} <= {*copy.parts_here}:
        return False
    return sum(_size_of_data(seen.copies(tier).scan(folder) or {}) for folder in folders) == copy.footprint


def _size_of_data(files: Mapping[str, Stat]) -> int:
    """The bytes of the data files and records among the files of a folder."""
    names = (name for name in files if layout.is_own_file(name) and not layout.is_temporary(name))
    return sum(files[n].size for n in names if n.partition("/")[0] not in (layout.MANIFEST, layout.NOTES))
