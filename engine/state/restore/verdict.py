"""Combines the ranks' differences on rank 0, and decides whether the restore's arguments allow them all."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from tierctl.engine.state.flatten.selection import with_ancestors
from tierctl.engine.state.restore.broadcast import Proposal
from tierctl.engine.state.restore.changes import Changes, bare_path
from tierctl.engine.state.restore.differences import (
    MISSING,
    OTHER,
    REPLACED,
    RESIZED,
    SHAPE,
    SPARE,
    UNEXPECTED,
    Difference,
)

_EXPLAINS = {MISSING: {MISSING, OTHER}, UNEXPECTED: {UNEXPECTED, SPARE}}
"""For a parameter that an optimizer has gained or lost: the kinds of difference in it that cause that."""


class Report(NamedTuple):
    """What a rank tells rank 0 about its plan."""

    proposal: Proposal
    differences: list[Difference]
    taken: list[str]
    """The paths of the weights, tensors and optimizer states that both this rank and the checkpoint have."""
    taken_tensors: list[str]
    """The saved names of the tensors that have a destination on this rank."""
    loaded: list[str]
    """The paths of the models of which this rank loads some weights."""
    unused: list[str]
    """The paths in `only` and `skip` that this rank has not seen."""
    doubts: list[Difference]
    """For a plan from the rank's own part: the differences that a new layout would explain."""

    def digest(self) -> str:
        """Identifies the report, apart from its proposal."""
        return hashlib.blake2b(json.dumps(self[1:]).encode(), digest_size=12).hexdigest()

    @classmethod
    def parse(cls, fields: list[Any]) -> "Report":
        report = cls(*fields)
        differences, doubts = ([Difference(*d) for d in ds] for ds in (report.differences, report.doubts))
        return report._replace(differences=differences, doubts=doubts)


class Verdict:
    """The differences between a checkpoint and the states of all ranks together."""

    def __init__(self, reports: list[Report], ranks: list[list[int]], changes: Changes) -> None:
        """`reports` has each distinct report once, and `ranks` has the ranks that made it."""
        self.reports, self.changes = reports, changes
        self.rank_count = sum(map(len, ranks))
        self._ranks = ranks

    @cached_property
    def taken(self) -> set[str]:
        return set(map(bare_path, {path for report in self.reports for path in report.taken}))

    @cached_property
    def ranks_of(self) -> dict[Difference, list[int]]:
        """The ranks that found each difference. What one rank lacks and another takes is left out."""
        found = defaultdict[Difference, list[int]](list)
        for ranks, report in zip(self._ranks, self.reports, strict=True):
            for difference in dict.fromkeys(report.differences):
                found[difference] += ranks
        return {d: ranks for d, ranks in found.items() if d.kind != UNEXPECTED or not self._is_taken(d)}

    @property
    def has_moved(self) -> bool:
        """Whether something that a rank's own part has or lacks has moved between the ranks."""
        if not (doubts := {doubt for report in self.reports for doubt in report.doubts}):
            return False
        return any(
            self._is_taken(d) or self._kinds[bare_path(d.path)] >= {MISSING, UNEXPECTED} for d in doubts
        )

    @property
    def misspelt(self) -> list[str]:
        """The paths in `only` and `skip` that no rank has seen."""
        return sorted(set.intersection(*(set(report.unused) for report in self.reports)))

    def of_kind(self, *kinds: str) -> list[Difference]:
        """Returns the differences of these kinds, except an optimizer's that follow from its parameter's."""
        return [d for d in self.ranks_of if d.kind in kinds and not self.follows_parameter(d)]

    def paths(self, *kinds: str) -> list[str]:
        return sorted({bare_path(difference.path) for difference in self.of_kind(*kinds)})

    def follows_parameter(self, difference: Difference) -> bool:
        outer = with_ancestors(difference.parameter) if difference.parameter else ()
        causes = {MISSING, SHAPE, OTHER} if difference.problem else _EXPLAINS.get(difference.kind, set())
        return any(self._kinds[path] & causes for path in outer)

    @cached_property
    def blocking(self) -> list[Difference]:
        """The differences that the arguments do not allow."""
        kinds = (SHAPE, OTHER, MISSING, UNEXPECTED, REPLACED) if self.changes.strict else (SHAPE, OTHER)
        return [d for d in self.ranks_of if d.kind in kinds or (d.adapter and d.kind not in (SPARE, RESIZED))]

    def unloaded(self, missing: Iterable[Difference]) -> list[str]:
        """Returns the models with `missing` weights of which no rank loads any.

        A model under a new top-level key does not count, unless the restore would load no other model.
        """
        loaded = {model for report in self.reports for model in report.loaded}
        may_be_new = loaded or (self.taken and not self.of_kind(SPARE))
        return sorted({d.model for d in missing if d.model and (d.holder or not may_be_new)} - loaded)

    @property
    def is_allowed(self) -> bool:
        return not (self.blocking or (self.ranks_of and self.unloaded(self.of_kind(MISSING))))

    def _is_taken(self, difference: Difference) -> bool:
        return difference.tensor in self._taken_tensors or bare_path(difference.path) in self.taken

    @cached_property
    def _taken_tensors(self) -> set[str]:
        return {name for report in self.reports for name in report.taken_tensors} - {""}

    @cached_property
    def _kinds(self) -> defaultdict[str, set[str]]:
        """The kinds of difference at each path."""
        kinds = defaultdict(set)
        for difference in self.ranks_of:
            kinds[bare_path(difference.path)].add(difference.kind)
        return kinds
