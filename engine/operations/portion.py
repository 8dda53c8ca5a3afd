"""Writes one task's portion of a copy, with no leader. Whoever finds all of it vouched for seals it.

Being there is not enough for a file, since its writer may have died before reading it back. So each
task ends by leaving a note of the files that it knows to be good, and only then looks for the others'.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tierctl._native import crc32c
from tierctl.engine.executor import Meter
from tierctl.engine.gathering import seal_if_complete
from tierctl.engine.operations.tasks import Task
from tierctl.engine.reader import Reader
from tierctl.engine.transfer import Pace
from tierctl.errors import Corrupt, Denied, Frozen, Missing, Unreachable
from tierctl.tiers import document, layout
from tierctl.tiers.copies import CopyFiles
from tierctl.tiers.driver import Stream
from tierctl.tiers.leases import Lease, new_token, node_name
from tierctl.tiers.manifest import MAX_RECORD_SIZE, File, Manifest
from tierctl.tiers.threads import for_each, pipeline
from tierctl.tiers.tier import Tier

_NOTE = f"{layout.NOTES}/good-"

Item = File | int
"""A file, or the number of a part, which stands for its record."""


class _Note(document.Model):
    names: list[str]


class Outcome(NamedTuple):
    sealed: bool
    """By this task."""
    files: int
    bytes: int


class Portion:
    def __init__(
        self, checkpoint: Manifest, to: Tier, task: Task | None, meter: Meter, rate: float | None
    ) -> None:
        """With no `task`, the portion is all that this node has."""
        self._checkpoint = checkpoint
        self._id = checkpoint.id
        self._to = to
        self._task = task
        self._meter = meter
        self._rate = rate
        self._files = CopyFiles.new(to, checkpoint.id)

    def rehearse(self, sources: list[Tier], parts: Iterable[int]) -> Outcome:
        with Reader(self._checkpoint, sources, notes_damage=False) as reader:
            return self._outcome(False, self._items(reader, parts))

    def write(self, sources: list[Tier], parts: Iterable[int]) -> Outcome:
        """`parts` are those that the tasks divide among them."""
        to, id = self._to, self._id
        with self._writing():
            if to.has(id):
                return Outcome(False, 0, 0)
            # The source's lease ends before the note is written, so that whoever seals can also prune.
            with Reader(self._checkpoint, sources) as reader:
                items = self._items(reader, parts)
                self._fill(reader, items)
            reader.warn_of_faults()
            if items:
                note = _Note(names=[name for item in items for name in self._names(item)])
                to.write(f"{id}/{_NOTE}{new_token()}.json", document.encode(note))
            return self._outcome(self._seal_if_vouched_for(), items)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Waits for deleters and earlier writers, other than the tasks that have the other portions."""
        by_node = crc32c(os.fsencode(node_name())) >> 8, 0
        number, count = (f"{n:06x}" for n in self._task or by_node)
        token = new_token() + count + number

        def is_ahead(rival: Lease) -> bool:
            is_sibling = rival.token[-12:-6] == count and rival.token[-6:] != number
            is_earlier_writer = rival.purpose == "write" and rival.token < token
            return rival.purpose == "delete" or (is_earlier_writer and not is_sibling)

        with self._to.leased(self._id, "write", token) as rivals:
            if ahead := {rival.token for rival in rivals if is_ahead(rival)}:
                self._to.outwait(self._id, lambda lease: lease.token in ahead)
            yield

    def _items(self, reader: Reader, parts: Iterable[int]) -> list[Item]:
        parts = list(parts)
        items: dict[str, Item] = {layout.record_name(part): part for part in parts}
        for record in pipeline(reader.record, parts, reader.parallelism):
            items |= {file.name: file for file in record.files}
        own = (self._task or Task()).portion(
            self._id, {name: self._size(item) for name, item in items.items()}
        )
        return [item for name, item in items.items() if name in own]

    def _fill(self, reader: Reader, items: list[Item]) -> None:
        driver, found = self._to.driver, set(self._to.files(self._id))
        notes = self._notes(found)
        vouched = set[str]().union(*notes.values())
        lacking = [item for item in items if not found.issuperset(self._names(item))]
        if not driver.checks_writes or driver.checks_late:
            unchecked = (item for item in items if not vouched.issuperset(self._names(item)))
            present = [item for item in unchecked if found.issuperset(self._names(item))]
            lacking += [item for item, _ in self._faults(present)]

        # A note that has outlived its files must not vouch for the new ones.
        coming = {name for item in lacking for name in self._names(item)}
        self._to.delete_files(self._id, [note for note, names in notes.items() if names & coming])
        what = f"step {self._checkpoint.step}: {reader.tiers[0].name} -> {self._to.name}"
        with self._meter(what, sum(map(self._size, lacking))) as progress:
            send = partial(self._send, reader, Pace(self._rate, progress))
            for batch, width in self._batches(lacking):
                for_each(send, batch, width)
        for item, fault in [] if driver.checks_writes else self._faults(lacking):
            self._to.delete_files(self._id, list(self._names(item)))
            raise Unreachable(f'tier "{self._to.name}" gave back other bytes than it was sent: {fault}')

    def _send(self, reader: Reader, pace: Pace, item: Item) -> None:
        if isinstance(item, int):
            self._to.write(f"{self._id}/{layout.record_name(item)}", reader.record_bytes(item))
        else:
            self._files.write(item.name, Stream(pace(reader.blocks(item)), item.size))

    def _faults(self, items: list[Item]) -> list[tuple[Item, Corrupt]]:
        """Reads them back from the copy."""
        faults: list[tuple[Item, Corrupt]] = []

        def check(item: Item) -> None:
            try:
                for _ in [reader.record_bytes(item)] if isinstance(item, int) else reader.blocks(item):
                    pass
            except Corrupt as error:
                faults.append((item, error))
            except Frozen:
                raise Denied(
                    f'tier "{self._to.name}" froze step {self._checkpoint.step} before it could be read '
                    "back, so that copy was not sealed; store data in a class that can be read at once"
                ) from None

        with Reader(self._files.manifest(self._checkpoint, 0), [self._to], unsealed=True) as reader:
            for batch, width in self._batches(items):
                for_each(check, batch, width)
        return faults

    def _seal_if_vouched_for(self) -> bool:
        to, id = self._to, self._id
        found = set(to.files(id))
        notes = {} if layout.MANIFEST in found else self._notes(found)
        good = found & set[str]().union(*notes.values())
        sealed = layout.MANIFEST not in found and seal_if_complete(self._checkpoint, to, good) is not None
        if sealed:  # The notes, and what killed writers left.
            to.delete_files(id, sorted(found - good))
        elif to.has(id):
            to.delete_files(id, [name for name in found if name.startswith(_NOTE)])
        return sealed

    def _notes(self, found: set[str]) -> dict[str, set[str]]:
        def read(name: str) -> set[str]:
            path = f"{self._id}/{name}"
            with suppress(Missing, Corrupt):  # Its files are then read back again.
                note = document.decode(_Note, self._to.read(path, MAX_RECORD_SIZE), path)
                return set(note.names)
            return set()

        names = [name for name in found if name.startswith(_NOTE)]
        return dict(zip(names, pipeline(read, names, self._to.driver.parallelism), strict=True))

    def _batches(self, items: list[Item]) -> list[tuple[list[Item], int]]:
        """Small files go side by side. A large one's blocks do so themselves."""
        small = [item for item in items if isinstance(item, int) or len(item.checksums) < 2]
        large: list[Item] = [item for item in items if isinstance(item, File) and len(item.checksums) >= 2]
        return [(small, min(self._to.driver.parallelism, len(small))), (large, 1)]

    def _names(self, item: Item) -> tuple[str, ...]:
        if isinstance(item, int):
            return (layout.record_name(item),)
        return self._files.names(item.name, item.size)

    def _size(self, item: Item) -> int:
        return self._checkpoint.parts[item].size if isinstance(item, int) else item.size

    def _outcome(self, sealed: bool, items: list[Item]) -> Outcome:
        return Outcome(sealed, len(items), sum(map(self._size, items)))
