"""The summary: one mark that holds the start and finish marks of a run's older generations."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from tierctl.errors import Corrupt
from tierctl.tiers.format.history import History
from tierctl.tiers.format.manifest import Line
from tierctl.tiers.format.marks import Finish, Mark, Start, ValidGeneration

_TOKEN_PREFIX = "fff"
"""How a summary's token begins. A count follows, which sorts it after the summaries that it includes."""


class Summary(Mark):
    """Replaces start and finish marks, and loses none of their fields.

    It is also a valid start mark, with the generation and the line of the newest one that it replaces. A
    reader that ignores `history` therefore finds the same live line.
    """

    kind = "start"
    generation: ValidGeneration
    line: Line
    by: str = "summary"
    tokens: str
    """The tokens of the marks that it replaces, including earlier summaries, separated by spaces."""
    finals: str
    """The checkpoints that those finish marks name, likewise."""
    abandoned: str
    """Checkpoints that a user abandoned knowingly, likewise. Judging them again needs no history."""
    history: str

    def replaces(self, name: str) -> bool:
        """Whether the mark with this file name is in the summary."""
        kind, _, rest = name.partition("-")
        return kind in (Start.kind, Finish.kind) and rest.removesuffix(".json") in self.replaced_tokens

    @cached_property
    def replaced_tokens(self) -> frozenset[str]:
        return frozenset(self.tokens.split())

    @cached_property
    def marks(self) -> list[Start | Finish]:
        """The marks in the history. The time that this takes grows with the run."""
        with self._reading() as history:
            return [_unpacked(history, name) for name in history.marks]

    def finishes_of(self, checkpoints: Collection[str]) -> set[str]:
        """The names of the finish marks that name one of these checkpoints."""
        if set(self.finals.split()).isdisjoint(checkpoints):
            return set()
        with self._reading() as history:
            return {name for name, fields in history.marks.items() if fields.get("checkpoint") in checkpoints}

    def _unpack(self) -> History:
        with self._reading() as history:
            return history

    @contextmanager
    def _reading(self) -> Iterator[History]:
        try:
            yield History(self.history)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Corrupt(f"the history in the mark {self.name} is not valid: {error!s:.200}") from None


def may_be_summary(name: str) -> bool:
    """Whether a summary could have this name. So does one in 4,096 other start marks."""
    return name.startswith(f"{Start.kind}-{_TOKEN_PREFIX}")


def is_summary(name: str, data: bytes) -> bool:
    """Whether this file of the folder of marks is a summary."""
    return may_be_summary(name) and b',"by":"summary",' in data


def summarize(
    earlier: Sequence[Summary], marks: Sequence[Start | Finish], abandoned: Iterable[str]
) -> Summary:
    """Make one summary of earlier ones and further marks. Equal arguments give it an equal name."""
    earlier = sorted(earlier, key=lambda summary: summary.token)
    history = earlier[-1]._unpack() if earlier else History()
    for mark in [*(mark for smaller in earlier[:-1] for mark in smaller.marks), *marks]:
        _pack(history, mark)

    starts: list[Start | Summary] = [*earlier, *(mark for mark in marks if isinstance(mark, Start))]
    newest = max(starts, key=lambda start: start.generation)
    replaced: list[Mark] = [*earlier, *marks]
    tokens = sorted(
        {mark.token for mark in replaced}.union(*(summary.replaced_tokens for summary in earlier))
    )
    known = " ".join(sorted(abandoned))
    digest = hashlib.sha256(" ".join([*tokens, known]).encode()).hexdigest()
    return Summary(
        token=f"{_TOKEN_PREFIX}{len(tokens):05x}{digest[:8]}",
        time=max(mark.time for mark in replaced),
        generation=newest.generation,
        line=newest.line,
        tokens=" ".join(tokens),
        finals=" ".join(sorted({*_finals(history)})),
        abandoned=known,
        history=history.pack(),
    )


def _finals(history: History) -> Iterator[str]:
    for name, fields in history.marks.items():
        if name.startswith(Finish.kind) and "checkpoint" in fields:
            yield fields["checkpoint"]


def _pack(history: History, mark: Start | Finish) -> None:
    tables = history.tables if isinstance(mark, Start) else {}
    fields = mark.model_dump(mode="json", exclude_none=True, exclude={"token", *tables})
    for key, table in tables.items():
        if (sequence := getattr(mark, key)) is not None:
            fields[key] = table.ranges(sequence)
    history.marks[mark.name] = fields


def _unpacked(history: History, name: str) -> Start | Finish:
    kind, _, token = name.removesuffix(".json").partition("-")
    fields = {**history.marks[name], "token": token}
    if kind == Finish.kind:
        return Finish.model_validate(fields)
    long = {key: table.sequence(fields.pop(key)) for key, table in history.tables.items() if key in fields}
    return Start.model_validate({**fields, "line": ()}).model_copy(update=long)
