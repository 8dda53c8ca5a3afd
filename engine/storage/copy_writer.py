"""Writes and seals a copy. Every copy on every tier is made through `CopyWriter`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from tierctl.engine.storage.checked_files import CheckedFiles
from tierctl.engine.storage.component_writer import Components
from tierctl.engine.storage.copy_check import CopyCheck, Flow, Item, for_each_item, name_of, size_of
from tierctl.engine.storage.existing_files import ExistingFiles
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Corrupt, Missing, TierError
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block
from tierctl.tiers.copy_files import CopyFiles, Sections, is_in_component
from tierctl.tiers.driver import Stream
from tierctl.tiers.format.manifest import File, Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import for_each

W = TypeVar("W", bound="CopyWriter")


class CopyWriter:
    """Writes one copy on one tier. As a context manager, it holds the copy's write lease.

    It keeps the files that are on the tier already, as far as `ExistingFiles` trusts them.
    """

    def __init__(
        self,
        tier: Tier,
        checkpoint: str,
        sections: Sections | None = None,
        *,
        exclusive: bool = True,
        read_back: bool = False,
        portion: str = "",
    ) -> None:
        """An `exclusive` writer waits for earlier writers, except those of another `portion`.

        With `read_back`, files written to a store that verifies no checksums are read back and checked.
        """
        self._tier = tier
        self._id = checkpoint
        self._writing = partial(tier.writing, checkpoint, alone=exclusive, portion=portion)
        self._is_sole_writer = exclusive and not portion
        self._read_back = read_back
        self._lease = ExitStack()
        self._has_damage_lease: bool | None = None
        """Whether the copy had one when this writer took its lease. None if it has taken none."""
        self._checked = CheckedFiles(tier, checkpoint)
        self._sealed: Manifest | None = None
        self._sizes: dict[str, tuple[layout.Section, int, int]] = {}
        """For each item that is stored: its section, its size, and its size on the tier."""
        self._use(CopyFiles.new(tier, checkpoint, sections or Sections()))

    def _use(self, files: CopyFiles) -> None:
        self.files = files
        """The copy's data files. A caller that has no reader writes through this."""
        self._components = Components(files)
        self._existing = ExistingFiles(files, self._components, self._checked)

    @classmethod
    def of(cls: type[W], tier: Tier, checkpoint: Manifest, **options: Any) -> W:
        """A writer of an existing checkpoint, or of its weights. The options are those of the constructor."""
        return cls(tier, checkpoint.id, Sections.of(checkpoint), **options)

    @classmethod
    def join(cls: type[W], tier: Tier, checkpoint: str, sections: Sections | None = None) -> W:
        """A writer that adds parts under another process's lease. It neither lists nor seals the copy."""
        return cls(tier, checkpoint, sections, exclusive=False)

    def __enter__(self: W) -> W:
        with ExitStack() as lease:
            others = lease.enter_context(self._writing())
            self._has_damage_lease = any((s.checkpoint, s.purpose) == (self._id, "damage") for s in others)
            self._components.wait_for_deleters(others)
            self._lease = lease.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._lease.__exit__(*failure)  # type: ignore[arg-type]

    @property
    def is_suspect(self) -> bool:
        """Whether the copy is known to be damaged."""
        return self._existing.is_suspect

    @property
    def saved(self) -> int:
        """The bytes that compression has saved so far."""
        return sum(size - stored for _, size, stored in self._sizes.values())

    @property
    def stored(self) -> Counter[str]:
        """The bytes that the files written or kept so far take up in each section."""
        total = Counter[str]()
        for section, _, stored in self._sizes.values():
            total[section] += stored
        return total

    def resume(self, *, suspect: bool = False) -> Manifest | None:
        """Find the files that earlier writers left. Returns the manifest if the copy is already sealed."""
        tier, id = self._tier, self._id
        is_new = tier.scan(id) == {}
        if not is_new:
            with suppress(Missing, Corrupt):
                self._sealed = tier.manifest(id)
                self._use(CopyFiles.of(tier, self._sealed))
                tier.sync(id)  # The manifest's writer may have been killed before it synced.
        damaged = self._components.wait_for_deleters()
        found = self._existing.listed = (
            set() if is_new and not self.files.components else self.files.listing()
        )
        suspect |= layout.MANIFEST in found and not self._sealed
        if self._has_damage_lease is None or found:  # A reader may have found damage since the lease.
            self._has_damage_lease = bool(tier.leases_for(id, "damage"))
        suspect |= self._has_damage_lease
        if self._sealed and self.files.components:
            present = {name.split("/")[1] for name in found - _own(found)}
            suspect |= any(size and each not in present for each, size in self._sealed.components.items())
            suspect |= bool(damaged or (self._sealed.weights and not tier.has(layout.weights_id(id))))
        self._existing.is_suspect = suspect
        if self._is_sole_writer:  # No other writer is active, so temporary files are those of a killed one.
            tier.delete_files(id, filter(layout.is_temporary, _own(found)))
            self._components.delete_temporaries(found - _own(found))
        self._checked.load(found)
        return self._sealed

    # Files

    def items_of(self, part: int, reader: Reader) -> list[Item]:
        """A part's files, and then its record."""
        return [*self.files.data_files(reader.record(part), reader.checkpoint), part]

    def write_part(self, part: int, reader: Reader, flow: Flow = iter) -> int:
        """Write a part's files and then its record. Returns their size before compression."""
        self.write(items := self.items_of(part, reader), reader, flow)
        return sum(size_of(item, reader.checkpoint) for item in items)

    def write(self, items: Sequence[Item], reader: Reader, flow: Flow = iter) -> None:
        """Write the files and records among `items` that are missing or cannot be trusted."""
        check = CopyCheck(self.files, reader.checkpoint)
        width = self._tier.driver.parallelism
        lacking: list[Item] = []

        def classify(item: Item) -> None:
            if not (self._existing.has(item) and self._keep(item, check, flow)):
                lacking.append(item)

        for_each_item(classify, items, width)
        self._checked.invalidate(self._names(lacking))
        send = partial(for_each_item, partial(self._send, reader, flow), width=width)
        groups = self._concurrent_groups(lacking)
        for_each(send, groups, len(groups))
        self._check_sent(check, lacking)
        self._existing.good |= self._names(lacking)

    def write_file(self, file: File, blocks: Iterable[Block], checkpoint: Manifest) -> int:
        """Write a file of a new checkpoint, unless its component has it. Returns its size on the tier."""
        check = CopyCheck(self.files, checkpoint)
        if not (self._existing.has(file) and self._keep(file, check, iter)):
            self._note_size(file, file.size, self.files.write(file.name, Stream(blocks, file.size)))
            self._check_sent(check, [file])
        return self._sizes[file.name][2]

    def write_record(self, part: int, record: bytes) -> None:
        self._tier.write(self.files.record_path(part), record)
        self._note_size(part, len(record), len(record))

    # The manifest

    def seal(self, manifest: Manifest) -> None:
        """Write the manifest, once all its parts are stored. It may replace a manifest with fewer parts."""
        existing, components = self._existing, self._components
        if existing.listed and not self._sealed:  # An interrupted copy may have had another compression.
            self._tier.delete_files(self._id, self._strays(existing.listed, existing.good))
        # A writer that adds parts to a sealed copy has not read the others, in which known damage may be.
        known = components.wait_for_deleters()
        components.seal(manifest, components.found_damaged - known if self._sealed else components.damaged)

    def unseal(self) -> None:
        """Delete the manifests of a new checkpoint, and leave the files."""
        for id in (self._id, *filter(layout.is_weights_id, self.files.components)):
            self._tier.delete(f"{id}/{layout.MANIFEST}")

    def discard(self) -> None:
        """Delete a copy that will not be finished. Errors of the tier are ignored."""
        with ignoring(TierError, doing="discarding an unfinished copy"):
            self._tier.erase(self._id)

    def _concurrent_groups(self, items: list[Item]) -> list[list[Item]]:
        """On a node's disk, the records are written beside the files, so that their syncs add no time.

        Elsewhere they come last, since other writers take a record to mean that its part is complete.
        """
        if not (self._is_sole_writer and self._tier.driver.per_node):
            return [items]
        return [[i for i in items if isinstance(i, File)], [i for i in items if isinstance(i, int)]]

    def _keep(self, item: Item, check: CopyCheck, flow: Flow, *, may_read: bool = True) -> bool:
        """Count an existing file as part of the copy, if it can be trusted."""
        if is_good := self._existing.can_keep(item, check, flow, may_read=may_read):
            self._measure(item, check)
        return is_good

    def _strays(self, found: set[str], needed: set[str]) -> list[str]:
        """The files that the copy does not need. In a component, another copy may need them."""
        if layout.is_weights_id(self._id):
            return []
        return sorted(_own(found) - needed - {layout.MANIFEST})

    def _send(self, reader: Reader, flow: Flow, item: Item) -> None:
        if isinstance(item, int):
            self.write_record(item, reader.record_bytes(item))
        else:
            stored = self.files.write(item.name, Stream(flow(reader.blocks(item)), item.size))
            self._note_size(item, item.size, stored)

    def _check_sent(self, check: CopyCheck, items: Sequence[Item]) -> None:
        """Read back what the store did not verify. A base always is, since many copies will rely on it."""
        if not self._tier.driver.checks_writes:
            unchecked = [item for item in items if self._read_back or self.files.section_of(item) == "base"]
            read_back = partial(check.read_back, deletes_bad=not self._sealed)
            for_each_item(read_back, unchecked, self._tier.driver.parallelism)

    def _measure(self, item: Item, check: CopyCheck) -> None:
        """Note the sizes of an item that this writer has not written."""
        if isinstance(item, int):
            size = size_of(item, check.copy)
            self._note_size(item, size, size)
        elif item.name not in self._sizes:
            self._note_size(item, item.size, self.files.footprint(item))

    def _note_size(self, item: Item, size: int, stored: int) -> None:
        self._sizes[name_of(item)] = self.files.section_of(item), size, stored

    def _names(self, items: Iterable[Item]) -> set[str]:
        return {name for item in items for name in self.files.names_of(item)}


def _own(names: set[str]) -> set[str]:
    """The stored names of the files in a copy's own folder."""
    return {name for name in names if not is_in_component(name)}
