"""Reads one checkpoint into a live state or a new tree, whatever ranks and meshes saved it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.flatten.selection import Selection
from tierctl.engine.state.flatten.tree import has_optimizer
from tierctl.engine.state.restore.base_restore import Agreement, BaseRestore, Outcome, Request
from tierctl.engine.state.restore.broadcast import Matching, Proposal, matching_groups
from tierctl.engine.state.restore.changes import bare_path
from tierctl.engine.state.restore.differences import MISSING, UNEXPECTED, Difference
from tierctl.engine.state.restore.merge_records import MergedRecord, with_merged_shards
from tierctl.engine.state.restore.mismatches import first_few, skippable
from tierctl.engine.state.restore.pending_renames import may_be_pending
from tierctl.engine.state.restore.record_exchange import merged_on_ranks
from tierctl.engine.state.restore.requests import ReadRequest
from tierctl.engine.state.restore.reshard import read_tensors, require_stored, verify_tensors
from tierctl.engine.state.restore.shard_index import PartRecord, ShardIndex, explaining_out_of_memory
from tierctl.engine.state.restore.verdict import Report
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.weights_only import OnlyWeights
from tierctl.errors import Mismatch, UsageError
from tierctl.tiers.format.record import BaseHints
from tierctl.tiers.util.gc_pause import collector_paused
from tierctl.tiers.util.log import log


def restore_into(reader: Reader, request: Request, *, verifies_first: bool = False) -> Outcome:
    """Restores a live state from a checkpoint. Every rank calls it.

    With `verifies_first`, the bytes are read twice, so that a damaged checkpoint leaves the state untouched.
    """
    ranks = request.ranks
    own = ranks.rank if len(reader.checkpoint.parts) == ranks.size else None
    restore = _Restore(reader, request, own, verifies_first=verifies_first)
    with collector_paused():
        outcome: Outcome = restore.run()
        outcome = outcome._replace(base=restore.base_hints, part_size=restore.part_size)
        del restore  # Once its objects are freed, they no longer count toward the next collection.
    return outcome


def load_tree(reader: Reader, selection: Selection, rank: int | None = None) -> Any:
    """Returns the saved state as new values on the host. Where ranks differed, `rank`'s values are used."""
    step, count = reader.checkpoint.step, len(reader.checkpoint.parts)
    if rank is not None and rank not in range(count):
        raise UsageError(f"step {step} was saved by {count} ranks, and has no rank {rank!r}")
    return _Restore(reader, Request(None, selection), rank).run()


