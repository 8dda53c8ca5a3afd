"""Writes one task's portion of a copy. There is no leader: the task that finds all files verified seals it.

A file that exists may still be bad, since its writer may have died before reading it back. So each task
ends by writing a note of the files that it has verified, and only then looks for the other tasks' notes.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tierctl._native import crc32c
from tierctl.engine.mover.executor import Meter
from tierctl.engine.operations.archive_tasks import Task
from tierctl.engine.storage.copy_check import Item, name_of, size_of
from tierctl.engine.storage.joint_writer import JointWriter
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.tiers import layout
from tierctl.tiers.copy_files import CopyFiles, Sections
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.threads import pipeline


class Outcome(NamedTuple):
    """The size of a portion, and whether its task sealed the copy."""

    sealed: bool
    files: int
    bytes: int


@dataclass(frozen=True)
class Portion:
    """The files of one copy that one task writes to the tier `to`."""

    checkpoint: Manifest
    to: Tier
    task: Task | None
    """If this is None, the portion is every file of `parts`."""
    sources: list[Tier]
    parts: Sequence[int]
    """The parts whose files the tasks divide."""
    reusable: Collection[str] = ()
    """The components that the tier has. Their files are checked, and do not count as sent."""

    def measure(self) -> Outcome:
        """What `write` would send, for a dry run."""
        with Reader(self.checkpoint, self.sources, records_damage=False) as reader:
            items = self._items(reader)
        return self._outcome(items, sealed=False)

    def write(self, meter: Meter, rate: float | None) -> Outcome:
        to, id = self.to, self.checkpoint.id
        number, count = self.task or (crc32c(os.fsencode(node_name())) >> 8, 0)
        with JointWriter.of(
            to, self.checkpoint, read_back=True, portion=f"{count:06x}{number:06x}"
        ) as writer:
            if writer.resume():
                return Outcome(False, 0, 0)
            # The source's lease ends before the note is written, so that the task that seals can also prune.
            with Reader(self.checkpoint, self.sources) as reader:
                items = self._items(reader)
                description = f"step {self.checkpoint.step}: {self.sources[0].name} -> {to.name}"
                with meter(description, self._outcome(items, sealed=False).bytes) as progress:
                    writer.write(items, reader, RateLimiter(rate, progress))
            reader.warn_of_faults()
            writer.note_good_files()
            found = writer.files.listing()
            sealed = layout.MANIFEST not in found and bool(writer.seal_if_complete(self.checkpoint, found))
            if not sealed and to.has(id):
                writer.delete_notes(found)
            return self._outcome(items, sealed=sealed)

    def _items(self, reader: Reader) -> list[Item]:
        """The records and files in this portion."""
        items: dict[str, Item] = {name_of(part): part for part in self.parts}
        for record in pipeline(reader.record, self.parts, reader.parallelism):
            items |= {file.name: file for file in self.checkpoint.files_of(record)}
        sizes = {name: size_of(item, self.checkpoint) for name, item in items.items()}
        base = {name: sizes.pop(name) for name in items if layout.section_of(name) == "base"}
        # The base is divided on its own, since the tasks would be unevenly loaded if the tier has it.
        task = self.task or Task()
        own = task.portion(self.checkpoint.id, sizes) | task.portion(f"{self.checkpoint.id}/base", base)
        return [item for name, item in items.items() if name in own]

    def _outcome(self, items: list[Item], *, sealed: bool) -> Outcome:
        files = CopyFiles.new(self.to, self.checkpoint.id, Sections.of(self.checkpoint))
        sent = [item for item in items if files.folder_of(item) not in self.reusable]
        return Outcome(sealed, len(sent), sum(size_of(item, self.checkpoint) for item in sent))
