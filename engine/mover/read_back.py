"""Checks the copies that a deletion relies on, and repairs them from the other copies."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from tierctl.engine.storage.copy_check import CopyCheck, Item, Stats, for_each_item, name_of
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import Progress, RateLimiter
from tierctl.errors import Corrupt, Error, Frozen, Missing, TierError
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.tasks import Place, Unrepaired
from tierctl.tiers import layout
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import for_each, pipeline

Meter = Callable[[str, int], AbstractContextManager[Progress | None]]
"""Opens a progress display, given a description and the total number of bytes."""
_PartStats = dict[int, dict[str, Stats]]
"""For each part that has been read back, the stats of its files by name."""

_VALID_FOR = 600.0
"""How many seconds a read-back stays cached for further deletions, unless the files change."""


class _Result(NamedTuple):
    """The cached read-back of one copy: its time, and each part's file stats from just before the read."""

    at: float
    parts: _PartStats


class ReadBacks:
    """Checks the copies that a deletion relies on, and caches the results.

    It checks the file sizes of each copy in the deletion's `relies_on`, and reads and verifies each copy in
    its `read_back`. A copy with a damage lease is one in which a reader has found bad bytes.

    It takes no read leases, to keep down the number of requests that many nodes send to a shared tier.
    """

    def __init__(self, run: Run, journal: Journal, meter: Meter) -> None:
        self._run = run
        self._journal = journal
        self._meter = meter
        self._results: dict[Place, _Result] = {}
        self._checked: dict[str, tuple[Inventory, set[tuple[Place, tuple[int, ...]]]]] = {}
        """For each tier: the inventory of its last batch of deletions, and the parts checked in the batch."""

    def is_due(self, action: Delete, inventory: Inventory) -> bool:
        """Whether `check` would have to read a copy back. It does no I/O."""
        return any(
            not self._cached(place, action).keys() >= set(_parts(action, place, inventory.with_weights))
            for place in action.read_back
        )

    def check(self, action: Delete, inventory: Inventory) -> None:
        """Checks the copies, and repairs those that are damaged.

        Raises Unrepaired for a copy that stays damaged, and TierError for one that is gone or unreachable.
        A copy to read back that has a damage lease raises Missing. A forced deletion, for which space has
        run out, instead rereads the parts that it needs from every copy with such a lease.
        """
        for name, id in list(self._results):
            if id not in inventory[name].copies:
                self._results.pop((name, id), None)
        known = {place: self._cached(place, action) for place in action.read_back}
        reused = {place: result.at for place, result in self._results.copy().items() if known.get(place)}
        began = time.monotonic()
        if self._checked.get(action.tier, (None,))[0] is not inventory:
            self._checked[action.tier] = inventory, set()
        checked = self._checked[action.tier][1]
        for place in dict.fromkeys((*action.relies_on, *action.read_back)):
            tier, parts = self._run.tiers[place[0]], _parts(action, place, inventory)
            has_damage_lease = (place in known or action.forced) and _is_damaged(tier, place[1], inventory)
            if has_damage_lease and not action.forced:
                raise Missing(f'the copy of {place[1]} on "{tier.name}" is damaged')
            if has_damage_lease:  # A save is waiting, and the needed parts may be intact or repairable.
                known[place] = {}
            if place in known or (place, parts) not in checked:
                self._check_copy(place, parts, known.get(place), has_damage_lease, inventory)
                checked.add((place, parts))
        elapsed = time.monotonic() - began  # Not counted, or two slow read-backs would expire each other.
        self._results |= {place: _Result(reused.get(place, began) + elapsed, known[place]) for place in known}

    def changed_copy(self, action: Delete, inventory: Inventory) -> Place | None:
        """Returns a copy whose files have been written to since `check` read them, if there is one."""
        for place in action.read_back:
            tier, result = self._run.tiers[place[0]], self._results.get(place)
            copy = _manifest(tier, place[1])
            check = CopyCheck(CopyFiles.of(tier, copy), copy)
            for part in _parts(action, place, inventory):
                with suppress(Corrupt):
                    if result and result.parts.get(part) == _stats(tier, check, _items(check, part)):
                        continue
                self._results.pop(place, None)
                return place
        return None

    def _cached(self, place: Place, action: Delete) -> _PartStats:
        """Returns the cached read-back of a copy, or {} if there is none or it has expired.

        A forced deletion accepts a result of any age, since the mover reads back ahead of an eviction.
        """
        result = self._results.get(place)
        if result and (action.forced or time.monotonic() - result.at < _VALID_FOR):
            return dict(result.parts)
        return {}

    def _check_copy(
        self,
        place: Place,
        parts: Sequence[int],
        known: _PartStats | None,
        has_damage_lease: bool,
        inventory: Inventory,
    ) -> None:
        """Checks and repairs these parts of one copy.

        If `known` is None, only sizes are checked. Otherwise the parts are read back, except those whose
        file stats match `known`, and their stats are stored in `known`. With `has_damage_lease`, the lease is
        removed if all of the copy's parts are now intact, unless the tier is in memory.
        """
        tier = self._run.tiers[place[0]]
        copy = _manifest(tier, place[1])
        if not set(parts) <= set(copy.parts_here):
            raise Missing(f'the copy of {copy.id} on "{tier.name}" has been replaced')
        if known is None and _total_size_matches(tier, copy, parts):
            return
        check = CopyCheck(CopyFiles.of(tier, copy), copy)
        faults: dict[int, Corrupt] = {}

        def check_sizes(part: int) -> None:
            try:
                _stats(tier, check, _items(check, part))
            except Corrupt as error:
                faults[part] = error

        if known is None:
            for_each(check_sizes, parts, min(tier.driver.parallelism, len(parts)))
        else:
            size = (copy.held_bytes or copy.bytes) * len(parts) // max(len(copy.held or copy.parts), 1)
            with self._meter(f"step {copy.step}: reading back {tier.name}", size) as progress:
                limiter = RateLimiter(self._run.bandwidth(tier), progress)
                for part in parts:
                    before = known.get(part)
                    try:
                        known[part] = _read_part(tier, check, part, before, limiter, has_damage_lease)
                    except Corrupt as error:
                        faults[part] = error
        if faults:
            self._results.pop(place, None)
            self._repair(tier, copy, faults, inventory)
            if known is not None:
                known |= {part: _stats(tier, check, _items(check, part)) for part in faults}
        # The repair of a base also leaves a damage lease, which must end once every part has been read.
        is_repaired = bool(faults) and (known is not None or len(faults) == len(parts))
        if (
            (has_damage_lease or is_repaired)
            and not tier.driver.in_memory
            and len(parts) == len(copy.parts_here)
        ):
            tier.clear_damage(copy)

    def _repair(self, tier: Tier, copy: Manifest, faults: dict[int, Corrupt], inventory: Inventory) -> None:
        """Rewrites the damaged files from other copies. The damaged copy itself is the last source tried."""
        others = [self._run.tiers[name] for name in inventory.sources(copy.id) if name != tier.name]
        fault = next(iter(faults.values()))
        failures: list[Error] = []
        try:
            with (
                CopyWriter.of(tier, copy, read_back=True) as writer,
                Reader(copy.as_saved(), [*others, tier], purpose="move", records_damage=False) as reader,
                self._meter(f"step {copy.step}: repairing {tier.name}", 0) as progress,
            ):
                for part in faults if writer.resume(suspect=True) else ():
                    try:
                        writer.write_part(part, reader, RateLimiter(None, progress))
                    except Corrupt as error:
                        failures.append(error)
        except TierError as error:
            failures.append(error)
        _manifest(tier, copy.id)  # Raises if the copy was deleted meanwhile, which is not damage.
        if failures:
            raise self._record_unrepaired(tier, copy, fault, failures[0])
        log.warning("%s; it was repaired from another copy", fault)
        self._journal.record(Event(action="repair", checkpoint=copy.id, tier=tier.name, reason=str(fault)))

    def _record_unrepaired(self, tier: Tier, copy: Manifest, fault: Corrupt, cause: Error) -> Unrepaired:
        """Records on the tier and in the journal that the repair failed, and returns the error to raise."""
        if not tier.driver.in_memory:
            with ignoring(TierError, doing="recording damage"):
                tier.note_damage(copy.id)
        why = fault if isinstance(cause, Corrupt) else f"{fault}; {cause}"
        error = Unrepaired(
            f'the copy of step {copy.step} on tier "{tier.name}" is damaged and could not be repaired, so '
            f"deletions that rely on it must wait: {why}; "
            f'run "tierctl verify --repair {copy.id}", or delete it with "tierctl rm {copy.id}"'
        )
        error.place, error.is_lost = (tier.name, copy.id), isinstance(cause, Corrupt)
        self._journal.record(Event(action="repair", checkpoint=copy.id, tier=tier.name, error=str(error)))
        return error


