"""The marks of one run on one tier."""

from collections.abc import Iterable

from tierctl.errors import TierError
from tierctl.tiers import layout
from tierctl.tiers.format import document
from tierctl.tiers.format.marks import Mark, is_mark_name
from tierctl.tiers.format.run_marks import decode_mark
from tierctl.tiers.format.summary import Summary
from tierctl.tiers.tier_files import TierFiles
from tierctl.tiers.util.log import ignoring


class TierMarks(TierFiles):
    """The methods of `Tier` that list, read and write marks."""

    def mark_names(self) -> list[str]:
        return [entry.name for entry in self.list_folder(layout.MARKS) if is_mark_name(entry.name)]

    def mark(self, name: str) -> Mark:
        path = f"{layout.MARKS}/{name}"
        return decode_mark(name, self._read_start(path), self.describe(path))

    def add_mark(self, mark: Mark) -> None:
        """Write a mark. Once a summary is durable here, the marks that it replaces are removed."""
        path = f"{layout.MARKS}/{mark.name}"
        self.write(path, document.encode_checked(mark, self.describe(path)))
        if isinstance(mark, Summary):
            with ignoring(TierError, doing="removing the marks that a summary replaces"):
                self.delete_all([f"{layout.MARKS}/{name}" for name in self.replaced_by(mark)])

    def replaced_by(self, summary: Summary) -> list[str]:
        """The names of the marks here that the summary makes unnecessary.

        A finish mark stays beside the checkpoint that it names, for readers that ignore a summary's history.
        """
        names = {*filter(summary.replaces, self.mark_names())}
        if names and not self.driver.in_memory:
            names -= summary.finishes_of({layout.checkpoint_of(entry.name) for entry in self.list_folder()})
        return sorted(names)

    def add_missing_marks(self, marks: Iterable[Mark]) -> None:
        present = self.mark_names()
        for mark in marks:
            if mark.name not in present:
                self.add_mark(mark)

    def remove_mark(self, name: str) -> None:
        self.delete(f"{layout.MARKS}/{name}")
