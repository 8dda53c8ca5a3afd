"""Decides which of the files that a copy's writer finds on the tier can be kept."""

from contextlib import suppress

from tierctl.engine.storage.checked_files import CheckedFiles
from tierctl.engine.storage.component_writer import Components
from tierctl.engine.storage.copy_check import CopyCheck, Flow, Item, Stats, name_of
from tierctl.errors import Corrupt, Frozen, Missing
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.util.log import log


class ExistingFiles:
    """What one writer knows of a copy's stored files.

    A file is kept only if it has the right size and its bytes are known to be good: the store checked them on
    arrival, their writer listed them in a note (see `CheckedFiles`), or they read back correctly. That is
    also how a base is stored only once, and is checked for each copy that relies on it. A frozen file is kept
    if a sealed copy has it already.
    """

    def __init__(self, files: CopyFiles, components: Components, notes: CheckedFiles) -> None:
        self.listed: set[str] | None = None
        """The stored names of the files that were there before this writer. None if it has not listed."""
        self.good: set[str] = set()
        """The stored names of the files that this writer has checked or written."""
        self.bad: dict[str, Stats] = {}
        self.is_suspect = False
        """Whether the copy is known to be damaged, so that each file must be read to be trusted."""
        self.found_any = False
        """Whether any file that `has` was asked about exists."""
        self._files = files
        self._tier = files.tier
        self._components = components
        self._notes = notes

    def has(self, item: Item) -> bool:
        present = [self._exists(name) for name in self._files.names_of(item)]
        self.found_any |= any(present)
        return all(present)

    def can_keep(self, item: Item, check: CopyCheck, flow: Flow, *, may_read: bool = True) -> bool:
        """Decide whether an existing file can be trusted, and make it durable if so."""
        names = self._files.names_of(item)
        if self.good.issuperset(names):
            return True
        stats: Stats = ()
        try:
            stats = check.stat(item)
            if self.is_suspect or not self._is_known_good(item, check, stats):
                if not may_read or self.bad.get(name_of(item)) == stats:
                    return False
                self._read(item, check, flow)
        except (Corrupt, Frozen) as error:
            log.debug("an existing file cannot be kept: %s", error)
            if isinstance(error, Corrupt) and self._files.section_of(item) == "base":
                self._components.report_damage(self._files.folder_of(item), error)
            self.bad[name_of(item)] = stats
            return False
        if not self._notes.are_checked(names, stats):  # Its writer may have died before the folder sync.
            for folder in {self._files.path_of(name).rpartition("/")[0] for name in names}:
                self._tier.sync(folder)
        self.bad.pop(name_of(item), None)
        self.good.update(names)
        return True

    def _is_known_good(self, item: Item, check: CopyCheck, stats: Stats) -> bool:
        """Whether a file of the right size needs no reading."""
        driver, folder = self._tier.driver, self._files.folder_of(item)
        if self._notes.are_checked(self._files.names_of(item), stats):
            return True
        if folder in self._components.damaged:
            return False
        if (matches := check.matches_store(item, stats)) is not None:
            return matches
        return driver.checks_writes and (not driver.checks_late or self._components.is_in_use(folder))

    def _read(self, item: Item, check: CopyCheck, flow: Flow) -> None:
        try:
            check.read(item, flow)
        except Frozen:
            folder = self._files.folder_of(item)
            is_doubted = self.is_suspect or folder in self._components.damaged
            if is_doubted or check.matches_store(item, check.stat(item)) is False:
                raise
            if not self._components.is_in_use(folder):
                raise

    def _exists(self, name: str) -> bool:
        """Without a listing it asks by name, since a listing grows with the number of nodes."""
        if self.listed is not None:
            return name in self.listed
        try:
            with suppress(Frozen):
                self._tier.open(self._files.path_of(name))(0, 1)
        except Missing:
            return False
        return True
