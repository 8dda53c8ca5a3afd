"""Writes one task's portion of a copy, with no leader. Whoever finds all of it vouched for seals it.

Being there is not enough for a file, since its writer may have died before reading it back. So each
task ends by leaving a note of the files that it knows to be good, and only then looks for the others'.
"""

import os
from collections.abc import Iterable
from typing import NamedTuple

from tierctl._native import crc32c
from tierctl.engine.mover.executor import Meter
from tierctl.engine.operations.archive_tasks import Task
from tierctl.engine.storage.copy_check import Item, name_of, size_of
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.tiers import layout
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import pipeline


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

    def rehearse(self, sources: list[Tier], parts: Iterable[int]) -> Outcome:
        with Reader(self._checkpoint, sources, notes_damage=False) as reader:
            items = self._items(reader, parts)
        return Outcome(False, len(items), self._size(items))

    def write(self, sources: list[Tier], parts: Iterable[int]) -> Outcome:
        """`parts` are those that the tasks divide among them."""
        to, id = self._to, self._id
        number, count = self._task or (crc32c(os.fsencode(node_name())) >> 8, 0)
        with CopyWriter(to, id, read_back=True, portion=f"{count:06x}{number:06x}") as writer:
            if writer.resume():
                return Outcome(False, 0, 0)
            # The source's lease ends before the note is written, so that whoever seals can also prune.
            with Reader(self._checkpoint, sources) as reader:
                items = self._items(reader, parts)
                what = f"step {self._checkpoint.step}: {sources[0].name} -> {to.name}"
                with self._meter(what, self._size(items)) as progress:
                    writer.write(items, reader, RateLimiter(self._rate, progress))
            reader.warn_of_faults()
            writer.vouch()
            found = set(to.files(id))
            sealed = layout.MANIFEST not in found and bool(writer.seal_if_complete(self._checkpoint, found))
            if not sealed and to.has(id):
                writer.delete_notes(found)
            return Outcome(sealed, len(items), self._size(items))

    def _items(self, reader: Reader, parts: Iterable[int]) -> list[Item]:
        parts = list(parts)
        items: dict[str, Item] = {name_of(part): part for part in parts}
        for record in pipeline(reader.record, parts, reader.parallelism):
            items |= {file.name: file for file in record.files}
        sizes = {name: size_of(item, self._checkpoint) for name, item in items.items()}
        own = (self._task or Task()).portion(self._id, sizes)
        return [item for name, item in items.items() if name in own]

    def _size(self, items: list[Item]) -> int:
        return sum(size_of(item, self._checkpoint) for item in items)
