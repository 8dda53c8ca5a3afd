"""Reads the copies of one tier to their ends, and each base only once."""

from collections.abc import Iterable

from tierctl.engine.operations.components import base_of, copies_on
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Corrupt, Error, Missing, TierError
from tierctl.tiers import layout
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.format.manifest import Compression, File, Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring


class CopyVerifier:
    """Verifies copies on one tier. It records the damage that it finds, and clears what it disproves."""

    def __init__(self, context: CommandContext, tier: Tier) -> None:
        self._context = context
        self._tier = tier
        self.copies = copies_on(context.inventory, tier.name)
        leases = context.inventory[tier.name].leases
        self.damaged = {lease.checkpoint for lease in leases if lease.purpose == "damage"}
        """The folders that have a damage lease, or in which it has found bad bytes."""
        self._base_files: dict[str, Corrupt | None] = {}
        """The result for each file of a base that has been read, by its path."""
        self._good_parts: dict[str, set[tuple[Compression | None, int]]] = {}
        """For each base, the parts that were found intact."""

    def needing(self, base: str) -> list[Manifest]:
        return [copy for copy in self.copies.values() if base_of(copy) == base]

    def faults(self, copy: Manifest) -> dict[str, Corrupt]:
        """Reads a copy, and returns the first fault in each of its folders.

        Raises Missing if the copy has been deleted, and another error if it could not be read.
        """
        context, tier = self._context, self._tier
        files, found = CopyFiles.of(tier, copy), dict[str, Corrupt]()
        known = copy.components.get(base, 0) if (base := base_of(copy)) and self._has_read(base) else 0
        size = (copy.held_bytes or copy.bytes) * (copy.footprint - known) // max(copy.footprint, 1)
        with (
            context.meter(f"step {copy.step}: verifying {tier.name}", size) as progress,
            Reader(copy, [tier], records_damage=not context.dry_run) as reader,
        ):
            limiter = RateLimiter(context.run.bandwidth(tier), progress)
            try:
                for record in reader.records():
                    for file in files.data_files(record, copy):
                        folder = files.folder_of(file)
                        if folder not in found and (fault := self._fault_in(reader, files, file, limiter)):
                            found[folder] = fault
            except Corrupt as error:  # Without a record, the files of its part cannot be checked.
                found.setdefault(files.folder_of(0), _cause(reader, tier, error))
            except Error as error:
                raise (error if isinstance(error, Missing) else reader.faults.get(tier.name, error)) from None
            else:
                self._clear_damage(copy, {copy.id, *copy.components} - found.keys())
        self.damaged.update(found)
        return self._manifest_faults(copy) | found

    def after_repair(self, copy: Manifest) -> None:
        """Makes the next check read the bad files of a base again, and clear what the repair recorded."""
        self.damaged.update([copy.id, *copy.components])
        self._base_files = {path: fault for path, fault in self._base_files.items() if not fault}

    def _has_read(self, base: str) -> bool:
        return any(path.startswith(f"{base}/") for path in self._base_files)

    def _fault_in(self, reader: Reader, files: CopyFiles, file: File, limiter: RateLimiter) -> Corrupt | None:
        path = files.path_of(files.names_of(file)[0])
        if path in self._base_files:
            return self._base_files[path]
        fault = None
        try:
            for _ in limiter(reader.blocks(file)):
                pass
            if files.has_trailing_bytes(file):  # tierctl can read such a file, but safetensors refuses it.
                raise Corrupt(f"{files.describe(file)} is longer than what was saved")
        except Corrupt as error:
            fault = _cause(reader, self._tier, error)
        if files.section_of(file) == "base":
            self._base_files[path] = fault
        return fault

    def _manifest_faults(self, copy: Manifest) -> dict[str, Corrupt]:
        """Checks the manifest of a whole copy's weights, which is all that seals them once it has aged."""
        if (id := layout.weights_id(copy.id)) not in copy.components:
            return {}
        try:
            self._tier.manifest(id)
        except Corrupt as error:
            return {id: error}
        except Missing:
            self._tier.manifest(copy.id)  # Raises Missing too if the copy has been deleted.
            return {id: Corrupt(f"{self._tier.describe(id)} has lost its manifest")}
        return {}

    def _clear_damage(self, copy: Manifest, intact: set[str]) -> None:
        """Other copies may need other files of a base, which is intact only once those have been read too."""
        if (base := base_of(copy)) and base in intact & self.damaged:
            good = self._good_parts.setdefault(base, set())
            good.update(_parts([copy]))
            if not good >= _parts(self.needing(base)):
                intact = intact - {base}
        for folder in () if self._context.dry_run else intact & self.damaged:
            with ignoring(TierError, doing=f"removing the record of damage from {folder}"):
                self._tier.remove_leases(folder, "damage")
                self.damaged.remove(folder)


def _parts(copies: Iterable[Manifest]) -> set[tuple[Compression | None, int]]:
    return {(copy.compression, part) for copy in copies for part in copy.parts_here}


def _cause(reader: Reader, tier: Tier, error: Corrupt) -> Corrupt:
    """The tier's own error behind a failed read. It is taken from the reader, which keeps only the first."""
    cause: Error = reader.faults.pop(tier.name, error)
    return cause if isinstance(cause, Corrupt) else error
