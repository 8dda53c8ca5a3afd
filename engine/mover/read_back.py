"""Checks the copies that a deletion relies on, and repairs them from the other copies."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial

from tierctl.engine.storage.copy_check import CopyCheck, Item, Stats, for_each_item, name_of
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import Progress, RateLimiter
from tierctl.errors import Corrupt, Error, Frozen, Missing, TierError
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.tasks import Place as Place
from tierctl.policies.planning.tasks import Unrepaired as Unrepaired
from tierctl.tiers import layout
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import for_each, pipeline

Meter = Callable[[str, int], AbstractContextManager[Progress | None]]
"""Opens a display of progress, for a description and a total of bytes."""

_VALID_FOR = 600.0
"""For this many seconds a read-back also serves further deletions, unless the files change."""


@dataclass
class _Result:
    """What has been read back of one copy, and how its files were just before."""

    at: float
    parts: dict[int, dict[str, Stats]] = field(default_factory=dict)


class ReadBacks:
    """Checks the sizes of each copy that a deletion relies on, and the bytes of those in `read_back`.

    It takes no lease for reading, so that what many nodes ask of a shared tier stays small.
    """

    def __init__(self, run: Run, journal: Journal, meter: Meter) -> None:
        self._run = run
        self._journal = journal
        self._meter = meter
        self._results: dict[Place, _Result] = {}
        self._sized: dict[str, tuple[Inventory, set[tuple[Place, tuple[int, ...]]]]] = {}

    def is_due(self, action: Delete, inventory: Inventory) -> bool:
        """Whether `check` would have to read. Touches no storage."""
        return any(
            not self._valid(place, action).keys() >= set(_parts(action, place, inventory))
            for place in action.read_back
        )

    def check(self, action: Delete, inventory: Inventory) -> None:
        """Raises Unrepaired for a copy that stays bad, and TierError for one that is gone or unreachable."""
        for name, id in list(self._results):
            if id not in inventory[name].copies:
                self._results.pop((name, id), None)
        known = {place: self._valid(place, action) for place in action.read_back}
        if self._sized.get(action.tier, (None,))[0] is not inventory:  # Once for a batch of deletions.
            self._sized[action.tier] = inventory, set()
        sized = self._sized[action.tier][1]
        for place in dict.fromkeys((*action.relies_on, *action.read_back)):
            tier, parts = self._run.tiers[place[0]], _parts(action, place, inventory)
            is_noted = (place in known or action.forced) and bool(tier.lasting(place[1], "damage"))
            if is_noted and not action.forced:
                raise Missing(f'the copy of {place[1]} on "{tier.name}" is damaged')
            if is_noted:  # A save is waiting, and the parts that matter here may be good, or be repaired.
                known[place] = {}
            if place in known or (place, parts) not in sized:
                self._check_copy(place, parts, known.get(place), is_noted, inventory)
                sized.add((place, parts))
        self._results |= {place: _Result(time.monotonic(), parts) for place, parts in known.items()}

    def has_changed(self, action: Delete, inventory: Inventory) -> Place | None:
        """The copy, if any, whose files have been written to since `check` read them."""
        for place in action.read_back:
            tier, known = self._run.tiers[place[0]], self._valid(place, action)
            copy = _manifest(tier, place[1])
            check = CopyCheck(CopyFiles.of(tier, copy), copy)
            for part in _parts(action, place, inventory):
                with suppress(Corrupt):
                    if known.get(part) == _stats(tier, check, _items(check, part)):
                        continue
                self._results.pop(place, None)
                return place
        return None

    def _valid(self, place: Place, action: Delete) -> dict[int, dict[str, Stats]]:
        """A save that waits for memory makes do with an older result, which was taken for its sake."""
        result = self._results.get(place)
        return (
            dict(result.parts)
            if result and (action.forced or time.monotonic() - result.at < _VALID_FOR)
            else {}
        )

    def _check_copy(
        self,
        place: Place,
        parts: Sequence[int],
        known: dict[int, dict[str, Stats]] | None,
        is_noted: bool,
        inventory: Inventory,
    ) -> None:
        """Only the sizes, unless there is `known`: the parts read so far, to which this adds the others."""
        tier = self._run.tiers[place[0]]
        copy = _manifest(tier, place[1])
        if not set(parts) <= set(copy.parts_here):
            raise Missing(f'the copy of {copy.id} on "{tier.name}" has been replaced')
        if known is None and _adds_up(tier, copy, parts):
            return
        check, faults = CopyCheck(CopyFiles.of(tier, copy), copy), dict[int, Corrupt]()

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
                limiter = RateLimiter(self._run.policy.tier(tier.name).bandwidth, progress)
                for part in parts:
                    try:
                        known[part] = _read_part(tier, check, part, known.get(part), limiter, is_noted)
                    except Corrupt as error:
                        faults[part] = error
        if faults:
            self._results.pop(place, None)
            self._repair(tier, copy, faults, inventory)
            if known is not None:
                known |= {part: _stats(tier, check, _items(check, part)) for part in faults}
        if is_noted and not tier.driver.in_memory and len(parts) == len(copy.parts_here):
            tier.lift(copy.id, "damage")

    def _repair(self, tier: Tier, copy: Manifest, faults: dict[int, Corrupt], inventory: Inventory) -> None:
        """Rewrite the bad files of these parts. The copy itself is the last source, for its good chunks."""
        others = [self._run.tiers[name] for name in inventory.sources(copy.id) if name != tier.name]
        fault, failures = next(iter(faults.values())), list[Error]()
        try:
            with (
                CopyWriter(tier, copy.id, read_back=True) as writer,
                Reader(copy.as_saved(), [*others, tier], purpose="move", notes_damage=False) as reader,
                self._meter(f"step {copy.step}: repairing {tier.name}", 0) as progress,
            ):
                for part in faults if writer.resume(suspect=True) else ():
                    try:
                        writer.write_part(part, reader, RateLimiter(None, progress))
                    except Corrupt as error:
                        failures.append(error)
        except TierError as error:
            failures.append(error)
        _manifest(tier, copy.id)  # Files go missing when a copy is deleted, and that is no damage.
        if failures:
            raise self._give_up(tier, copy, fault, failures[0])
        log.warning("%s; it was repaired from another copy", fault)
        self._journal.record(Event(action="repair", checkpoint=copy.id, tier=tier.name, reason=str(fault)))

    def _give_up(self, tier: Tier, copy: Manifest, fault: Corrupt, cause: Error) -> Unrepaired:
        if not tier.driver.in_memory:
            with suppress(TierError):
                tier.note_damage(copy.id)
        why = fault if isinstance(cause, Corrupt) else f"{fault}; {cause}"
        error = Unrepaired(
            f'the copy of step {copy.step} on tier "{tier.name}" is damaged and could not be repaired, so '
            f"nothing is deleted in its favour: {why}; "
            f'run "tierctl verify --repair {copy.id}", or give it up with "tierctl rm {copy.id}"'
        )
        error.place, error.is_lost = (tier.name, copy.id), isinstance(cause, Corrupt)
        self._journal.record(Event(action="repair", checkpoint=copy.id, tier=tier.name, error=str(error)))
        return error


def _parts(action: Delete, place: Place, inventory: Inventory) -> tuple[int, ...]:
    """The parts for which the deletion relies on that copy: for a node's share, those that it holds."""
    relied, going = inventory[place[0]].copies.get(place[1]), inventory[action.tier].copies.get(place[1])
    if relied is None:
        return ()
    needed = going if going and place[1] == action.subject else relied
    return tuple(sorted({*relied.parts_here} & {*needed.parts_here}))


