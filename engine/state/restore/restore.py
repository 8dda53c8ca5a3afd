"""Reads one checkpoint into a live state or a new tree, whatever ranks and meshes saved it."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.state.flatten.gc_pause import collector_paused
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import Node, adapters_in
from tierctl.engine.state.restore.broadcast import Broadcasts, Proposal, matching_groups
from tierctl.engine.state.restore.changes import Changes
from tierctl.engine.state.restore.matching import Matcher
from tierctl.engine.state.restore.merge_records import MergedRecord, merge_records, with_merged_shards
from tierctl.engine.state.restore.mismatches import first_few, skippable
from tierctl.engine.state.restore.outcome import Outcome
from tierctl.engine.state.restore.reshard import OnOverwrite, read_tensors
from tierctl.engine.state.restore.shard_index import PartRecord, ShardIndex, explaining_out_of_memory
from tierctl.engine.state.restore.targets import HostState, ReadRequest, Targets
from tierctl.engine.state.snapshot.file_layout import StoredTensor
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Mismatch, UsageError
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import pipeline

_MAX_MERGING_RANKS = 128
"""At most this many ranks each read and merge a range of the records."""


class _Plan(NamedTuple):
    """What a rank tells rank 0 after it has planned from the merged records."""

    proposal: Proposal
    left_out: dict[str, str]
    """The path of each saved tensor that this rank's state lacks, by its name."""
    taken: list[str]
    """The names of the tensors that it has."""


def restore_into(
    reader: Reader,
    state: MutableMapping[Any, Any],
    selection: Selection,
    ranks: RankGroup,
    what: str,
    on_overwrite: OnOverwrite = lambda: None,
    changes: Changes | None = None,
) -> Outcome:
    """Restores a live state from a checkpoint.

    Every rank calls it, and no rank changes its state until every rank's state is known to fit.
    `what` names the call in errors. After an error, the state is untouched unless `on_overwrite` was called.
    """
    if not isinstance(state, MutableMapping):
        raise UsageError(f"restore replaces values in the state, so it cannot be a {type(state).__name__}")
    own = ranks.rank if len(reader.checkpoint.parts) == ranks.size else None
    baseline: Baseline = _Restore(reader, selection, state, ranks, what, own).run(on_overwrite)
    return Outcome(baseline, [], [], [], {})


def load_tree(reader: Reader, selection: Selection, rank: int | None = None) -> Any:
    """Returns the saved state as new values on the host. Where ranks differed, `rank`'s values are used."""
    step, count = reader.checkpoint.step, len(reader.checkpoint.parts)
    if rank is not None and rank not in range(count):
        raise UsageError(f"step {step} was saved by {count} ranks, and has no rank {rank!r}")
    return _Restore(reader, selection, None, RankGroup(), "", rank).run(lambda: None)


