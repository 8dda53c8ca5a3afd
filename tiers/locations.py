"""Detects two tiers that are the same storage location, where one copy would be counted as two.

Comparing paths is not enough: a bucket can have many endpoints, and an export many mounts. The check
therefore writes a file through one tier and looks for it through the other. Nothing about a location is
stored, so a tier can be renamed, and a run's folder can be copied to another tier.
"""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from functools import partial
from itertools import combinations
from typing import NamedTuple

from tierctl.errors import Denied, Full, Missing, PolicyError, TierError
from tierctl.tiers import layout
from tierctl.tiers.drivers.folders import nearest_folder
from tierctl.tiers.drivers.mounts import DISK_TYPES, MEMORY_TYPES, mount_of
from tierctl.tiers.format.leases import this_process
from tierctl.tiers.inventory import Listing
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import spawn
from tierctl.tiers.watchdog import Hung

_LOCAL_TYPES = DISK_TYPES | MEMORY_TYPES | {"overlay"}
_TIMEOUT = 5.0
"""Seconds to wait for the check after a listing. If it times out, `check_deletion` still protects copies."""


class FolderId(NamedTuple):
    """Identifies a folder across links and bind mounts, even before it exists."""

    device: int
    inode: int
    rest: str
    """The part of the path that does not exist yet."""


def folder_of(path: str, run: str) -> str | None:
    """The run's folder in this machine's file system, or None if the tier is at a remote URL."""
    path = path.removeprefix("file://")
    return os.path.join(path, run) if os.path.isabs(path) else None


def folder_id(folder: str) -> FolderId:
    existing = nearest_folder(real := os.path.realpath(folder))
    status = os.stat(existing)
    return FolderId(status.st_dev, status.st_ino, os.path.relpath(real, existing))


class Locations:
    """Checks the tiers of one run against each other. A pair that is shown to differ is not checked again."""

    def __init__(self, tiers: Mapping[str, Tier]) -> None:
        self._tiers = tiers
        self._separate: set[frozenset[str]] = set()

    def check(self, listings: Mapping[str, Listing], *, also_empty: bool = False) -> None:
        """Raise PolicyError if two of the listed tiers are one location.

        It writes a test file only if both tiers have a copy with the same modification time. A caller that
        is about to write passes `also_empty`, which also tests pairs of shared tiers that have no copies.
        """
        listed = [tier for name, tier in self._tiers.items() if name in listings and not listings[name].error]
        checks = []
        for a, b in combinations(listed, 2):
            ours, theirs = ({*listings[t.name].copies, *listings[t.name].unreadable} for t in (a, b))
            is_new = also_empty and not (ours or theirs or a.driver.per_node or b.driver.per_node)
            if frozenset((a.name, b.name)) not in self._separate and (ours & theirs or is_new):
                checks.append(spawn(partial(self._compare, a, b, max(ours & theirs, default=None))))
        for check in wait(checks, _TIMEOUT).done:
            with ignoring(TierError, doing="comparing the locations of two tiers"):
                check.result()

    def check_all(self, names: Iterable[str]) -> None:
        """Raise PolicyError if two of these tiers are one location. It tests every pair, even empty ones."""
        for a, b in combinations((self._tiers[name] for name in names), 2):
            try:
                self._compare(a, b, None)
            except TierError as error:
                log.warning('tiers "%s" and "%s" could not be compared: %s', a.name, b.name, error)

    def check_deletion(self, tier: Tier, checkpoint: str, holders: Iterable[str]) -> None:
        """Raise PolicyError if the copy to be deleted is also the copy on one of the `holders`.

        The caller holds the delete lease, which serves as the file to look for. Raises TierError if a
        holder does not answer.
        """
        for other in (self._tiers[name] for name in holders if name != tier.name and name in self._tiers):
            if frozenset((tier.name, other.name)) in self._separate or self._differ_as_folders(tier, other):
                continue
            leases = [
                each for each in tier.leases_for(checkpoint, "delete") if each.process == this_process()
            ]
            if not leases:  # The tier is too full for a lease.
                self._compare(tier, other, checkpoint)
            elif any(_exists(other, f"{layout.LEASES}/{lease.name}") for lease in leases):
                raise _same_location_error(tier, other)
            elif _have_same_time(tier, other, checkpoint):
                self._probe(tier, other)  # A FUSE mount may be slow to show what others write.
            else:
                self._separate.add(frozenset((tier.name, other.name)))

    def _compare(self, a: Tier, b: Tier, checkpoint: str | None) -> None:
        if not self._differ_as_folders(a, b) and (checkpoint is None or _have_same_time(a, b, checkpoint)):
            self._probe(a, b)

    def _differ_as_folders(self, a: Tier, b: Tier) -> bool:
        """Whether the tiers are known to differ without a test file. Raises PolicyError for one folder.

        Device and inode numbers prove a difference only on local file systems, not on network mounts.
        """
        if (a.driver.in_memory or b.driver.in_memory) and a.driver.per_node != b.driver.per_node:
            return True  # Freeing a slot must not wait for a shared tier.
        first, is_first_local = _identify(a)
        second, is_second_local = _identify(b)
        if first and first == second:
            raise _same_location_error(a, b)
        if differ := is_first_local and is_second_local:
            self._separate.add(frozenset((a.name, b.name)))
        return differ

    def _probe(self, a: Tier, b: Tier) -> None:
        """Write a file through each tier, and look for it through the other.

        Both directions are needed, since one tier may cache listings, be read-only or be full.
        """
        failures = []
        for source, other in ((a, b), (b, a)):
            try:
                if _is_write_visible(source, other):
                    raise _same_location_error(a, b)
            except (Denied, Full) as error:
                failures.append(error)
        if len(failures) < 2:
            self._separate.add(frozenset((a.name, b.name)))
        elif full := [error for error in failures if isinstance(error, Full)]:
            raise Full(f'{full[0]}; one empty file is needed to tell tier "{a.name}" from tier "{b.name}"')