class _Restore(BaseRestore):
    """A restore from tierctl's own format. `own` is the number of this rank's own part, if it has one.

    Each rank first plans from its own part alone. Only if that fails on some rank are all records merged.
    """

    def __init__(
        self, reader: Reader, request: Request, own: int | None, *, verifies_first: bool = False
    ) -> None:
        super().__init__(request, reader.checkpoint.renames or ())
        self._reader, self._verifies_first = reader, verifies_first
        self._step = reader.checkpoint.step
        self._count = len(reader.checkpoint.parts)
        self._own = 0 if self._count == 1 else own
        self._index = ShardIndex(reader)
        self._part: PartRecord | None = None
        self._doubts: list[Difference] = []

    @property
    def base_hints(self) -> BaseHints | None:
        return self._part.record.base if self._part else None

    @property
    def part_size(self) -> int | None:
        return self._part.file.size if self._part else None

    def _agree_on_plans(self) -> Agreement:
        collective, what = self._ranks.collective, self._request.what
        if self._reader.checkpoint.kind != "state":
            remedy = 'use restore_dir, or "tierctl restore --to DIR"'
            raise UsageError(f"step {self._step} is another tool's folder; {remedy}")
        if self._count == self._ranks.size == 1:
            return self._agree(self._plan_from_only_part)
        if (groups := collective(what, self._plan_from_own_part, _groups_if_all_planned)) is not None:
            return {"groups": groups}
        record = merged_on_ranks(self._ranks, what, self._reader, self._index)
        return self._agree(lambda: self._plan_from_merged(record)) or self._agree(
            lambda: self._plan_from_whole_tree(record) if self._doubts else self._plan.report()
        )

    def _read_own_part(self, number: int) -> PartRecord:
        data = self._reader.record_bytes(number)
        if self._selection.is_everything and (self._state is None or has_optimizer(self._state)):
            self._reader.read_ahead(number)  # Such a restore almost always needs the whole part.
        with self._planning():
            self._part = self._index.read(number, data)
            self._index.prefer(self._part)
        return self._part

    def _plan_from_only_part(self) -> Report:
        part = self._read_own_part(0)
        with self._planning():
            self._plan_whole(part.record.tree, part.table, self._selection)
        return self._plan.report()

    def _plan_from_own_part(self) -> Proposal | None:
        """Returns the rank's broadcast proposal, or None if the rank needs the other parts' records."""
        if self._own is None:
            return None
        part = self._read_own_part(self._own)
        if may_be_pending(self._request.changes, self._recorded):
            return None
        with self._planning():
            is_partial = self._count > 1
            try:
                plan = self._match(
                    part.record.tree,
                    part.table,
                    self._selection,
                    is_tentative=is_partial,
                    is_partial=is_partial,
                )
            except Mismatch:
                return None
            if plan.is_exact:  # A selected name may be that of another pipeline stage.
                plan.place(self._managed)
            if not plan.is_exact or self._has_other_layout(part):
                return None
            covers = (self._index.find_cover(request.stored, request.box) for request in self._sharded())
            return None if is_partial and None in covers else plan.broadcasts.proposal()

    def _plan_from_merged(self, record: MergedRecord) -> Report:
        """Plans from this rank's own tree if the layout seems unchanged, or else from the merged tree."""
        self._index.set_holders(record.holders)
        self._choose_renames(record.tree)
        self._selection.mark_seen(map(self._renaming.present, record.optional))
        failed = None
        if self._part:
            with self._planning():
                fits = self._plan_from_own_tree(self._part, record)
                if fits and not self._plan.has_failed:
                    return self._plan.report(self._doubts)
            # Only with optional paths, as a pipeline has, are the merged tree's errors the more useful ones.
            failed = self._plan.report() if fits and not record.optional else None
        report = self._plan_from_whole_tree(record)
        return failed if failed and self._plan.has_failed else report

    def _plan_from_own_tree(self, part: PartRecord, record: MergedRecord) -> bool:
        """Returns False if this rank has other regions than it saved, or has what only other ranks saved."""
        self._index.prefer(part)
        added: list[str] = []
        own = with_merged_shards(MergedRecord.of(part).tree, record.tree, added)
        tree, table = MergedRecord(own, {}).as_table(common=False)
        plan = self._match(tree, table, self._selection, {*added}, is_tentative=bool(record.optional))
        plan.place(self._managed)
        missing = {bare_path(d.path) for d in plan.differences if d.kind == MISSING}
        if missing and any(bare_path(self._renaming.present(path)) in missing for path in record.optional):
            return False
        if self._has_other_layout(part):
            self._part = None  # This rank's saved per-rank values may now belong to another rank.
            return False
        saved = {"", *(name for name, _ in part.locations)}
        kinds = (MISSING, UNEXPECTED)
        self._doubts = [
            d for d in plan.differences if d.kind in kinds and d.tensor in saved and not d.problem
        ]
        self._check_regions(record)
        return True

    def _plan_from_whole_tree(self, record: MergedRecord) -> Report:
        self._doubts = []
        with self._planning():
            selection, error = self._without_differences(record)
            plan = self._match(*record.as_table(common=True), selection, record.optional)
            if error:
                plan.matcher.note_error(error, "")
            plan.place(self._managed)
            self._check_regions(record)
        return plan.report()

    def _has_other_layout(self, part: PartRecord) -> bool:
        """Whether this rank holds other regions of the tensors in `part` than when it saved them."""
        saved = {name for name, _ in part.locations}
        requests = (r for r in self._sharded() if r.stored.name in saved and not r.is_resized)
        one_of_each = {(request.sharding, request.stored.sharding): request for request in requests}
        return any(_has_moved(request, part) for request in one_of_each.values())

    def _sharded(self) -> list[ReadRequest]:
        return [request for request in self._plan.requests if request.stored.sharding]

    def _check_regions(self, record: MergedRecord) -> None:
        """Checks that the parts contain every requested region.

        A tensor whose replicas differed can be restored only into the region that this rank saved.
        """
        own = self._part.boxes if self._part else {}
        for request in self._sharded():
            name = request.stored.name
            if name in record.unequal and request.box not in own.get(request.stored.sharding or "", ()):
                problem = f"the replicas of {name} differed in step {self._step}"
                problem += ", so it can be restored only with the saved layout"
                self._plan.matcher.note_error(skippable(problem, self._renaming.present(name)), "")
            self._index.cover(request.stored, request.box)

    def _without_differences(self, record: MergedRecord) -> tuple[Selection, Mismatch | None]:
        """Returns the selection for the merged tree, and an error if a selected value differed by rank.

        A tierctl.RNG that differed only logs a warning. A live one is skipped, and a new tree gets rank 0's.
        """
        state, selection = self._state, self._selection
        differing = dict.fromkeys(record.unequal_copies(), False) | record.differing
        is_rng = {self._renaming.present(path): flag for path, flag in differing.items()}
        paths = list(filter(selection.would_touch, is_rng))
        if state is not None and not selection.has_only:
            paths = [path for path in paths if any(f"{path}.".startswith(f"{key}.") for key in state)]
        saved_by, error = f"step {self._step} was saved by {self._count} ranks", None
        if values := [path for path in paths if not is_rng[path]]:
            problem = f"{saved_by}, which differed in {first_few(values)}"
            if state is None:
                raise Mismatch(f"{problem}; pass rank=, or keys= that leave that out")
            error = skippable(
                f"{problem}, and that cannot carry over to another layout or number of ranks", *values
            )
        elif paths:
            outcome = "this is rank 0's" if state is None else "it is left as it is"
            log.warning("%s, each with its own %s; %s", saved_by, first_few(paths), outcome)
        return selection.skipping(paths if state is not None else ()), error

    def _before_reads(self, requests: list[ReadRequest]) -> None:
        if self._reader.checkpoint.is_weights_only:
            self._require_only_weights(requests)
        if self._verifies_first:
            self._ranks.collective(
                self._request.what, lambda: verify_tensors(self._reader, self._index, requests)
            )

    def _require_only_weights(self, requests: list[ReadRequest]) -> None:
        """Raises OnlyWeights on every rank if any rank needs more."""

        def check() -> str | None:
            try:
                require_stored(self._reader, self._index, requests)
            except OnlyWeights as error:
                return str(error)
            return None

        if why := self._ranks.collective(self._request.what, check, _first_given):
            raise OnlyWeights(why)

    def _read(self, requests: list[ReadRequest]) -> None:
        with explaining_out_of_memory(self._step):
            read_tensors(self._reader, self._index, requests, self._request.on_overwrite)

    def _baseline(self) -> Baseline:
        present, manifest = self._renaming.present, self._reader.checkpoint
        names = (present(stored.name) for stored in self._plan.matcher.table)
        read = ((present(request.stored.name), request.tensor) for request in self._plan.requests)
        baseline = Baseline.of(manifest, names, read)
        return baseline._replace(exempt=tuple(map(present, baseline.exempt)))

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


def _groups_if_all_planned(proposals: list[Proposal | None]) -> Matching | None:
    return None if None in proposals else matching_groups([proposal or {} for proposal in proposals])


def _first_given(texts: list[str | None]) -> str | None:
    return next(filter(None, texts), None)
