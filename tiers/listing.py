"""Reads what one tier holds of one run, into a `Listing`."""

import time
from collections.abc import MutableMapping, Sequence
from contextlib import suppress

from tierctl.errors import Corrupt, Error, Missing, NewerFormat, TierError
from tierctl.tiers import layout
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.inventory import Listing
from tierctl.tiers.mark_listing import read_marks
from tierctl.tiers.parallel_reads import read_all
from tierctl.tiers.scan import FROM_LEASES, ScannedTier, scanned
from tierctl.tiers.tier import Tier

UNCLAIMED_GRACE_PERIOD = 3600.0
"""After this many seconds, unsealed files without a lease on a shared tier count as leftovers.

It is long because a client of a shared file system can miss another's manifest for a minute or more.
"""
_MAX_PASSES = 5
_NEWEST_NOT_CACHED = 8
_CACHE_LIFETIME = 3600.0
_MAX_SCANNED_PARTS = 500
"""More parts have more files than one request lists, so the many nodes of a large job try no scan."""


class ManifestCache:
    """What the earlier listings of a shared tier have found, so that the next one takes fewer requests.

    It caches the older manifests, so that each listing need not read them all again.
    No deletion depends on the cache: the copies that justify a deletion are read again first, and the
    components that a copy needs never change.
    """

    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, Manifest]] = {}
        self._has_bases = False
        self._parts = 0
        self._folders_listed_at: float | None = None

    def list_run(self, tier: Tier) -> tuple[ScannedTier | None, list[str]]:
        """Return a scan of the run, if one is possible, and the run's folders.

        A scan lacks the bases, so it replaces the listing of the folders only while there is no sign of any.
        The first call makes no scan, so that a new cache reads every manifest.
        """
        if self._folders_listed_at is None or self._parts > _MAX_SCANNED_PARTS:
            return None, self._list_folders(tier)
        is_due = self._has_bases or time.monotonic() > self._folders_listed_at + _CACHE_LIFETIME
        folders = self._list_folders(tier) if is_due or not tier.can_scan(FROM_LEASES) else None
        scan = scanned(tier, FROM_LEASES) or scanned(tier)
        if folders is None:
            if scan and scan.start == FROM_LEASES and not scan.leases():
                return scan, scan.top_folders
            folders = self._list_folders(tier)
        return scan, [
            *(name for name in folders if name < scan.start),
            *scan.top_folders,
        ] if scan else folders

    def _list_folders(self, tier: Tier) -> list[str]:
        folders = [entry.name for entry in tier.list_folder() if entry.is_folder]
        self._folders_listed_at, self._has_bases = time.monotonic(), any(map(layout.is_base_id, folders))
        return folders

    def still_valid(self, ids: list[str], leases: list[Lease]) -> dict[str, Manifest]:
        """Return the cached manifests of `ids` that can be trusted, and drop the others.

        The newest copies and the leased ones are always read again. A process that changes a copy holds a
        lease on it, and that lease remains if the process is killed.
        """
        older = set(sorted(ids, key=lambda id: layout.parse_id(id)[1])[:-_NEWEST_NOT_CACHED])
        idle = older - {lease.checkpoint for lease in leases if lease.purpose != "sealed"}
        now = time.monotonic()
        self._entries = {id: entry for id, entry in self._entries.items() if id in idle and now < entry[0]}
        return {id: manifest for id, (_, manifest) in self._entries.items()}

    def add(self, copies: dict[str, Manifest]) -> None:
        self._parts = sum(len(copy.parts) for copy in copies.values())
        self._has_bases |= any(copy.base for copy in copies.values())
        expiry = time.monotonic() + _CACHE_LIFETIME
        self._entries = {id: (expiry, manifest) for id, manifest in copies.items()} | self._entries


def list_tier(
    tier: Tier, known_marks: MutableMapping[str, Mark], cache: ManifestCache | None = None
) -> Listing:
    """List a tier. A storage failure is returned in `Listing.error`, and not raised.

    New marks are added to `known_marks`. Marks never change, so each is read only once.
    """
    try:
        sealed_before = set(tier.reported_sealed)
        scan, folders, leases, copies, unreadable = _read_manifests(tier, cache or ManifestCache())

        # List marks after manifests, since a mark is written before the manifest that depends on it.
        # A scan has the marks of all the manifests that existed before it began.
        marks_from = scan if scan and scan.newly_read <= sealed_before else tier
        names = marks_from.mark_names() if folders else []
        marks, unreadable_marks = read_marks(tier, names, known_marks)

        now = time.time()
        live = tuple(lease for lease in leases if lease.is_live(now))
        unsealed = [
            id for id in filter(layout.has_manifest, folders) if id not in copies and id not in unreadable
        ]
        newer = {id for id, error in unreadable.items() if isinstance(error, NewerFormat)}
        working = [lease for lease in leases if lease.purpose != "sealed"]
        leftovers = _leftovers(scan or tier, unsealed, leases, now) - newer
        components = frozenset(filter(layout.is_component_id, folders))
        pending = _pending(tier, unsealed, live) - {*copies, *unreadable} if components else frozenset()
        # A folder that was copied here from another run must be neither counted nor deleted.
        for id in [id for id, manifest in copies.items() if manifest.run != tier.run]:
            unreadable[id] = Corrupt(f'{tier.describe(id)} belongs to the run "{copies.pop(id).run}"')
        needed = {id for copy in copies.values() for id, size in copy.components.items() if size}
        unlisted = needed - components  # A share has no folder for a base in which its node has no bytes.
        lost = _lost_components(tier, unlisted, copies)
        unneeded = filter(layout.is_base_id, components - needed)
        components -= {id for id in unneeded if _has_only_foreign_files(tier, id)}
        return Listing(
            copies={id: copy for id, copy in copies.items() if not copy.is_weights_only},
            unreadable={id: error for id, error in unreadable.items() if layout.is_id(id)},
            weights={id: copy for id, copy in copies.items() if copy.is_weights_only},
            unreadable_weights={id: error for id, error in unreadable.items() if not layout.is_id(id)},
            components=components | (unlisted - lost),
            lost_components=lost,
            pending=pending,
            leftovers=leftovers,
            half_deleted=leftovers & {lease.checkpoint for lease in leases if lease.purpose == "delete"},
            unclaimed=frozenset(unsealed) - {lease.checkpoint for lease in working},
            leases=live,
            marks=marks,
            unreadable_marks=unreadable_marks,
            space=tier.space(),
        )
    except TierError as error:
        return Listing(error=error)