def _identify(tier: Tier) -> tuple[FolderId | None, bool]:
    """The id of the tier's folder, if it has one, and whether that is on a local file system."""
    if not (folder := folder_of(tier.driver.path, tier.run)):
        return None, False
    return tier.watchdog.call(lambda: (folder_id(folder), mount_of(folder).type in _LOCAL_TYPES))


def _have_same_time(a: Tier, b: Tier, checkpoint: str) -> bool:
    """Whether the two manifests could be one file, judging by their mtimes. Many stores round to seconds."""
    try:
        first, second = (tier.modified(f"{checkpoint}/{layout.MANIFEST}") for tier in (a, b))
    except Missing:
        return False
    if first is None or second is None:
        return True
    return abs(first - second) < (1e-3 if first % 1 and second % 1 else 1)


def _is_write_visible(source: Tier, other: Tier) -> bool:
    """Whether a file that is written through `source` can be seen through `other`."""
    name = layout.temporary_name()
    is_hung = False
    is_new = not source.list_folder()
    try:
        source.write(name, b"")
        return _exists(other, name)
    except Hung:
        is_hung = source.watchdog.is_stuck
        raise
    finally:
        if not is_hung:
            with ignoring(TierError, doing="removing the file that compares two tiers"):
                source.delete(name)
                if is_new:
                    source.tidy()


def _exists(tier: Tier, name: str) -> bool:
    """Whether a file exists. It looks the file up by name, which bypasses a cached listing.

    It falls back to a listing, since S3 answers "denied" for an absent key to a reader with limited rights.
    """
    try:
        if tier.modified(name) is not None:
            return True
    except Missing:
        return False
    except Denied as error:
        log.debug("listing the folder, since asking by name failed: %s", error)
    folder, _, file = name.rpartition("/")
    return any(entry.name == file for entry in tier.list_folder(folder))


def _same_location_error(a: Tier, b: Tier) -> PolicyError:
    return PolicyError(
        f'tiers "{a.name}" and "{b.name}" are both at {a.locate()}, which the second reaches as '
        f"{b.locate()}; give each its own path, or remove one from the policy"
    )
