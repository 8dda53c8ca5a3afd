"""The steps that make it safe for a new copy to rely on components, which other copies may share.

A writer holds its write lease, and then waits for the components' deleters. A deleter holds its delete lease,
and then looks for writers, and for copies that need the component. So one of them always notices the other.
"""

import time
from collections.abc import Collection, Iterable
from functools import cached_property

from tierctl.errors import Corrupt, Frozen, Missing, NewerFormat, TierError
from tierctl.tiers import layout
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.listing import UNCLAIMED_GRACE_PERIOD
from tierctl.tiers.util.log import ignoring, log


class Components:
    """The components of a copy that is being written. A copy of weights is a component itself."""

    def __init__(self, files: CopyFiles) -> None:
        self.ids = set(filter(layout.is_component_id, [files.checkpoint, *files.components]))
        self.found_damaged: set[str] = set()
        """The components in which this writer has found a bad file."""
        self._files = files
        self._tier = files.tier
        self._in_use: dict[str, bool] = {}
        self._known_damaged: set[str] | None = None

    def wait_for_deleters(self, listed: Iterable[Lease] | None = None) -> set[str]:
        """Wait until nobody deletes the components. Returns those that were known to be damaged then.

        `listed` has the tier's leases, if the caller has listed them since it took its write lease.
        """
        if self._known_damaged is None:
            if listed is None:
                listed = self._tier.leases() if self.ids else ()
            leases = [each for each in listed if each.checkpoint in self.ids]
            for id in {lease.checkpoint for lease in leases if lease.purpose == "delete"}:
                self._tier.wait_for_leases(id, lambda lease: lease.purpose == "delete")
            self._known_damaged = {lease.checkpoint for lease in leases if lease.purpose == "damage"}
        return self._known_damaged

    @property
    def damaged(self) -> set[str]:
        return self.wait_for_deleters() | self.found_damaged

    def report_damage(self, base: str, error: Corrupt) -> None:
        """Record the damage, since other copies rely on the base and this writer may fail to repair it."""
        log.warning("%s; other checkpoints share it, and it is being written again", error)
        self.found_damaged.add(base)
        with ignoring(TierError, doing="recording that a base is damaged"):
            self._tier.note_damage(base)

    def is_in_use(self, id: str) -> bool:
        """Whether a sealed copy has this component's files, which were therefore checked once."""
        if id in self.ids and id not in self._in_use:
            users = [id] if layout.is_weights_id(id) else self._newest_first
            self._in_use[id] = any(self._has_files_in(user, id) for user in users)
        return self._in_use.get(id, False)

    @cached_property
    def _newest_first(self) -> list[str]:
        names = (entry.name for entry in self._tier.list_folder())
        ids = filter(layout.has_manifest, names)
        return sorted(ids, key=lambda id: layout.parse_id(id)[1], reverse=True)

    def _has_files_in(self, user: str, component: str) -> bool:
        with ignoring(Missing, Corrupt, Frozen, NewerFormat, doing=f"looking for a user of {component}"):
            copy = self._tier.manifest(user)
            return copy.compression == self._files.compression and component in (user, *copy.components)
        return False

    def delete_temporaries(self, names: Iterable[str]) -> None:
        """Delete what killed writers left among these files, unless another writer may be using it."""
        if temporaries := list(filter(layout.is_temporary, names)):
            own, now = self._files.checkpoint, time.time()
            writers = (each for each in self._tier.leases() if each.purpose == "write")
            if all(each.checkpoint == own or not each.is_live(now) for each in writers):
                self._tier.delete_files(own, temporaries)

    def seal(self, copy: Manifest, repaired: Collection[str]) -> None:
        """Seal the copy's weights, and then the copy. The components in `repaired` are intact again."""
        if copy.components and not self._tier.driver.per_node:
            self._announce(copy.id)
        if copy.weights and not (copy.is_weights_only or copy.joined):
            self._tier.seal(copy.weights_only())
        self._tier.seal(copy)
        for id in repaired:
            self._tier.remove_leases(id, "damage")

    def _announce(self, id: str) -> None:
        """Leave a lease that keeps the components for as long as another machine may not see the manifest."""
        now = time.time()
        self._tier.add_lease(Lease(id, "sealed", int(now + UNCLAIMED_GRACE_PERIOD)))
        for lease in self._tier.leases():
            if lease.purpose == "sealed" and not lease.is_live(now):
                self._tier.remove_lease(lease)