def _read_manifests(
    tier: Tier, cache: ManifestCache
) -> tuple[ScannedTier | None, list[str], list[Lease], dict[str, Manifest], dict[str, Error]]:
    """Return any scan, the run's folders, its leases, the manifests, and the unreadable manifests' errors.

    It lists again when it finds a new folder without a manifest. That copy may just have been deleted in
    favour of a newer one that the listing missed.
    """
    copies: dict[str, Manifest] = {}
    unreadable: dict[str, Error] = {}
    unsealed: set[str] = set()
    for _ in range(_MAX_PASSES):
        scan, folders = cache.list_run(tier)
        leases = (scan or tier).leases() if layout.LEASES in folders else []
        present = list(filter(layout.has_manifest, folders))
        copies |= cache.still_valid(present, leases)
        ids = [id for id in present if id not in copies and id not in unreadable]
        good, bad = read_all(tier, ids, (scan or tier).manifest)
        for id in good.keys() & {lease.checkpoint for lease in leases if lease.purpose == "write"}:
            tier.sync(id)  # Its writer may not have synced the manifest yet.
        copies |= good
        unreadable |= bad
        previous, unsealed = unsealed, {*ids} - {*good, *bad}
        if unsealed <= previous:
            break
    cache.add(copies)
    return scan, folders, leases, copies, unreadable


def _lost_components(tier: Tier, unlisted: set[str], copies: dict[str, Manifest]) -> frozenset[str]:
    """The components among `unlisted` that are gone, although a sealed copy needs them.

    Both are looked up again by name, since a copy may have been sealed or deleted during the listing.
    """
    return frozenset(
        id
        for id in unlisted
        if not tier.files(id) and any(id in copy.components and tier.has(copy.id) for copy in copies.values())
    )


def _has_only_foreign_files(tier: Tier, id: str) -> bool:
    """Whether no deletion can remove the folder, since all that it has is what others put there."""
    return bool(tier.list_folder(id)) and not tier.files(id)


def _pending(tier: Tier, unsealed: list[str], live: Sequence[Lease]) -> frozenset[str]:
    """The copies that are being written, or whose manifests this machine may not see yet."""
    found = {lease.checkpoint for lease in live if lease.purpose in ("write", "sealed")}
    found.update(id for id in unsealed if id not in found and tier.files(id))
    return frozenset(id for id in found if not layout.is_scratch(id))


def _leftovers(tier: Tier, unsealed: list[str], leases: list[Lease], now: float) -> frozenset[str]:
    """The copies that have dead leases or abandoned files, and that no process is working on."""
    live = [lease for lease in leases if lease.is_live(now)]
    found = {lease.checkpoint for lease in leases if lease not in live and lease.purpose != "sealed"}
    # The manifest of such a copy may only be late, however old its files are, and even if it shows none.
    announced = {lease.checkpoint for lease in live if lease.purpose == "sealed"}
    announced.update(list(map(layout.weights_id, announced)))
    live = [lease for lease in live if lease.purpose != "sealed"]
    in_use = {each.checkpoint for each in live if each.purpose != "damage" or each.checkpoint not in unsealed}
    for id in set(unsealed) - found - in_use - announced:
        with suppress(Missing):
            if _is_abandoned(tier, id, now):
                found.add(id)
    return frozenset(found - in_use)


def _is_abandoned(tier: Tier, checkpoint: str, now: float) -> bool:
    """Whether a folder with neither a manifest nor a lease can be cleaned up."""
    files = tier.files(checkpoint)
    if not files:
        return not tier.list_folder(checkpoint)
    times = (tier.modified(f"{checkpoint}/{name}") for name in files)
    return tier.driver.per_node or all(t is not None and now - t > UNCLAIMED_GRACE_PERIOD for t in times)
