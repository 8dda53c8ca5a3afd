"""The marks of one run on one tier."""

from collections.abc import Iterable

from tierctl.tiers import layout
from tierctl.tiers.format import document
from tierctl.tiers.format.marks import Mark, decode_mark, is_mark_name
from tierctl.tiers.tier_files import TierFiles


class TierMarks(TierFiles):
    """The methods of `Tier` that list, read and write marks."""

    def mark_names(self) -> list[str]:
        return [entry.name for entry in self.list_folder(layout.MARKS) if is_mark_name(entry.name)]

    def mark(self, name: str) -> Mark:
        path = f"{layout.MARKS}/{name}"
        return decode_mark(name, self._read_start(path), self.describe(path))

    def add_mark(self, mark: Mark) -> None:
        path = f"{layout.MARKS}/{mark.name}"
        self.write(path, document.encode_checked(mark, self.describe(path)))

    def add_missing_marks(self, marks: Iterable[Mark]) -> None:
        present = self.mark_names()
        for mark in marks:
            if mark.name not in present:
                self.add_mark(mark)

    def remove_mark(self, name: str) -> None:
        self.delete(f"{layout.MARKS}/{name}")