def _manifest(tier: Tier, checkpoint: str) -> Manifest:
    try:
        return tier.manifest(checkpoint)
    except (Missing, Corrupt):
        raise Missing(f'the copy of {checkpoint} on "{tier.name}" is gone') from None


def _adds_up(tier: Tier, copy: Manifest, parts: Sequence[int]) -> bool:
    """Whether a saved state's files add up to the manifest's size. That spares reading its records."""
    if copy.kind != "state" or copy.compression or len(parts) != len(copy.parts_here):
        return False
    paths = [
        f"{copy.id}/{name(part)}" for part in parts for name in (layout.record_name, layout.tensors_name)
    ]
    with suppress(Missing):
        stats = list(pipeline(tier.stat, paths, tier.driver.parallelism))
        return all(stats) and sum(stat.size for stat in stats if stat) == copy.footprint
    return False


def _items(check: CopyCheck, part: int) -> list[Item]:
    """Of a part whose record is frozen, only that record is known."""
    try:
        return check.items(part)
    except Frozen:
        return [part]


def _stats(tier: Tier, check: CopyCheck, items: list[Item]) -> dict[str, Stats]:
    stats: dict[str, Stats] = {}

    def stat(item: Item) -> None:
        with suppress(Frozen):  # The index of a compressed file.
            stats[name_of(item)] = check.stat(item)

    for_each(stat, items, min(tier.driver.parallelism, 1 + len(items) // 8))
    return stats


def _read_part(
    tier: Tier,
    check: CopyCheck,
    part: int,
    before: dict[str, Stats] | None,
    limiter: RateLimiter,
    is_noted: bool,
) -> dict[str, Stats]:
    """Read a part's files, unless they are as they were `before`. Returns how they are."""
    items = _items(check, part)
    stats = _stats(tier, check, items)
    if stats != before:
        files: list[Item] = [item for item in items if not isinstance(item, int) and item.name in stats]
        for_each_item(
            partial(_read_file, tier, check, stats, limiter, is_noted), files, tier.driver.parallelism
        )
    return stats


def _read_file(
    tier: Tier, check: CopyCheck, stats: dict[str, Stats], limiter: RateLimiter, is_noted: bool, file: Item
) -> None:
    """The store's own checksum stands in for the read, and is all that a frozen file can offer."""
    matches = check.matches_store(file, stats[name_of(file)])
    try:
        if is_noted or not matches:
            check.read(file, limiter)
    except Frozen:
        if matches is False:
            raise Corrupt(
                f'tier "{tier.name}" has another checksum for {name_of(file)} than was saved'
            ) from None