def _parts(action: Delete, place: Place, inventory: Inventory) -> tuple[int, ...]:
    """The parts of that copy that the deletion relies on. To delete a share, only its own parts count."""
    relied = inventory[place[0]].copies.get(place[1])
    to_delete = inventory[action.tier].copies.get(place[1])
    if relied is None:
        return ()
    needed = to_delete if to_delete and place[1] == action.subject else relied
    return tuple(sorted({*relied.parts_here} & {*needed.parts_here}))


def _is_damaged(tier: Tier, id: str, inventory: Inventory) -> bool:
    copy = inventory[tier.name].copies.get(id)
    return bool(tier.damage_in(copy) if copy else tier.leases_for(id, "damage"))


def _manifest(tier: Tier, checkpoint: str) -> Manifest:
    try:
        return tier.manifest(checkpoint)
    except (Missing, Corrupt):
        raise Missing(f'the copy of {checkpoint} on "{tier.name}" is gone') from None


def _total_size_matches(tier: Tier, copy: Manifest, parts: Sequence[int]) -> bool:
    """Whether a saved state's files add up to the manifest's size. If so, no record has to be read."""
    if copy.kind != "state" or copy.version > 1 or copy.compression or len(parts) != len(copy.parts_here):
        return False
    names = layout.record_name, layout.tensors_name
    paths = [f"{copy.id}/{name(part)}" for part in parts for name in names]
    with suppress(Missing):
        stats = list(pipeline(tier.stat, paths, tier.driver.parallelism))
        return all(stats) and sum(stat.size for stat in stats if stat) == copy.footprint
    return False


