"""Writes a copy together with other processes: the movers of a job's nodes, or the tasks of `archive`."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain

from tierctl.engine.storage.copy_check import CopyCheck, Flow, Item, for_each_item
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.errors import Corrupt, TierError
from tierctl.tiers import layout
from tierctl.tiers.copy_files import is_in_component
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import pipeline


class JointWriter(CopyWriter):
    """A `CopyWriter` that writes some of a copy's files, and may seal it once the others have written theirs.

    The writers tell each other in notes which files they have checked.
    """

    _items: Sequence[Item] = ()
    """The items of all parts, once all records could be read."""

    @property
    def found_existing(self) -> bool:
        """Whether any file that this writer was asked to write already existed."""
        return self._existing.found_any

    def note_good_files(self) -> str | None:
        """List the good files, and the components that this writer has repaired, for the writer that seals.

        Returns the note's path.
        """
        names = self._existing.good | self._components.found_damaged
        return self._checked.add(names) if names else None

    def delete_bad_files(self, checkpoint: Manifest, flow: Flow = iter) -> None:
        """Read a damaged copy and delete its bad files, since writers from `join` would keep them.

        Nothing is deleted from a component. Those writers read its files for as long as it counts as damaged.
        """
        existing = self._existing
        if not layout.is_weights_id(self._id):
            check, found = CopyCheck(self.files, checkpoint), existing.listed or set()
            keep = partial(self._keep, check=check, flow=flow)
            for part in range(len(checkpoint.parts)):
                with ignoring(Corrupt, doing="checking a part"):  # Without a record, no file of it is kept.
                    for_each_item(keep, check.items(part), self._tier.driver.parallelism)
            self._tier.delete_files(self._id, self._strays(found, existing.good))
            existing.listed = existing.good | set(filter(is_in_component, found))
            existing.bad.clear()
            self._tier.remove_leases(self._id, "damage")
        existing.is_suspect = False

    def seal_if_complete(self, checkpoint: Manifest, found: set[str], flow: Flow = iter) -> Manifest | None:
        """Seal a copy that several writers share, if all its files are present and good.

        `found` is a fresh listing of the copy. Returns the manifest, or None if the copy is not complete.
        """
        if self.missing_parts(checkpoint, found, include_bad=False):
            return None
        check, parts = CopyCheck(self.files, checkpoint), range(len(checkpoint.parts))
        names = {name(part) for part in parts for name in (layout.record_name, layout.tensors_name)}
        is_plain = checkpoint.kind == "state" and checkpoint.version == 1 and not self.files.compression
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
        self._tier.delete_files(self._id, self._strays(found, names | notes))
        for part, record in enumerate(checkpoint.parts):
            self._note_size(part, record.size, record.size)
        copy = self.files.manifest(checkpoint, self.saved, self.stored)
        repaired = {id for id in self._components.ids if self._checked.are_checked([id])}
        self._components.seal(copy, repaired | self._components.damaged)
        self.delete_notes(notes)
        return copy

    def missing_parts(self, checkpoint: Manifest, found: set[str], *, include_bad: bool = True) -> list[int]:
        """The parts whose record is not among `found`, or whose tensors were found bad."""
        bad = self._existing.bad if include_bad else {}
        return [
            part
            for part in range(len(checkpoint.parts))
            if self.files.names_of(part)[0] not in found
            or any(layout.tensors_name(part, section) in bad for section in layout.SECTIONS)
        ]

    def delete_notes(self, found: Iterable[str]) -> None:
        """Delete the notes among `found`, which is a listing of a sealed copy."""
        if notes := [name for name in found if name.startswith(f"{layout.NOTES}/")]:
            with ignoring(TierError, doing="deleting notes"):  # A late writer deletes its own note.
                self._tier.delete_files(self._id, notes)
                self._tier.tidy(f"{self._id}/{layout.NOTES}")

    def _verify_all(self, items: Sequence[Item], check: CopyCheck, found: set[str], flow: Flow) -> bool:
        """Whether all items are good.

        An item that no note lists is read back, unless another writer is active and may still list it.
        """
        self._checked.load(found)
        may_read = self._is_sole_writer or len(self._tier.writers(self._id)) < 2
        unverified: list[Item] = []

        def verify(item: Item) -> None:
            if not any(map(self._needs_check, self.files.names_of(item))):
                self._measure(item, check)
                return
            self._checked.refresh()
            if not self._keep(item, check, flow, may_read=may_read and not unverified):
                unverified.append(item)

        for_each_item(verify, items, self._tier.driver.parallelism)
        return not unverified

    def _needs_check(self, name: str) -> bool:
        """Whether a file must still be checked before the copy is sealed.

        A file that appeared while this was the sole lease holder was just written by a writer from `join`.
        It needs no check, except with `read_back`.
        """
        is_new = self._is_sole_writer and not self._read_back and name not in (self._existing.listed or ())
        return name not in self._existing.good and not is_new
