"""Decodes marks, and presents a run's marks in the same way whether or not a summary has replaced some."""

from functools import cached_property
from typing import TypeVar

from tierctl.errors import Corrupt, NewerFormat
from tierctl.tiers import layout
from tierctl.tiers.format import document
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE
from tierctl.tiers.format.marks import Annotation, Finish, Imported, Mark, Marks, Pin, Receipt, Start, Unpin
from tierctl.tiers.format.summary import Summary, is_summary
from tierctl.tiers.layout import Generation

_KINDS = {cls.kind: cls for cls in (Start, Finish, Pin, Unpin, Annotation, Imported, Receipt)}
M = TypeVar("M", bound=Mark)


def decode_mark(name: str, data: bytes, what: str) -> Mark:
    kind = Summary if is_summary(name, data) else _KINDS.get(name.partition("-")[0])
    if kind is None:
        document.require_known_format(data, what)
        raise NewerFormat(f"{what} is a kind of mark that this release does not know; upgrade tierctl")
    mark = document.decode(kind, data, what, MAX_DOCUMENT_SIZE)
    if mark.name != name:
        raise Corrupt(f"{what} holds a different mark than its name says")
    return mark


class RunMarks(Marks):
    """A run's marks, including those in its summaries. `by_name` has only those that are files.

    `of(Start)` and `of(Finish)` unpack the whole history. The other queries do so only if they must.
    """

    def of(self, kind: type[M]) -> list[M]:
        marks = self.since(None) if kind in (Start, Finish) else self.current
        return [mark for mark in marks if isinstance(mark, kind)]

    def has(self, name: str) -> bool:
        """Whether the mark with this name is known, from its file or from a summary."""
        return name in self.by_name or self.is_summarized(name)

    def has_all(self, summary: Summary) -> bool:
        """Whether all the marks that this summary replaces are known."""
        files = (mark.token for mark in self.by_name.values())
        return not summary.replaced_tokens.difference(
            files, *(each.replaced_tokens for each in self.summaries)
        )

    def is_summarized(self, name: str) -> bool:
        """Whether a summary has replaced the mark with this name."""
        return any(summary.replaces(name) for summary in self.summaries)

    @cached_property
    def summaries(self) -> list[Summary]:
        """The summaries that no other has replaced. There are several only if jobs made them apart."""
        found = [mark for mark in self.by_name.values() if isinstance(mark, Summary)]
        return [summary for summary in found if not any(other.replaces(summary.name) for other in found)]

    @cached_property
    def current(self) -> list[Mark]:
        """The marks that belong in files of their own, with the summaries last."""
        marks = (mark for mark in self.by_name.values() if not isinstance(mark, Summary))
        return [*(mark for mark in marks if not self.is_summarized(mark.name)), *self.summaries]

    @cached_property
    def recent_starts(self) -> list[Start]:
        """The start marks that are in no summary, newest first."""
        starts = (mark for mark in self.current if isinstance(mark, Start))
        return sorted(starts, key=lambda start: start.generation, reverse=True)

    def since(self, generation: Generation | None) -> list[Start | Finish]:
        """The start and finish marks of this generation and of the later ones. None means all."""
        oldest = generation or Generation(-1, "")
        old = {
            m.token: m for summary in self.summaries if oldest <= summary.generation for m in summary.marks
        }
        marks = (*old.values(), *self.current)
        return [mark for mark in marks if isinstance(mark, Start | Finish) and mark.generation >= oldest]

    def starts_since(self, generation: Generation | None) -> list[Start]:
        return [mark for mark in self.since(generation) if isinstance(mark, Start)]

    def finishes_since(self, generation: Generation) -> list[Finish]:
        return [mark for mark in self.since(generation) if isinstance(mark, Finish)]

    def newest_start(self, by: str | None = None) -> Start | None:
        """The start mark of the highest generation, or of the highest that `by` started."""
        recent = next((start.generation for start in self.recent_starts if by in (None, start.by)), None)
        starts = (start for start in self.starts_since(recent) if by in (None, start.by))
        return max(starts, key=lambda start: start.generation, default=None)

    def is_final(self, checkpoint: str) -> bool:
        """Whether a job ended cleanly with this checkpoint."""
        named = (mark.checkpoint for mark in self.current if isinstance(mark, Finish))
        is_id = layout.is_id(checkpoint)
        return checkpoint in named or (is_id and any(checkpoint in each.finals for each in self.summaries))
