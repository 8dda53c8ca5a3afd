"""Lets the ranks agree on how their Shards are distributed, before they take their snapshots."""

import hashlib
from typing import Any

from tierctl.engine.distributed.errors import group_ranks
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.large_values import Ticket
from tierctl.engine.state.shards.assignment import (
    Assignment,
    ShardLayout,
    assign,
    encode_layout,
    guess_assignment,
)
from tierctl.tiers.util.gc_pause import collector_paused


class ShardAgreement:
    """Checks the ranks' layouts, and remembers the result for as long as no layout changes.

    In each save, a rank with Shards sends the digest of its layout. Only if some digest is new does a second
    collective follow, in which one rank for each distinct digest sends the layout itself. Ranks often
    differ only in their regions, so of the layouts with equal paths, only the first is sent with them.

    A rank without Shards meets the first collective with that of its `ReplicaComparison`, and learns from the
    answer that it must `exchange` and start again. A job without Shards thus needs no further collective.
    """

    def __init__(self, group: RankGroup) -> None:
        self._group = group
        self._layout: ShardLayout = {}
        self._digest = ""
        """The digest of the layout's regions, and that of its paths."""
        self._assignment: Assignment | None = None
        self._checked: dict[str, list[int]] = {}
        """On rank 0: the ranks of each digest from which `_assignment` was made."""
        self._current: dict[str, list[int]] = {}

    def agree(self, call: str | None, layout: ShardLayout) -> Assignment:
        """Returns the assignment. Raises `Unsupported` on all ranks if regions overlap or leave a gap.

        Without the name of a `call`, it runs no collective and returns a guess.
        """
        if call is None:
            return guess_assignment(layout, self._group.size)
        if layout != self._layout:
            self._layout = layout
            self._digest = " ".join(map(_digest_of, encode_layout(layout)))
        self.exchange(call, self._group.collective(call, lambda: self._digest, self.choose_senders))
        assert self._assignment
        return self._assignment

    def choose_senders(self, reports: list[Any]) -> list[Ticket]:
        """On rank 0: a ticket for the ranks that must send their layouts, if any. Only digests count."""
        self._current = group_ranks((r, digest) for r, digest in enumerate(reports) if type(digest) is str)
        if self._current == self._checked:
            return []
        senders = [ranks[0] for ranks in self._current.values()]
        with_paths = [senders[number] for number in sorted({*self._first_with_same_paths()})]
        return [self._group.large_values.offer("senders", [senders, with_paths])]

    def exchange(self, call: str, senders: list[Ticket]) -> None:
        """Runs the second collective, if there are `senders`."""
        values = self._group.large_values

        def own_layout() -> list[Any] | None:
            sends, sends_paths = (self._group.rank in ranks for ranks in values.fetch(senders[0]))
            return _to_send(self._layout, with_paths=sends_paths) if sends else None

        @collector_paused()
        def decide(layouts: list[Any]) -> Ticket:
            distinct = []
            for ranks, first in zip(self._current.values(), self._first_with_same_paths(), strict=True):
                regions, paths = layouts[ranks[0]]
                distinct.append((ranks, [regions, first if paths is None else paths]))
            return values.offer("assignment", assign(distinct))

        if senders:
            self._assignment = Assignment(*values.fetch(self._group.collective(call, own_layout, decide)))
            self._checked = self._current

    def _first_with_same_paths(self) -> list[int]:
        """On rank 0: for each distinct layout, the number of the first one that has the same paths."""
        first: dict[str, int] = {}
        return [first.setdefault(digest.split()[1], number) for number, digest in enumerate(self._current)]


def _to_send(layout: ShardLayout, *, with_paths: bool) -> list[Any]:
    regions, paths = encode_layout(layout)
    return [regions, paths if with_paths else None]


def _digest_of(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).hexdigest()
