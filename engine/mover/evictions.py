"""Records in the run's marks that a copy was given up while another tier still wanted it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tierctl.engine.storage.run import Run
from tierctl.errors import TierError
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.eviction import eviction_mark
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log


@contextmanager
def recording_eviction(run: Run, action: Delete, inventory: Inventory) -> Iterator[None]:
    """Around the deletion. The mark comes first, unless only the deletion makes room for it.

    A tier that takes over the checkpoint gets the mark too, so that it does not delete its copy.
    """
    if not action.wanted_by:
        yield
        return
    mark = eviction_mark(action, inventory)
    names = {action.tier, *(tier for tier, id in action.relies_on if id == action.subject)}
    refusing = [name for name in sorted(names) if not _add(run.tiers[name], mark)]
    yield
    refusing = [name for name in refusing if not _add(run.tiers[name], mark)]
    if len(refusing) == len(names):
        others = (run.tiers[name] for name in run.listed(inventory) if name not in names)
        if not any(_add(tier, mark) for tier in others):
            log.warning("no tier could record that %s was given up", action.subject)


def _add(tier: Tier, mark: Mark) -> bool:
    try:
        tier.add_mark(mark)
    except TierError as error:
        log.debug("%s", error)
        return False
    return True
