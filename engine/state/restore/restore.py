"""Reads one checkpoint into a live state, or into a new tree, whatever ranks and meshes saved it."""

import json
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.state.flatten.gc_pause import collector_paused
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import Node
from tierctl.engine.state.restore.broadcast import Broadcasts, agreed_teams
from tierctl.engine.state.restore.context import Build, how_to_skip, some
from tierctl.engine.state.restore.matching import Matcher
from tierctl.engine.state.restore.merge_records import Summary, merged, overlaid
from tierctl.engine.state.restore.reshard import OnOverwrite, read_wants
from tierctl.engine.state.restore.shard_index import Part, ShardIndex, explaining_out_of_memory
from tierctl.engine.state.restore.targets import HostState, ReadRequest, Targets
from tierctl.engine.state.snapshot.file_layout import Stored
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Mismatch, UsageError
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import pipeline

_MOST_SUMMARIZERS = 128


def restore_into(
    reader: Reader,
    state: MutableMapping[Any, Any],
    selection: Selection,
    ranks: RankGroup,
    what: str,
    on_overwrite: OnOverwrite = lambda: None,
) -> Baseline:
    """Every rank calls it. None changes its state before all know that theirs fits.

    If it raises, this rank's state is untouched unless `on_overwrite` was called.
    """
    if not isinstance(state, MutableMapping):
        raise UsageError(f"restore replaces values in the state, so that cannot be a {type(state).__name__}")
    own = ranks.rank if len(reader.checkpoint.parts) == ranks.size else None
    restoration = Restoration(reader, selection, state, ranks, what, own)
    restoration.run(on_overwrite)
    assert restoration.baseline
    return restoration.baseline


def load_tree(reader: Reader, selection: Selection, rank: int | None = None) -> Any:
    count = len(reader.checkpoint.parts)
    if rank is not None and rank not in range(count):
        raise UsageError(
            f"step {reader.checkpoint.step} was saved by {count} ranks, and has no rank {rank!r}"
        )
    return Restoration(reader, selection, None, RankGroup(), "", rank).run()