@dataclass
class _Restore:
    """One rank's side of a restore: it plans the reads, reads, broadcasts, and then loads the objects.

    Each rank first plans from its own part alone. Only if that fails on some rank are all records merged.
    """

    reader: Reader
    selection: Selection
    state: MutableMapping[Any, Any] | None
    """None to create a new tree."""
    ranks: RankGroup
    what: str
    own: int | None
    """The number of this rank's own part, if it has one."""

    def __post_init__(self) -> None:
        self._step = self.reader.checkpoint.step
        self._count = len(self.reader.checkpoint.parts)
        self._index = ShardIndex(self.reader)
        self._part: PartRecord | None = None

    def run(self, on_overwrite: OnOverwrite) -> Any:
        """Returns the `Baseline` of a live state, or the new tree."""
        collective, what = self.ranks.collective, self.what
        if self.reader.checkpoint.kind != "state":
            remedy = 'use restore_dir, or "tierctl restore --to DIR"'
            raise UsageError(f"step {self._step} is another tool's folder; {remedy}")
        groups = collective(what, self._plan_from_own_part, _groups_if_all_planned)
        if groups is None:
            record = MergedRecord(**collective(what, self._merge_own_range, _merge_ranges))
            groups = collective(what, lambda: self._plan_from_merged(record), _groups_if_all_taken)
        collective(what, lambda: self._read(groups, on_overwrite))
        if groups:
            if any(request.is_live for request in self._requests):
                on_overwrite()
            collective(what, self._broadcasts.run)
        tensors = [request.tensor for request in self._requests if not request.tensor.is_inference()]
        torch.autograd.graph.increment_version(tensors)
        results = []  # The result stays on this rank, and so is not returned through the collective.
        collective(what, lambda: results.append(self._load(on_overwrite)))
        return results[0]

    def _plan_from_own_part(self) -> Proposal | None:
        """Plans from this rank's own part.

        Returns the rank's broadcast proposal, or None if the rank needs the other parts' records.
        """
        own = 0 if self._count == 1 else self.own
        if own is None:
            return None
        data = self.reader.record_bytes(own)
        with self._planning():
            self._part = part = self._index.read(own, data)
            self._index.prefer(part)
            try:
                self._plan(part.record.tree, part.table, self.selection, is_partial=self._count > 1)
            except (Mismatch, UsageError):  # A selected name may be that of another pipeline stage.
                if self._count == self.ranks.size == 1:
                    raise
                return None
            if self._has_other_layout(part):
                self._part = None  # This rank's saved per-rank values may now belong to another rank.
                return None
            covers = (self._index.find_cover(request.stored, request.box) for request in self._sharded())
            if self._count > 1 and None in covers:
                return None
            return self._broadcasts.proposal()

    def _merge_own_range(self) -> dict[str, Any] | None:
        workers, rank = min(self.ranks.size, _MAX_MERGING_RANKS, self._count), self.ranks.rank
        if rank >= workers:
            return None
        numbers = range(rank * self._count // workers, (rank + 1) * self._count // workers)
        records = pipeline(self.reader.record_bytes, numbers, self.reader.parallelism)
        with self._planning():
            return vars(merge_records(map(MergedRecord.of, map(self._index.read, numbers, records))))

    def _plan_from_merged(self, record: MergedRecord) -> _Plan:
        """Plans from this rank's own tree if that still fits, and otherwise from the merged tree."""
        with self._planning():
            self._index.set_holders(record.holders)
            self.selection.mark_seen(record.optional)
            first_error = None
            try:
                if self._part and self._fits_own_tree(self._part, record):
                    return self._checked_plan(record)
            except Mismatch as error:
                # Only with optional paths, as a pipeline has, is the merged tree's error the more useful one.
                first_error = None if record.optional else Mismatch(str(error))
            try:
                selection = self._without_differences(record)
                tree, table = record.as_table(common=True)
                self._plan(tree, table, selection, record.optional, may_split=self.ranks.size > 1)
                return self._checked_plan(record)
            except Mismatch as error:
                raise first_error or error from error.__cause__

    def _fits_own_tree(self, part: PartRecord, record: MergedRecord) -> bool:
        """Plans from this rank's own tree, and returns whether the rank still has the same regions."""
        self._index.prefer(part)
        added: list[str] = []
        own = with_merged_shards(MergedRecord.of(part).tree, record.tree, added)
        tree, table = MergedRecord(own, {}).as_table(common=False)
        self._plan(tree, table, self.selection, {*added}, is_tentative=bool(record.optional))
        return not self._has_other_layout(part)

    def _has_other_layout(self, part: PartRecord) -> bool:
        """Whether this rank holds other regions of the tensors in `part` than when it saved them."""
        saved = {name for name, _ in part.locations}
        if any(stored.name in saved for stored in self._left_out.values()):
            return True
        requests = (request for request in self._sharded() if request.stored.name in saved)
        one_of_each = {(request.sharding, request.stored.sharding): request for request in requests}
        return any(_has_moved(request, part) for request in one_of_each.values())

    def _sharded(self) -> list[ReadRequest]:
        return [request for request in self._requests if request.stored.sharding]

    def _checked_plan(self, record: MergedRecord) -> _Plan:
        """Returns this rank's report for rank 0, after checking the requested regions.

        The parts must contain every region. A tensor whose replicas differed can be restored only into the
        region that this rank saved.
        """
        own = self._part.boxes if self._part else {}
        for request in self._sharded():
            name = request.stored.name
            if name in record.unequal and request.box not in own.get(request.stored.sharding or "", ()):
                problem = f"the replicas of {name} differed in step {self._step}"
                raise skippable(f"{problem}, so it can be restored only with the saved layout", name)
            self._index.cover(request.stored, request.box)
        left_out = {stored.name: path for path, stored in self._left_out.items()}
        return _Plan(self._broadcasts.proposal(), left_out, list(self._targets.taken))

    def _without_differences(self, record: MergedRecord) -> Selection:
        """Returns the selection to use with the merged tree. Raises if a selected value differed by rank.

        A tierctl.RNG that differed only logs a warning. A live one is skipped, and a new tree gets rank 0's.
        """
        is_rng = dict.fromkeys(record.unequal_copies(), False) | record.differing
        paths = list(filter(self.selection.would_touch, is_rng))
        if self.state is not None and not self.selection.has_only:
            paths = [path for path in paths if any(f"{path}.".startswith(f"{key}.") for key in self.state)]
        saved_by = f"step {self._step} was saved by {self._count} ranks"
        if values := [path for path in paths if not is_rng[path]]:
            problem = f"{saved_by}, which differed in {first_few(values)}"
            if self.state is None:
                raise Mismatch(f"{problem}; pass rank=, or keys= that leave that out")
            problem += ", and that cannot carry over to another layout or number of ranks"
            raise skippable(problem, *values)
        if paths:
            outcome = "this is rank 0's" if self.state is None else "it is left as it is"
            log.warning("%s, each with its own %s; %s", saved_by, first_few(paths), outcome)
        return self.selection.skipping(paths if self.state is not None else ())

    def _plan(
        self,
        tree: Node,
        table: list[StoredTensor],
        selection: Selection,
        optional: Collection[str] = (),
        *,
        is_tentative: bool = False,
        is_partial: bool = False,
        may_split: bool = False,
    ) -> None:
        """Matches `tree` with the state, and prepares the reads, the broadcasts and the final build."""
        for name in ("_build", "_targets", "_requests", "_broadcasts"):
            vars(self).pop(name, None)  # Frees the new tensors of an earlier plan.
        targets = Targets(on_host=self.state is None or isinstance(self.state, HostState))
        matcher = Matcher(
            table, targets, selection, optional, is_tentative or is_partial, is_partial, may_split
        )
        with self.ranks.in_callers_code():
            self._build = matcher.as_new_tree(tree) if self.state is None else matcher.into(tree, self.state)
        self._table = table
        self._targets: Targets = targets
        self._left_out: dict[str, StoredTensor] = matcher.left_out
        self._requests: list[ReadRequest] = targets.place()
        self._broadcasts: Broadcasts = Broadcasts(self._requests, self.ranks)

    def _read(self, groups: Collection[str], on_overwrite: OnOverwrite) -> None:
        with explaining_out_of_memory(self._step):
            read_tensors(self.reader, self._index, self._broadcasts.accept(groups), on_overwrite)

    def _load(self, on_overwrite: OnOverwrite) -> Any:
        """Passes the tensors that were read to the objects of the state."""
        self._targets.require_equal_doubles()
        baseline = None
        if self.state is not None:
            read = ((request.stored.name, request.tensor) for request in self._requests)
            baseline = Baseline.of(self.reader.checkpoint, (stored.name for stored in self._table), read)
        on_overwrite()
        with self.ranks.in_callers_code():
            tree = self._build()
            for adapter in adapters_in(self.state or {}):
                adapter.after_restore(self._was_read)
        return baseline or tree

    def _was_read(self, tensor: torch.Tensor) -> bool:
        starts, begin = self._read_addresses, tensor.data_ptr()
        return bisect_left(starts, begin) < bisect_left(starts, begin + tensor.nbytes)

    @cached_property
    def _read_addresses(self) -> list[int]:
        return sorted(request.tensor.data_ptr() for request in self._requests)

    @contextmanager
    def _planning(self) -> Iterator[None]:
        with explaining_out_of_memory(self._step), collector_paused():
            yield


def _has_moved(request: ReadRequest, part: PartRecord) -> bool:
    """Whether the tensor is sharded differently from when this rank saved it."""
    live, stored = request.sharding, request.stored
    if not (live and stored.sharding):
        return False
    if live.box not in part.boxes.get(stored.sharding, ()):
        return True
    have_meshes = not (live.is_of_shard or stored.is_shard)
    return have_meshes and (live.scope.name, list(live.placements)) != (stored.scope, stored.placements)


def _groups_if_all_taken(reports: list[Any]) -> list[str]:
    """On rank 0: raises for a saved tensor that each rank has left to the others."""
    plans = [_Plan(*report) for report in reports]
    taken = {name for plan in plans for name in plan.taken}
    if paths := sorted({path for plan in plans for name, path in plan.left_out.items() if name not in taken}):
        raise skippable(f"the checkpoint has {first_few(paths)}, which every rank lacks", *paths)
    return matching_groups([plan.proposal for plan in plans])


def _groups_if_all_planned(proposals: list[Proposal | None]) -> list[str] | None:
    return None if None in proposals else matching_groups([proposal or {} for proposal in proposals])


def _merge_ranges(records: list[dict[str, Any] | None]) -> dict[str, Any]:
    return vars(merge_records(MergedRecord(**record) for record in records if record))
