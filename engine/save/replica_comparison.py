"""Compares the ranks' copies of replicated tensors, which are stored once only if they are equal."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from itertools import zip_longest
from typing import Any

from tierctl.engine.distributed.errors import name_ranks
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.state.snapshot.shard_owners import Replicas
from tierctl.errors import RankFailed
from tierctl.tiers.util.log import log

Scopes = Mapping[str, list[int]]
"""For each set of ranks that share tensors: how many they are, and a digest of which tensors."""


Own = Callable[[], Mapping[str, Replicas]]
"""Gives a rank's copies, by the name of their group."""


class ReplicaComparison:
    """The comparison for one save. Every rank runs it, also one that has no replicas.

    Each rank sends one digest for each of its groups. Only where those differ does a second round follow,
    in which one rank for each distinct digest sends those of the single tensors.
    """

    def __init__(
        self, ranks: RankGroup, facts: SaveRequest, scopes: Scopes, reported: set[tuple[int, ...]]
    ) -> None:
        """`reported` has the sets of odd ranks that the job has warned of, and is added to."""
        self._ranks = ranks
        self._facts = facts
        self._scopes = scopes
        self._reported = reported
        self._outcome: Future[frozenset[int]] = Future()
        self._own: Mapping[str, Replicas] = {}
        self._classes: dict[str, list[list[int]]] = {}
        """On rank 0, for each group that differs: its ranks with equal digests, the most numerous first."""

    @property
    def is_done(self) -> bool:
        return self._outcome.done()

    @property
    def has_failed(self) -> bool:
        return self.is_done and self._outcome.exception() is not None

    def run(self, own: Own = dict) -> frozenset[int]:
        """Returns the indices of the tensors that each rank must store. Only the first call compares."""
        self.attempt(own)
        return self._outcome.result()

    def attempt(self, own: Own) -> frozenset[int] | None:
        """Like `run`, but returns None for a failure, which `run` then raises."""
        if not self.is_done:
            try:
                self._outcome.set_result(frozenset(self._compare(own) if self._ranks.size > 1 else ()))
            except Exception as error:
                self._outcome.set_exception(error)
        return None if self.has_failed else self._outcome.result()

    def _compare(self, own: Own) -> list[int]:
        def summarize() -> list[Any]:
            self._own = own()
            return [self._scopes, {group: _digest_of(replicas) for group, replicas in self._own.items()}]

        speakers = self._ranks.collective(self._facts.call, summarize, self._choose_speakers)
        if not speakers:
            return []

        def spell_out() -> dict[str, Any]:
            mine = (group for group in self._own if self._ranks.rank in speakers.get(group, ()))
            is_first = {group: speakers[group][0] == self._ranks.rank for group in mine}
            return {g: [self._own[g].digests, self._own[g].paths * first] for g, first in is_first.items()}

        places = self._ranks.collective(self._facts.call, spell_out, self._locate_differences)
        return [own.indices[place] for group, own in self._own.items() for place in places.get(group, ())]

    def _choose_speakers(self, summaries: list[Any]) -> dict[str, list[int]]:
        _require_same_tensors([scopes for scopes, _ in summaries])
        groups: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, (_, digests) in enumerate(summaries):
            for group, digest in digests.items():
                groups[group][digest].append(rank)
        self._classes = {
            group: sorted(classes.values(), key=len, reverse=True)
            for group, classes in groups.items()
            if len(classes) > 1
        }
        return {group: [ranks[0] for ranks in classes] for group, classes in self._classes.items()}

    def _locate_differences(self, answers: list[dict[str, Any]]) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        first: tuple[str, tuple[int, ...], int] | None = None
        for group, classes in self._classes.items():
            columns = list(zip_longest(*(answers[ranks[0]][group][0] for ranks in classes)))
            if any(None in column for column in columns):
                raise RankFailed(
                    f"ranks {classes[0][0]} and {classes[1][0]} have other tensors tied; give save the same "
                    "model and optimizer on all"
                )
            places[group] = [place for place, column in enumerate(columns) if len(set(column)) > 1]
            paths = answers[classes[0][0]][group][1]
            for place in [place for place in places[group] if paths[place]][:1]:
                first = first or (paths[place], *_odd_ranks(classes, columns[place]))
        if first and first[1] not in self._reported:
            self._reported.add(first[1])
            log.warning(
                "step %d: %s on %s differs from its replica on rank %d, so each rank stores its own copy of "
                "the tensors that differ. Unless the ranks train apart on purpose, check for a faulty GPU",
                self._facts.step, first[0], name_ranks(list(first[1])), first[2],
            )  # fmt: skip
        return places


def _digest_of(replicas: Replicas) -> str:
    return hashlib.blake2b(repr(replicas.digests).encode(), digest_size=8).hexdigest()


def _odd_ranks(classes: list[list[int]], digests: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """For one tensor: the ranks that do not have its most common value, and the first rank that does."""
    holders: dict[int, list[int]] = defaultdict(list)
    for ranks, digest in zip(classes, digests, strict=True):
        holders[digest] += ranks
    common, *others = sorted(holders.values(), key=lambda ranks: (-len(ranks), min(ranks)))
    return tuple(sorted(rank for ranks in others for rank in ranks)), min(common)


def _require_same_tensors(scopes: Sequence[Scopes]) -> None:
    """Each rank leaves some of the shared tensors to the others, and so relies on their having them."""
    views: dict[str, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in enumerate(scopes):
        for scope, view in own.items():
            views[scope][tuple(view)].append(rank)
    for by_view in views.values():
        (members, _), ranks = min(by_view.items(), key=lambda item: len(item[1]))
        if len(ranks) != members:
            raise RankFailed(
                f"the state of {name_ranks(ranks)} has other sharded or replicated tensors than the rest of "
                f"the {members} ranks that share them; give save the same model and optimizer on all"
            )
