"""Records which files of an unsealed copy have been checked.

Each writer lists the files that it has checked in a note, which is a small JSON file inside the copy.
"""

import math
import threading
import time
from collections.abc import Collection, Iterable

from tierctl.engine.storage.copy_check import Stats
from tierctl.errors import Corrupt, Missing
from tierctl.tiers import layout
from tierctl.tiers.format import document
from tierctl.tiers.format.leases import new_token
from tierctl.tiers.format.limits import MAX_RECORD_SIZE
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import for_each

_PREFIX = f"{layout.NOTES}/good-"
_REFRESH_INTERVAL = 2.0


class _Note(document.Model):
    """The content of one note: the names of the files that its writer has checked."""

    names: list[str]


class CheckedFiles:
    """Reads and writes the notes of one copy. Each note is read once."""

    def __init__(self, tier: Tier, checkpoint: str) -> None:
        self._tier = tier
        self._checkpoint = checkpoint
        self._notes: dict[str, tuple[list[str], float]] = {}
        self._checked_at: dict[str, float] = {}
        self._loaded_at = -math.inf
        self._lock = threading.Lock()

    def add(self, names: Iterable[str]) -> str:
        """Write a note that lists these files as checked. Returns the note's path."""
        path = f"{self._checkpoint}/{_PREFIX}{new_token()}.json"
        self._tier.write(path, document.encode(_Note(names=sorted(names))))
        return path

    def load(self, found: Iterable[str]) -> None:
        """Read the notes among `found`, which is a listing of the copy's files."""
        notes = [name for name in found if name.startswith(_PREFIX)]
        new = [name for name in notes if name not in self._notes]
        for_each(self._read, new, min(self._tier.driver.parallelism, len(new)))
        oldest_first = sorted((self._notes[n] for n in notes if n in self._notes), key=lambda note: note[1])
        self._checked_at = {name: written for names, written in oldest_first for name in names}
        self._loaded_at = time.monotonic()

    def refresh(self) -> None:
        """Load any new notes, unless the last load was within `_REFRESH_INTERVAL` seconds."""
        with self._lock:
            if time.monotonic() - self._loaded_at > _REFRESH_INTERVAL:
                entries = self._tier.list_folder(f"{self._checkpoint}/{layout.NOTES}")
                self.load(f"{layout.NOTES}/{entry.name}" for entry in entries)

    def are_checked(self, names: Iterable[str], stats: Stats | None = None) -> bool:
        """Whether each file is listed in a note and, if `stats` are given, has not been written since."""
        times = [self._checked_at.get(name) for name in names]
        changed = [stat.modified or 0 for stat in stats] if stats else [0] * len(times)
        return all(at is not None and at >= since for at, since in zip(times, changed, strict=True))

    def invalidate(self, names: Collection[str]) -> None:
        """Delete the notes that list any of these files, which are about to be replaced."""
        outdated = [note for note, (listed, _) in self._notes.items() if any(n in names for n in listed)]
        self._tier.delete_files(self._checkpoint, outdated)
        for note in outdated:
            del self._notes[note]

    def _read(self, name: str) -> None:
        path = f"{self._checkpoint}/{name}"
        with ignoring(Missing, Corrupt, doing="reading a note"):  # Its files are then read back again.
            note = document.decode(_Note, self._tier.read(path, MAX_RECORD_SIZE), path)
            self._notes[name] = note.names, self._tier.modified(path) or math.inf
