"""The steps that make it safe for a new copy to rely on components, which other copies may share.

A writer holds its write lease, and then waits for the components' deleters. A deleter holds its delete lease,
and then looks for writers, and for copies that need the component. So one of them always notices the other.
"""

import time
from collections.abc import Collection

from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.listing import UNCLAIMED_GRACE_PERIOD
from tierctl.tiers.tier import Tier


def wait_for_components(files: CopyFiles) -> set[str]:
    """Wait until nobody deletes the copy's components. Returns those that are known to be damaged."""
    leases = [each for each in files.tier.leases() if each.checkpoint in files.components]
    for id in {lease.checkpoint for lease in leases if lease.purpose == "delete"}:
        files.tier.wait_for_leases(id, lambda lease: lease.purpose == "delete")
    return {lease.checkpoint for lease in leases if lease.purpose == "damage"}


def seal_with_components(tier: Tier, copy: Manifest, repaired: Collection[str]) -> None:
    """Seal the copy's weights, and then the copy. The components in `repaired` are intact again."""
    if copy.components and not tier.driver.per_node:
        _announce(tier, copy.id)
    if copy.weights and not (copy.is_weights_only or copy.joined):
        tier.seal(copy.weights_only())
    tier.seal(copy)
    for id in repaired:
        tier.remove_leases(id, "damage")


def _announce(tier: Tier, id: str) -> None:
    """Leave a lease that keeps the components for as long as another machine may not see the manifest."""
    now = time.time()
    tier.add_lease(Lease(id, "sealed", int(now + UNCLAIMED_GRACE_PERIOD)))
    for lease in tier.leases():
        if lease.purpose == "sealed" and not lease.is_live(now):
            tier.remove_lease(lease)