def _items(check: CopyCheck, part: int) -> list[Item]:
    """The files and the record of a part. If the record is frozen, its files are unknown."""
    try:
        return check.items(part)
    except Frozen:
        return [part]


def _stats(tier: Tier, check: CopyCheck, items: list[Item]) -> dict[str, Stats]:
    stats: dict[str, Stats] = {}

    def stat(item: Item) -> None:
        with suppress(Frozen):  # A compressed file's size is in its index, which may be frozen.
            stats[name_of(item)] = check.stat(item)

    for_each(stat, items, min(tier.driver.parallelism, 1 + len(items) // 8))
    return stats


def _read_part(
    tier: Tier, check: CopyCheck, part: int, before: object, limiter: RateLimiter, has_damage_lease: bool
) -> dict[str, Stats]:
    """Verifies a part's files, unless their stats are the same as `before`. Returns their stats."""
    items = _items(check, part)
    stats = _stats(tier, check, items)

    def verify(file: Item) -> None:
        """Reads the file, unless the store's checksum matches and the copy has no damage lease.

        A frozen file cannot be read, so the store's checksum is its only check.
        """
        matches = check.matches_store(file, stats[name_of(file)])
        try:
            if has_damage_lease or not matches:
                check.read(file, limiter)
        except Frozen:
            if matches is False:
                message = f'tier "{tier.name}" has a different checksum for {name_of(file)} than was saved'
                raise Corrupt(message) from None

    if stats != before:
        files: list[Item] = [item for item in items if not isinstance(item, int) and item.name in stats]
        for_each_item(verify, files, tier.driver.parallelism)
    return stats
