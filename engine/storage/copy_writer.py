"""Writes and seals a copy. Every copy on every tier is made through `CopyWriter`."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain

from tierctl.engine.storage.checked_files import CheckedFiles
from tierctl.engine.storage.copy_check import CopyCheck, Flow, Item, Stats, for_each_item, name_of, size_of
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Corrupt, Denied, Frozen, Missing, TierError, Unreachable
from tierctl.tiers import layout
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.driver import Stream
from tierctl.tiers.format.manifest import File, Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import pipeline


class CopyWriter:
    """Writes one copy on one tier. As a context manager, it holds the copy's write lease.

    An existing file is kept only if it has the right size and its bytes are known to be good: the store
    checked them on arrival, their writer listed them in a note (see `CheckedFiles`), or they read back
    correctly.
    """

    def __init__(
        self,
        tier: Tier,
        checkpoint: str,
        *,
        exclusive: bool = True,
        read_back: bool = False,
        portion: str = "",
    ) -> None:
        """An `exclusive` writer waits for earlier writers, except those of another `portion`.

        With `read_back`, files written to a store that verifies no checksums are read back and checked.
        """
        self.files = CopyFiles.new(tier, checkpoint)
        """The copy's data files. A caller that has no reader writes through this."""
        self.is_suspect = False
        """Whether the copy is known to be damaged, so that each existing file must be read to be trusted."""
        self.found_existing = False
        """Whether any file that this writer was asked to write already existed."""
        self._tier = tier
        self._id = checkpoint
        self._writing = partial(tier.writing, checkpoint, alone=exclusive, portion=portion)
        self._is_sole_writer = exclusive and not portion
        self._read_back = read_back
        self._lease = ExitStack()
        self._checked = CheckedFiles(tier, checkpoint)
        self._sealed: Manifest | None = None
        self._found: set[str] | None = None
        self._items: list[Item] = []
        self._good: set[str] = set()
        self._bad: dict[str, Stats] = {}
        self._saved: dict[str, int] = {}

    @classmethod
    def join(cls, tier: Tier, checkpoint: str) -> "CopyWriter":
        """A writer that adds parts under another process's lease. It neither lists nor seals the copy."""
        return cls(tier, checkpoint, exclusive=False)

    def __enter__(self) -> "CopyWriter":
        self._lease.enter_context(self._writing())
        return self

    def __exit__(self, *failure: object) -> None:
        self._lease.__exit__(*failure)  # type: ignore[arg-type]

    @property
    def saved(self) -> int:
        """The bytes that compression has saved so far."""
        return sum(self._saved.values())

    def resume(self, *, suspect: bool = False) -> Manifest | None:
        """Find the files that earlier writers left. Returns the manifest if the copy is already sealed."""
        tier, id = self._tier, self._id
        with suppress(Missing, Corrupt):
            self._sealed = tier.manifest(id)
            self.files = CopyFiles.of(tier, self._sealed)
            tier.sync(id)  # The manifest's writer may have been killed before it synced.
        self._found = set(tier.files(id))
        has_bad_manifest = layout.MANIFEST in self._found and not self._sealed
        self.is_suspect = suspect or has_bad_manifest or bool(tier.leases_for(id, "damage"))
        if self._is_sole_writer:  # No other writer is active, so temporary files are those of a killed one.
            tier.delete_files(id, filter(layout.is_temporary, self._found))
        self._checked.load(self._found)
        return self._sealed

    # Files

    def write_part(self, part: int, reader: Reader, flow: Flow = iter) -> int:
        """Write a part's files and then its record. Returns their size before compression."""
        items: list[Item] = [*reader.record(part).files, part]
        self.write(items, reader, flow)
        return sum(size_of(item, reader.checkpoint) for item in items)

    def write(self, items: Sequence[Item], reader: Reader, flow: Flow = iter) -> None:
        """Write the files and records among `items` that are missing or cannot be trusted."""
        check = CopyCheck(self.files, reader.checkpoint)
        width = self._tier.driver.parallelism
        lacking: list[Item] = []

        def classify(item: Item) -> None:
            if not (self._is_present(item) and self._can_keep(item, check, flow)):
                lacking.append(item)

        for_each_item(classify, items, width)
        self._checked.invalidate(self._names(lacking))
        for_each_item(partial(self._send, reader, flow), lacking, width)
        if self._read_back and not self._tier.driver.checks_writes:
            for_each_item(partial(self._check_sent, check, reader.checkpoint.step), lacking, width)
        self._good |= self._names(lacking)

    def write_record(self, part: int, record: bytes) -> None:
        self._tier.write(f"{self._id}/{layout.record_name(part)}", record)

    def note_good_files(self) -> str | None:
        """List this writer's good files in a note, for the writer that seals. Returns the note's path."""
        return self._checked.add(self._good) if self._good else None

    def delete_bad_files(self, checkpoint: Manifest, flow: Flow = iter) -> None:
        """Read a damaged copy and delete its bad files, since writers from `join` would keep them."""
        check = CopyCheck(self.files, checkpoint)
        keep = partial(self._can_keep, check=check, flow=flow)
        for part in range(len(checkpoint.parts)):
            with ignoring(Corrupt, doing="checking a part"):  # Without a record, none of its files is kept.
                for_each_item(keep, check.items(part), self._tier.driver.parallelism)
        kept = self._good | {layout.MANIFEST}
        self._tier.delete_files(self._id, sorted((self._found or set()) - kept))
        self._found, self.is_suspect = set(self._good), False
        self._bad.clear()
        self._tier.remove_leases(self._id, "damage")

    # The manifest

    def seal(self, manifest: Manifest) -> None:
        """Write the manifest, once all its parts are stored. It may replace a manifest with fewer parts."""
        if self._found and not self._sealed:  # An interrupted copy may have had another compression.
            self._tier.delete_files(self._id, sorted(self._found - self._good - {layout.MANIFEST}))
        self._tier.seal(manifest)

    def seal_if_complete(self, checkpoint: Manifest, found: set[str], flow: Flow = iter) -> Manifest | None:
        """Seal a copy that several writers share, if all its files are present and good.

        `found` is a fresh listing of the copy. Returns the manifest, or None if the copy is not complete.
        """
        if self.missing_parts(checkpoint, found, include_bad=False):
            return None
        check, parts = CopyCheck(self.files, checkpoint), range(len(checkpoint.parts))
        names = {name(part) for part in parts for name in (layout.record_name, layout.tensors_name)}
        is_plain = checkpoint.kind == "state" and not self.files.compression
        if not is_plain or any(map(self._needs_check, names)):
            try:
                listed = pipeline(check.items, parts, self._tier.driver.parallelism)
                self._items = self._items or list(chain.from_iterable(listed))
            except Corrupt as error:
                log.debug("waiting for a record to be written again: %s", error)
                return None
            names = self._names(self._items)
            if not (found >= names and self._verify_all(self._items, check, found, flow)):
                return None
        elif not found >= names:
            return None
        notes = {name for name in found if name.startswith(f"{layout.NOTES}/")}
        self._tier.delete_files(self._id, sorted(found - names - notes - {layout.MANIFEST}))
        self._tier.seal(copy := self.files.manifest(checkpoint, self.saved))
        self.delete_notes(notes)
        return copy

    def missing_parts(self, checkpoint: Manifest, found: set[str], *, include_bad: bool = True) -> list[int]:
        """The parts whose record is not among `found`, or whose tensors were found bad."""
        bad = self._bad if include_bad else {}
        return [
            part
            for part in range(len(checkpoint.parts))
            if layout.record_name(part) not in found or layout.tensors_name(part) in bad
        ]

    def delete_notes(self, found: Iterable[str]) -> None:
        """Delete the notes among `found`, which is a listing of a sealed copy."""
        if notes := [name for name in found if name.startswith(f"{layout.NOTES}/")]:
            with ignoring(TierError, doing="deleting notes"):  # A late writer deletes its own note.
                self._tier.delete_files(self._id, notes)
                self._tier.tidy(f"{self._id}/{layout.NOTES}")

    def unseal(self) -> None:
        """Delete the manifest, and leave the files."""
        self._tier.delete(f"{self._id}/{layout.MANIFEST}")

    def discard(self) -> None:
        """Delete a copy that will not be finished. Errors of the tier are ignored."""
        with ignoring(TierError, doing="discarding an unfinished copy"):
            self._tier.erase(self._id)

    def _can_keep(self, item: Item, check: CopyCheck, flow: Flow, *, may_read: bool = True) -> bool:
        """Decide whether an existing file can be trusted, and make it durable if so.

        This is the only place that applies the rule in the class's docstring.
        """
        names, driver = self.files.names_of(item), self._tier.driver
        if self._good.issuperset(names):
            return True
        stats: Stats = ()
        try:
            stats = check.stat(item)
            is_checked = check.matches_store(item, stats)
            if is_checked is None:
                is_checked = driver.checks_writes and not driver.checks_late
            if self.is_suspect or not (is_checked or self._checked.are_checked(names, stats)):
                if not may_read or self._bad.get(name_of(item)) == stats:
                    return False
                check.read(item, flow)
            self._count_saved(item)
        except (Corrupt, Frozen) as error:
            log.debug("an existing file cannot be kept: %s", error)
            self._bad[name_of(item)] = stats
            return False
        if not self._checked.are_checked(names, stats):  # Its writer may have died before the folder sync.
            for folder in {f"{self._id}/{name}".rpartition("/")[0] for name in names}:
                self._tier.sync(folder)
        self._bad.pop(name_of(item), None)
        self._good.update(names)
        return True

    def _verify_all(self, items: list[Item], check: CopyCheck, found: set[str], flow: Flow) -> bool:
        """Whether all items are good.

        An item that no note lists is read back, unless another writer is active and may still list it.
        """
        self._checked.load(found)
        may_read = self._is_sole_writer or len(self._tier.writers(self._id)) < 2
        unverified: list[Item] = []

        def verify(item: Item) -> None:
            if not any(map(self._needs_check, self.files.names_of(item))):
                self._count_saved(item)
                return
            self._checked.refresh()
            if not self._can_keep(item, check, flow, may_read=may_read and not unverified):
                unverified.append(item)

        for_each_item(verify, items, self._tier.driver.parallelism)
        return not unverified

    def _needs_check(self, name: str) -> bool:
        """Whether a file must still be checked before the copy is sealed.

        A file that appeared while this was the sole lease holder was just written by a writer from `join`.
        It needs no check, except with `read_back`.
        """
        is_new = self._is_sole_writer and not self._read_back and name not in (self._found or ())
        return name not in self._good and not is_new

    def _is_present(self, item: Item) -> bool:
        names = self.files.names_of(item)
        present = [name in self._found if self._found is not None else self._exists(name) for name in names]
        self.found_existing |= any(present)
        return all(present)

    def _exists(self, name: str) -> bool:
        """Whether a file exists. It asks by name, since a listing grows with the number of nodes."""
        try:
            self._tier.open(f"{self._id}/{name}")(0, 1)
        except (Missing, Frozen) as error:
            return isinstance(error, Frozen)
        return True

    def _send(self, reader: Reader, flow: Flow, item: Item) -> None:
        if isinstance(item, int):
            self.write_record(item, reader.record_bytes(item))
        else:
            stored = self.files.write(item.name, Stream(flow(reader.blocks(item)), item.size))
            self._saved[item.name] = item.size - stored

    def _check_sent(self, check: CopyCheck, step: int, item: Item) -> None:
        """Read back a file that was just written. If it is bad, delete it from an unsealed copy and raise."""
        try:
            check.read(item)
        except (Corrupt, Frozen) as error:
            if not self._sealed:
                with ignoring(TierError, doing="deleting a file that failed its read-back"):
                    self._tier.delete_files(self._id, self.files.names_of(item))
            if isinstance(error, Frozen):
                raise Denied(
                    f'tier "{self._tier.name}" checks nothing that it is sent, and froze step {step} before '
                    "it could be read back, so that copy was not sealed; store data in a class that can be "
                    "read at once, and let a rule of the store freeze it later"
                ) from None
            message = f'tier "{self._tier.name}" gave back other bytes than it was sent: {error}'
            raise Unreachable(message) from None

    def _count_saved(self, item: Item) -> None:
        if isinstance(item, File) and item.name not in self._saved:
            self._saved[item.name] = item.size - self.files.footprint(item)

    def _names(self, items: Iterable[Item]) -> set[str]:
        return {name for item in items for name in self.files.names_of(item)}