class Restoration:
    """Tries the rank's `own` part by itself first. Only if that will not do are all records read, once."""

    def __init__(
        self,
        reader: Reader,
        selection: Selection,
        state: MutableMapping[Any, Any] | None,
        ranks: RankGroup,
        what: str,
        own: int | None,
    ) -> None:
        self.baseline: Baseline | None = None
        """Of a restore into a live state, once it has run."""
        self._reader = reader
        self._selection = selection
        self._state = state
        self._ranks = ranks
        self._what = what
        self._count = len(reader.checkpoint.parts)
        self._own = 0 if self._count == 1 else own
        self._catalog = ShardIndex(reader)
        self._part: Part | None = None
        self._build: Build = lambda: None
        self._table: list[Stored] = []
        self._wants: list[ReadRequest] = []
        self._broadcasts = Broadcasts([], ranks)

    def run(self, on_overwrite: OnOverwrite = lambda: None) -> Any:
        collective, what = self._ranks.collective, self._what
        if self._reader.checkpoint.kind != "state":
            step = self._reader.checkpoint.step
            raise UsageError(
                f'step {step} is another tool\'s folder; use restore_dir, or "tierctl restore --to DIR"'
            )
        teams = collective(what, self.plan_from_own_part, _agreed_if_all_fit)
        if teams is None:
            summary = Summary(**collective(what, self._summarize, _merged))
            teams = collective(what, lambda: self._plan_from(summary), agreed_teams)
        collective(what, lambda: self._read(teams, on_overwrite))
        if teams:
            if any(want.is_live for want in self._wants):
                on_overwrite()
            collective(what, self._broadcasts.run)
        torch.autograd.graph.increment_version([w.tensor for w in self._wants if not w.tensor.is_inference()])
        results = []

        def build() -> None:
            if self._state is not None:
                read = ((want.stored.name, want.tensor) for want in self._wants)
                self.baseline = Baseline.of(self._reader.checkpoint, (s.name for s in self._table), read)
            on_overwrite()
            with self._ranks.in_callers_code():
                results.append(self._build())

        collective(what, build)
        return results[0]

    def plan_from_own_part(self) -> dict[str, list[int]] | None:
        """Returns what this rank would broadcast; or None, if it needs to know of the other parts."""
        if self._own is None:
            return None
        data = self._reader.record_bytes(self._own)
        with self._planning():
            self._part = part = self._catalog.read(self._own, data)
            self._catalog.prefer(part)
            try:
                proposal = self._plan(
                    part.record.tree, part.table, self._selection, is_tentative=self._count > 1
                )
            except Mismatch:
                if self._count == 1:
                    raise
                proposal = None
            if self._count > 1 and not all(self._catalog.covers(w.stored, w.box) for w in self._sharded()):
                proposal = None
            kinds = {(want.sharding, want.stored.sharding): want for want in self._sharded()}
            if any(_has_moved(want, part) for want in kinds.values()):
                self._part = proposal = None  # What this rank had for itself may be another's now.
        return proposal

    def _summarize(self) -> dict[str, Any] | None:
        workers, rank = min(self._ranks.size, _MOST_SUMMARIZERS, self._count), self._ranks.rank
        if rank >= workers:
            return None
        numbers = range(rank * self._count // workers, (rank + 1) * self._count // workers)
        records = pipeline(self._reader.record_bytes, numbers, self._reader.parallelism)
        with self._planning():
            parts = (self._catalog.read(number, data) for number, data in zip(numbers, records, strict=True))
            return vars(merged(map(Summary.of, parts)))

    def _plan_from(self, summary: Summary) -> dict[str, list[int]]:
        with self._planning():
            self._catalog.holders = summary.holders
            if self._part:
                self._catalog.prefer(self._part)
                own = Summary(overlaid(Summary.of(self._part).tree, summary.tree), {})
                try:
                    tree, table = own.as_table(common=False)
                    proposal = self._plan(tree, table, self._selection, is_tentative=bool(summary.optional))
                    return self._covered(proposal, summary)
                except Mismatch:
                    if not summary.optional:  # Otherwise the stages of a pipeline may have been cut anew.
                        raise
            selection = self._without_differences(summary)
            return self._covered(
                self._plan(*summary.as_table(common=True), selection, summary.optional), summary
            )

    def _sharded(self) -> list[ReadRequest]:
        return [want for want in self._wants if want.stored.sharding]

    def _covered(self, proposal: dict[str, list[int]], summary: Summary) -> dict[str, list[int]]:
        """Returns `proposal`, once the parts are known to have all that is wanted, in one version."""
        own = self._part.boxes if self._part else {}
        for want in self._sharded():
            name = want.stored.name
            if name in summary.unequal and want.box != own.get(want.stored.sharding or ""):
                raise Mismatch(
                    f"the replicas of {name} differed in step {self._reader.checkpoint.step}, so only the "
                    f"layout that saved it can take it; {how_to_skip([name])}"
                )
            self._catalog.cover(want.stored, want.box)
        return proposal

    def _without_differences(self, summary: Summary) -> Selection:
        def matters(path: str) -> bool:
            keys = self._state is None or self._selection.has_only
            keys = keys or any(f"{path}.".startswith(f"{key}.") for key in self._state or ())
            return keys and self._selection.would_touch(path)

        paths = dict.fromkeys(summary.unequal_copies(), False) | summary.differing
        generators = [path for path, is_rng in paths.items() if is_rng and matters(path)]
        change = f"step {self._reader.checkpoint.step} was saved by {self._count} ranks"
        if values := [path for path, is_rng in paths.items() if not is_rng and matters(path)]:
            if self._state is None:
                raise Mismatch(
                    f"{change}, which differed in {some(values)}; pass rank=, or keys= that leave that out"
                )
            raise Mismatch(
                f"{change}, which differed in {some(values)}, and that cannot carry over to "
                f"another layout or number of ranks; {how_to_skip(values)}"
            )
        if generators:
            fate = "this is rank 0's" if self._state is None else "it is left as it is"
            log.warning("%s, each with its own %s; %s", change, some(generators), fate)
        return self._selection.leaving(generators if self._state is not None else ())

    def _plan(
        self,
        tree: Node,
        table: list[Stored],
        selection: Selection,
        optional: Collection[str] = (),
        *,
        is_tentative: bool = False,
    ) -> dict[str, list[int]]:
        targets = Targets(on_host=self._state is None or isinstance(self._state, HostState))
        matcher = Matcher(table, targets, selection, optional, is_tentative=is_tentative)
        with self._ranks.in_callers_code():
            self._build = matcher.alone(tree) if self._state is None else matcher.into(tree, self._state)
        self._table, self._wants = table, targets.place()
        self._broadcasts = Broadcasts(self._wants, self._ranks)
        return self._broadcasts.proposal()

    def _read(self, teams: Collection[str], on_overwrite: OnOverwrite) -> None:
        with explaining_out_of_memory(self._reader.checkpoint.step):
            read_wants(self._reader, self._catalog, self._broadcasts.accept(teams), on_overwrite)

    @contextmanager
    def _planning(self) -> Iterator[None]:
        with explaining_out_of_memory(self._reader.checkpoint.step), collector_paused():
            yield


def _has_moved(want: ReadRequest, part: Part) -> bool:
    """Whether the tensor is laid out otherwise than when this rank saved it."""
    now, then = want.sharding, want.stored.sharding
    if not (now and then):
        return False
    return (now.box, [now.scope.name, list(now.placements)]) != (part.boxes[then], json.loads(then)[1:])


def _agreed_if_all_fit(proposals: list[dict[str, list[int]] | None]) -> list[str] | None:
    return None if None in proposals else agreed_teams([proposal or {} for proposal in proposals])


def _merged(summaries: list[dict[str, Any] | None]) -> dict[str, Any]:
    return vars(merged(Summary(**summary) for summary in summaries if summary))
