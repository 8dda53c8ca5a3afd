"""Answers many questions about an object store from one recursive listing, to save requests.

A run's names sort like this: bases, journal, leases, marks, the policy, checkpoints, weights. A scan starts
after the journal, which grows for as long as the run lives.
"""

from collections import defaultdict
from collections.abc import Mapping

from tierctl.errors import Missing
from tierctl.tiers import layout
from tierctl.tiers.blocks import Buffers, Source
from tierctl.tiers.driver import Entry, Stat
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE
from tierctl.tiers.tier import Tier

FROM_LEASES, FROM_COPIES = layout.LEASES, "step-"
"""The two names from which a run is scanned."""


class ScannedTier(Tier):
    """A tier whose listings, and whose known files, are those of the time of one scan.

    Writes, deletions, other reads, and names that sort before `start` still go to the storage.
    """

    def __init__(self, tier: Tier, start: str, files: Mapping[str, Stat], known: dict[str, bytes]) -> None:
        vars(self).update(vars(tier))
        self.start = start
        self.newly_read: set[str] = set()
        """The checkpoints with a manifest that was not known before the scan began."""
        self._files = files
        self._known = known
        self._folders = defaultdict[str, set[Entry]](set)
        for name in files:
            pieces = name.split("/")
            for depth, piece in enumerate(pieces):
                if piece:
                    self._folders["/".join(pieces[:depth])].add(Entry(piece, depth < len(pieces) - 1))

    @property
    def top_folders(self) -> list[str]:
        """The folders of the run from `start` on."""
        return sorted(entry.name for entry in self._folders[""] if entry.is_folder)

    def list_folder(self, folder: str = "") -> list[Entry]:
        if folder < self.start:
            return super().list_folder(folder)
        return sorted(self._folders.get(folder.rstrip("/"), ()))

    def scan(self, folder: str = "", start: str = "") -> Mapping[str, Stat] | None:
        if folder < self.start or start:
            return super().scan(folder, start)
        files = self._files.items()
        return {name[len(folder) + 1 :]: stat for name, stat in files if name.startswith(f"{folder}/")}

    def open(self, name: str, buffers: Buffers | None = None, *, mapped: bool = False) -> Source:
        if (data := self._known.get(name)) is None:
            return super().open(name, buffers, mapped=mapped)
        return lambda offset, size: memoryview(data)[offset : offset + size]

    def _read_start(self, name: str, most: int = MAX_DOCUMENT_SIZE + 1) -> bytes:
        folder, _, file = name.partition("/")
        if name < self.start or file != layout.MANIFEST:
            return super()._read_start(name, most)
        if name not in self._files:
            raise Missing(f"{self.describe(name)} does not exist")
        if name in self._known:
            return self._known[name][:most]
        self.newly_read.add(layout.checkpoint_of(folder))
        data = super()._read_start(name, most)
        if (version := self._files[name].version) and len(data) < most:
            self.known_files.add(name, data, version)
            self._known[name] = data
        return data


def scanned(tier: Tier, start: str = FROM_COPIES) -> ScannedTier | None:
    """Scan the run from `start` on. Returns None if the driver cannot do that with one request."""
    known_before = tier.known_files.names()
    if (files := tier.scan("", start)) is None:
        return None
    return ScannedTier(tier, start, files, tier.known_files.current(known_before, files))
