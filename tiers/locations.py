"""Refuses two tiers that are one storage location, where each would take the other's copy for a second.

Paths cannot show this: one bucket has many endpoints, and one export many mounts. So a file that is
written through one tier is looked for through the other. Nothing about a location is stored, which
leaves a tier free to be renamed, and a run's folder to be copied to another tier.
"""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from contextlib import suppress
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
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn
from tierctl.tiers.watchdog import Hung

_LOCAL_TYPES = DISK_TYPES | MEMORY_TYPES | {"overlay"}
_TIMEOUT = 5.0
"""For the check after a listing. The check before a deletion makes up for one that ran out of time."""


class FolderId(NamedTuple):
    """Equal for all paths to one folder, through links and bind mounts, even before it exists."""

    device: int
    inode: int
    rest: str
    """The part of the path that does not exist yet."""


def folder_of(path: str, run: str) -> str | None:
    """The run's folder in this machine's file system; None for a URL of anything else."""
    path = path.removeprefix("file://")
    return os.path.join(path, run) if os.path.isabs(path) else None


def folder_id(folder: str) -> FolderId:
    existing = nearest_folder(real := os.path.realpath(folder))
    about = os.stat(existing)
    return FolderId(about.st_dev, about.st_ino, os.path.relpath(real, existing))


class Locations:
    """Checks the tiers of one run against each other. A pair that is shown to differ is not checked again."""

    def __init__(self, tiers: Mapping[str, Tier]) -> None:
        self._tiers = tiers
        self._separate: set[frozenset[str]] = set()

    def check(self, listings: Mapping[str, Listing], *, also_empty: bool = False) -> None:
        """Raises PolicyError. It writes only to tiers whose copies have the same modification time.

        With `also_empty`, for a caller that is about to write, it also tries shared tiers without copies.
        """
        listed = [tier for name, tier in self._tiers.items() if name in listings and not listings[name].error]
        checks = []
        for a, b in combinations(listed, 2):
            ours, theirs = ({*listings[t.name].copies, *listings[t.name].unreadable} for t in (a, b))
            is_new = also_empty and not (ours or theirs or a.driver.per_node or b.driver.per_node)
            if frozenset((a.name, b.name)) not in self._separate and (ours & theirs or is_new):
                checks.append(spawn(partial(self._compare, a, b, max(ours & theirs, default=None))))
        for check in wait(checks, _TIMEOUT).done:
            try:
                check.result()
            except TierError as error:
                log.debug("two tiers could not be compared: %s", error)

    def check_all(self, names: Iterable[str]) -> None:
        """Raises PolicyError. It tries each pair of these tiers, whatever they hold."""
        for a, b in combinations((self._tiers[name] for name in names), 2):
            try:
                self._compare(a, b, None)
            except TierError as error:
                log.warning('tiers "%s" and "%s" could not be compared: %s', a.name, b.name, error)

    def check_deletion(self, tier: Tier, checkpoint: str, holders: Iterable[str]) -> None:
        """Raises PolicyError if the copy to be deleted is also the copy on one of the `holders`.

        The caller has the delete lease, which serves as the file to look for. Raises TierError if a
        holder does not answer.
        """
        for other in (self._tiers[name] for name in holders if name != tier.name and name in self._tiers):
            if frozenset((tier.name, other.name)) in self._separate or self._differ_as_folders(tier, other):
                continue
            leases = [s for s in tier.lasting(checkpoint, "delete") if s.process == this_process()]
            if not leases:  # The tier is too full for one.
                self._compare(tier, other, checkpoint)
            elif any(_exists(other, f"{layout.LEASES}/{lease.name}") for lease in leases):
                raise _refusal(tier, other)
            elif _have_one_time(tier, other, checkpoint):
                self._probe(tier, other)  # A FUSE mount may be slow to show what others write.
            else:
                self._separate.add(frozenset((tier.name, other.name)))

    def _compare(self, a: Tier, b: Tier, checkpoint: str | None) -> None:
        if not self._differ_as_folders(a, b) and (checkpoint is None or _have_one_time(a, b, checkpoint)):
            self._probe(a, b)

    def _differ_as_folders(self, a: Tier, b: Tier) -> bool:
        """The kernel knows this of its own disks, but not of what lies behind a network mount."""
        if (a.driver.in_memory or b.driver.in_memory) and a.driver.per_node != b.driver.per_node:
            return True  # Freeing a slot must not wait for a shared tier.
        (first, is_first_local), (second, is_second_local) = _identify(a), _identify(b)
        if first and first == second:
            raise _refusal(a, b)
        if differ := is_first_local and is_second_local:
            self._separate.add(frozenset((a.name, b.name)))
        return differ

    def _probe(self, a: Tier, b: Tier) -> None:
        """In both directions, since one tier may cache listings, be read-only or be full."""
        failures = []
        for source, other in ((a, b), (b, a)):
            try:
                if _shows_through(source, other):
                    raise _refusal(a, b)
            except (Denied, Full) as error:
                failures.append(error)
        if len(failures) < 2:
            self._separate.add(frozenset((a.name, b.name)))
        elif full := [error for error in failures if isinstance(error, Full)]:
            raise Full(f'{full[0]}; one empty file is needed to tell tier "{a.name}" from tier "{b.name}"')


def _identify(tier: Tier) -> tuple[FolderId | None, bool]:
    """Also gives whether the folder is on one of this machine's own file systems."""
    if not (folder := folder_of(tier.driver.path, tier.run)):
        return None, False
    return tier.watchdog.call(lambda: (folder_id(folder), mount_of(folder).type in _LOCAL_TYPES))


def _have_one_time(a: Tier, b: Tier, checkpoint: str) -> bool:
    """Whether the two manifests could be one file. Many stores give whole seconds."""
    try:
        first, second = (tier.modified(f"{checkpoint}/{layout.MANIFEST}") for tier in (a, b))
    except Missing:
        return False
    if first is None or second is None:
        return True
    return abs(first - second) < (1e-3 if first % 1 and second % 1 else 1)


def _shows_through(source: Tier, other: Tier) -> bool:
    name, is_hung = layout.temporary_name(), False
    is_new = not source.list_folder()
    try:
        source.write(name, b"")
        return _exists(other, name)
    except Hung:
        is_hung = source.watchdog.is_stuck
        raise
    finally:
        if not is_hung:
            with suppress(TierError):
                source.delete(name)
                if is_new:
                    source.tidy()


def _exists(tier: Tier, name: str) -> bool:
    """Asks by name, which gets past a cached listing. S3 hides absent keys from a limited reader."""
    try:
        if tier.modified(name) is not None:
            return True
    except Missing:
        return False
    except Denied as error:
        log.debug("%s", error)
    folder, _, file = name.rpartition("/")
    return any(entry.name == file for entry in tier.list_folder(folder))


def _refusal(a: Tier, b: Tier) -> PolicyError:
    return PolicyError(
        f'tiers "{a.name}" and "{b.name}" are both at {a.locate()}, which the second reaches as '
        f"{b.locate()}; give each its own path, or remove one from the policy"
    )
