"""The copies from which one checkpoint is read: their leases, and the faults that reads have met."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TypeVar

from tierctl.engine.storage.read_errors import OnAnotherNode, combined_error
from tierctl.errors import Corrupt, Denied, Error, Full, Missing, NewerFormat, TierError, Unreachable
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format.leases import Purpose
from tierctl.tiers.format.manifest import File, Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log

_DELETER_TIMEOUT = 10.0
_LAG_TIMEOUT = 5.0

T = TypeVar("T")


class LeasedCopies:
    """The base class of `Reader`. It leases each copy when that is first needed, and records its faults."""

    def __init__(
        self,
        checkpoint: Manifest,
        tiers: Sequence[Tier],
        *,
        purpose: Purpose = "read",
        unsealed: bool = False,
        records_damage: bool = True,
        route: Callable[[int], Sequence[Tier]] | None = None,
        leased: Mapping[str, Manifest] | None = None,
        same_base: Mapping[Tier, str] | None = None,
    ) -> None:
        """With `records_damage`, a damaged copy gets a "damage" lease when the reader closes.

        `unsealed` reads back a copy that the caller is writing, with `checkpoint` as its manifest. `route`
        returns the tiers for a part, if they differ by part. `leased` has the copies that another rank has
        leased for this one. `same_base` has, for other tiers, the id of a copy with this checkpoint's base.
        """
        self.checkpoint = checkpoint
        self.served: Counter[str] = Counter()
        """The bytes that were read from each tier."""
        self.faults: dict[str, Error] = {}
        """The first fault of each tier that had one."""
        self.tiers = list(tiers)
        """The tiers, including those that `route` has added so far."""
        self.same_base = same_base or {}
        self._route = route
        self._leased = leased or {}
        self._lag_deadline: float | None = None
        self._purpose: Purpose = purpose
        self._records_damage = records_damage and not unsealed
        self._lock = threading.Lock()
        self._leases = ExitStack()
        self._copies = {tier.name: checkpoint for tier in tiers if unsealed} | dict(self._leased)
        self._damaged: set[tuple[Tier, str]] = set()
        """The tier and the folder of each file that had bad bytes."""
        self._down: dict[str, Error] = {}

    def __exit__(self, *_: object) -> None:
        for tier, folder in self._damaged if self._records_damage else ():
            if not tier.driver.in_memory:
                with ignoring(TierError, doing="recording that a copy is damaged"):
                    tier.note_damage(folder)
        self._leases.close()

    def damaged_folders(self, tier: Tier) -> set[str]:
        """The ids of the copy and the components in which it has found bad bytes on that tier."""
        return {folder for other, folder in self._damaged if other is tier}

    def lease_copies(self, tiers: Sequence[Tier]) -> dict[str, Manifest]:
        """Lease the copies on these tiers now, and return their manifests.

        It raises only if every tier of this reader has failed.
        """
        copies, failures = {}, []
        for tier in tiers:
            try:
                copies[tier.name] = self._copy_on(tier)
            except Error as error:
                failures.append(self._record_fault(tier, error))
        if len(failures) == len(self.tiers):
            raise combined_error(self.checkpoint.step, failures)
        return copies

    def warn_of_faults(self) -> None:
        """Log a warning for each tier that had a fault. Call it after all reads have succeeded."""
        for fault in self.faults.values():
            advice = '; run "tierctl verify --repair" to repair this one'
            log.warning("%s; read from another copy%s", fault, advice if isinstance(fault, Corrupt) else "")

    def _count(self, tier: Tier, size: int) -> None:
        with self._lock:
            self.served[tier.name] += size

    def _tiers_for(self, part: int) -> Sequence[Tier]:
        if self._route is None:
            return self.tiers
        with self._lock:
            tiers = self._route(part)
            self.tiers += [tier for tier in tiers if tier not in self.tiers]
        return tiers

    def _retry_missing(self, tier: Tier, read: Callable[[], T]) -> T:
        """Call `read`, and retry a missing file for a few seconds if another rank has seen the copy.

        On a shared file system, a file may become visible later on this node than on another.
        """
        while True:
            try:
                return read()
            except Missing as error:
                if tier.name not in self._leased:
                    raise
                self._lag_deadline = self._lag_deadline or time.monotonic() + _LAG_TIMEOUT
                if time.monotonic() > self._lag_deadline:
                    raise
                log.debug("retrying a read, since another rank has seen the copy: %s", error)
            time.sleep(0.1)

    def _copy_with_part(self, tier: Tier, part: int) -> Manifest:
        if part not in (copy := self._copy_on(tier)).parts_here:
            raise OnAnotherNode(f'tier "{tier.name}" has the part of rank {part} on another node')
        return copy

    def _copy_on(self, tier: Tier) -> Manifest:
        """The manifest of the copy on that tier. The first call also leases the copy."""
        with self._lock:
            if tier.name in self._down:
                raise self._down[tier.name]
            if tier.name not in self._copies:
                try:
                    copy = tier.manifest(self.same_base.get(tier, self.checkpoint.id))
                    self._lease(tier, CopyFiles.of(tier, copy).checkpoint)
                except Unreachable as error:
                    self._down[tier.name] = error
                    raise
                self._copies[tier.name] = copy
            return self._copies[tier.name]

    def _lease(self, tier: Tier, id: str) -> None:
        """Lease the copy's own folder. No component is deleted while a sealed copy needs it."""
        with ignoring(Denied, Full, doing="taking a read lease"):  # The checksums protect a read without one.
            others = self._leases.enter_context(tier.leased(id, self._purpose))
            if any(lease.purpose == "delete" for lease in others):
                deadline = time.monotonic() + _DELETER_TIMEOUT
                tier.wait_for_leases(id, lambda lease: lease.purpose == "delete", deadline)

    def _record_fault(self, tier: Tier, error: Error, item: File | int | None = None) -> Error:
        """Record a tier's failure to give a file or a part's record, and return the error to report for it.

        A file that is missing from a sealed copy counts as damage, unless the whole copy was deleted
        meanwhile.
        """
        if isinstance(error, OnAnotherNode):
            return error
        is_first_fault = tier.name in self._copies and tier.name not in self.faults
        if is_first_fault and isinstance(error, Missing | Corrupt):
            with ignoring(TierError, NewerFormat, doing="checking whether a copy has been deleted"):
                if (own := self._copies[tier.name]) is not self.checkpoint and not tier.has(own.id):
                    error = self._down[tier.name] = Missing(f'tier "{tier.name}": the copy has been deleted')
        if isinstance(error, Missing):
            if tier.name not in self._copies or tier.name in self._down:
                return error
            error = Corrupt(str(error))
        if isinstance(error, Corrupt) and item is not None and (copy := self._copies.get(tier.name)):
            self._damaged.add((tier, CopyFiles.of(tier, copy).folder_of(item)))
        if isinstance(error, Unreachable):
            self._down.setdefault(tier.name, error)
        if self.faults.setdefault(tier.name, error) is error:
            log.debug("a read of step %d failed: %s", self.checkpoint.step, error)
        return error
