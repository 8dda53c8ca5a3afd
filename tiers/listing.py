"""Lists one run on one tier."""

import time
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import suppress
from typing import TypeVar

from tierctl.errors import Corrupt, Denied, Error, Frozen, Missing, NewerFormat, TierError
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.inventory import Listing
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import for_each

T = TypeVar("T")

# A client of a shared file system can miss another's manifest for a minute or more.
UNCLAIMED_FOR = 3600.0
_MOST_LOOKS = 5
_ALWAYS_READ = 8
_REMEMBERED_FOR = 3600.0


class KnownCopies:
    """Spares a tier that all nodes share the rereading of every old manifest in every listing.

    No deletion rests on it: the copies that one relies on are looked at again first.
    """

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, Manifest]] = {}

    def recall(self, ids: list[str], leases: list[Lease]) -> dict[str, Manifest]:
        """Whoever changes a copy has a lease on it, which stays if they die halfway."""
        older = set(sorted(ids, key=lambda id: layout.parse_id(id)[1])[:-_ALWAYS_READ])
        settled, now = older - {lease.checkpoint for lease in leases}, time.monotonic()
        self._known = {id: known for id, known in self._known.items() if id in settled and now < known[0]}
        return {id: manifest for id, (_, manifest) in self._known.items()}

    def learn(self, copies: dict[str, Manifest]) -> None:
        expiry = time.monotonic() + _REMEMBERED_FOR
        self._known = {id: (expiry, manifest) for id, manifest in copies.items()} | self._known


def list_tier(
    tier: Tier, known_marks: MutableMapping[str, Mark], known: KnownCopies | None = None
) -> Listing:
    """Never raises: a failure is in the listing. Marks never change, so each is read only once."""
    try:
        folders, leases, copies, unreadable = _look(tier, known or KnownCopies())
        ids = filter(layout.is_id, folders)

        # Marks are written before the manifest that needs them, and so are listed after it.
        names = tier.mark_names() if folders else []
        new_marks, unreadable_marks = _read_all(tier, [n for n in names if n not in known_marks], tier.mark)
        known_marks.update(new_marks)

        now = time.time()
        live = tuple(lease for lease in leases if lease.is_live(now))
        unsealed = [id for id in ids if id not in copies and id not in unreadable]
        newer = {id for id, error in unreadable.items() if isinstance(error, NewerFormat)}
        leftovers = _leftovers(tier, unsealed, leases, live, now) - newer
        return Listing(
            # A folder that was copied here from another run is not this run's to count or delete.
            copies={id: manifest for id, manifest in copies.items() if manifest.run == tier.run},
            unreadable=unreadable | {
                id: Corrupt(f'{tier.describe(id)} belongs to the run "{manifest.run}"')
                for id, manifest in copies.items()
                if manifest.run != tier.run
            },
            leftovers=leftovers,
            half_deleted=leftovers & {lease.checkpoint for lease in leases if lease.purpose == "delete"},
            unclaimed=frozenset(unsealed) - {lease.checkpoint for lease in leases},
            leases=live,
            marks={name: known_marks[name] for name in names if name in known_marks},
            unreadable_marks=unreadable_marks,
            space=tier.space(),
        )  # fmt: skip
    except TierError as error:
        return Listing(error=error)


def _look(
    tier: Tier, known: KnownCopies
) -> tuple[list[str], list[Lease], dict[str, Manifest], dict[str, Error]]:
    """A folder without a manifest may have just been deleted in favour of one that the look missed."""
    copies: dict[str, Manifest] = {}
    unreadable: dict[str, Error] = {}
    unsealed: set[str] = set()
    for _ in range(_MOST_LOOKS):
        folders = [entry.name for entry in tier.list_folder() if entry.is_folder]
        leases = tier.leases() if layout.LEASES in folders else []
        present = list(filter(layout.is_id, folders))
        copies |= known.recall(present, leases)
        ids = [id for id in present if id not in copies and id not in unreadable]
        good, bad = _read_all(tier, ids, tier.manifest)
        for id in good.keys() & {lease.checkpoint for lease in leases if lease.purpose == "write"}:
            tier.finish_seal(id)
        copies |= good
        unreadable |= bad
        before, unsealed = unsealed, {*ids} - {*good, *bad}
        if unsealed <= before:
            break
    known.learn(copies)
    return folders, leases, copies, unreadable


def _read_all(
    tier: Tier, names: Sequence[str], read: Callable[[str], T]
) -> tuple[dict[str, T], dict[str, Error]]:
    good: dict[str, T] = {}
    bad: dict[str, Error] = {}

    def read_one(name: str) -> None:
        try:
            good[name] = read(name)
        except Missing:
            pass
        except (Corrupt, NewerFormat, Frozen, Denied) as error:
            bad[name] = error

    for_each(read_one, names, min(tier.driver.parallelism, 1 + len(names) // 4))
    return good, bad


def _leftovers(
    tier: Tier, unsealed: list[str], leases: list[Lease], live: Sequence[Lease], now: float
) -> frozenset[str]:
    found = {lease.checkpoint for lease in leases if lease not in live}
    in_use = {s.checkpoint for s in live if s.purpose != "damage" or s.checkpoint not in unsealed}
    for id in set(unsealed) - found - in_use:
        with suppress(Missing):
            if _is_unclaimed(tier, id, now):
                found.add(id)
    return frozenset(found - in_use)


def _is_unclaimed(tier: Tier, checkpoint: str, now: float) -> bool:
    """For a folder with neither a manifest nor a lease."""
    files = tier.files(checkpoint)
    if not files:
        return not tier.list_folder(checkpoint)
    times = (tier.modified(f"{checkpoint}/{name}") for name in files)
    return tier.driver.per_node or all(t is not None and now - t > UNCLAIMED_FOR for t in times)
