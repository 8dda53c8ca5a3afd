"""Stages the snapshot of each `save`, and starts its commit.

A snapshot normally goes into a slot of the memory pool. Without a slot, it passes through a ring of buffers
to the next tier. With several ranks, a snapshot's layout depends on which replicated tensors differ between
them. The replicas are compared before the commit, and a snapshot with the wrong layout is staged again.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tierctl._native import Arena, Device
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.memory.pool import Pool
from tierctl.engine.memory.slots import Slot, residents_of
from tierctl.engine.mover.client import MoverClient
from tierctl.engine.mover.early_drain import MIN_SIZE, SlotReporter
from tierctl.engine.save.commit import OUT_OF_MEMORY, CommitResult, Committer, is_out_of_memory
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.save.replica_comparison import ReplicaComparison
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.save.shard_agreement import ShardAgreement
from tierctl.engine.save.snapshot_part import SnapshotPart, blocks_in
from tierctl.engine.save.staged_part import StagedPart
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.flatten.attachments import attach_files
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.snapshot.fence import Fence
from tierctl.engine.state.snapshot.part_metadata import PartMetadata
from tierctl.engine.state.snapshot.shard_owners import ReplicaDigests
from tierctl.engine.state.snapshot.snapshot import Snapshot, SnapshotCache
from tierctl.engine.state.snapshot.splitter import Splitter
from tierctl.engine.storage.run import Run
from tierctl.errors import Full, SaveFailed, TierError
from tierctl.tiers.blocks import Buffers
from tierctl.tiers.util.gc_pause import collector_paused
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import ReusedThread, spawn

RING_SIZE = 128 << 20
"""Without a slot, a state up to this size is buffered whole. A larger one is written while `save` waits."""


class Saver:
    """Runs one save at a time. Before the next, the caller removes the fence and waits for the commit."""

    def __init__(
        self, run: Run, group: RankGroup, mover: MoverClient, generation: GenerationGuard | None
    ) -> None:
        first = run.policy.training_tiers[0]
        replicas = min(first.replicas, group.node_count)
        self.pool: Pool | None = None
        if first.is_memory:
            self.pool = Pool(run.tiers[first.name], first, replicas, lambda: gpu.accelerators.numa_node)
        self.committer = Committer(run, group, mover, generation)
        self.fence: Fence | None = None
        """Blocks optimizer steps while the last snapshot, a lazy one, still reads the state."""
        policy = run.policy
        weights = policy.weights if policy.keeps_weights else None
        is_split = policy.save.incremental or weights
        self.splitter = Splitter(incremental=policy.save.incremental, weights=weights) if is_split else None
        self._run = run
        self._group = group
        self._mover = mover
        self._is_lazy = run.policy.save.snapshot == "lazy"
        self._cache: SnapshotCache | None = None
        self._shards = ShardAgreement(group)
        self._rings: dict[Device | None, Buffers] = {}
        self._committing: Future[CommitResult] | None = None
        self._thread = ReusedThread()
        self._reported_outliers: set[tuple[int, ...]] = set()
        self._should_warn_of_streaming = self.pool is not None or group.is_first

    def save(self, request: SaveRequest, state: Mapping[Any, Any]) -> Future[CommitResult]:
        """Takes the snapshot, and returns the commit that follows it."""
        if self._committing:  # Already finished, unless an interrupt cut the previous save or wait short.
            wait([self._committing])
            self._committing = None
        try:
            snapshot = self._snapshot_of(state, request.call)
            scopes = snapshot.metadata.scopes
            comparison = ReplicaComparison(
                self._group, request, self._shards, scopes, self._reported_outliers
            )
            while not (committing := self._stage(request, snapshot, comparison)):
                pass
            return committing
        except (MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            raise Full(f"step {request.step} was not saved: {OUT_OF_MEMORY}") from error

    def warm_up(self, state: Mapping[Any, Any]) -> None:
        """Computes the layout for the first save of this state, and starts to reserve its slot."""
        if self.pool:
            snapshot = self._snapshot_of(state, None)
            self.reserve(snapshot.size, snapshot.engine)

    def reserve(self, size: int, engine: Device | None) -> None:
        """Starts to reserve a slot of this size, in the background."""
        if self.pool:
            spawn(partial(self.pool.prepare, size, engine))

    def remove_fence(self) -> None:
        """Waits until the last snapshot no longer reads the state."""
        if self.fence:
            self.fence.remove()
            self.fence = None

    def close(self) -> None:
        self._rings.clear()
        self._thread.close()
        if self.pool:
            self.pool.close()

    @collector_paused()
    def _snapshot_of(self, state: Mapping[Any, Any], call: str | None) -> Snapshot:
        """Prepares the snapshot of the save named `call`. Without a call, it runs no collective."""
        group, save = self._group, self._run.policy.save
        forms = self._cache.forms if self._cache else None
        with group.in_callers_code():
            flat = FlatState(state, forms.dicts if forms else None)
            if group.is_first:
                attach_files(flat)
        assignment = self._shards.agree(call, flat.shards) if flat.shards else None
        rank = (group.rank, group.size) if group.size > 1 else None
        with group.working(call), group.in_callers_code():
            snapshot = Snapshot(
                flat,
                self._cache,
                rank,
                assignment,
                check_finite=save.check_finite,
                timeout=save.timeout,
                splitter=self.splitter,
            )
        self._cache = snapshot.cache
        return snapshot

    def _stage(
        self, request: SaveRequest, snapshot: Snapshot, comparison: ReplicaComparison
    ) -> Future[CommitResult] | None:
        """Copies the tensors and starts the commit. Returns None if it must be called a second time.

        That happens when this call has compared the replicas, and the next must act on the result.
        """
        with self._group.working(request.call):
            if comparison.has_failed:
                return self._start_commit(request, _no_part, comparison)
            if comparison.is_done:
                snapshot.rearrange(comparison.result())
                self._cache = snapshot.cache
            if slot := self._take_slot(request.step, snapshot.size):
                return self._stage_in_slot(request, snapshot, slot, comparison)
            if snapshot.has_replicas and not comparison.is_done:
                comparison.try_result(partial(self._read_replicas, snapshot))
                return None
            return self._stage_in_ring(request, snapshot, comparison)

    def _read_replicas(self, snapshot: Snapshot) -> Mapping[str, ReplicaDigests]:
        with self._group.in_callers_code():
            return snapshot.read_replicas()

    def _start_commit(
        self, request: SaveRequest, get_part: Callable[[], StagedPart], comparison: ReplicaComparison
    ) -> Future[CommitResult]:
        commit = partial(self.committer.commit, request, get_part, comparison.result)
        self._committing = self._thread.submit(commit)
        return self._committing

    # In a slot

    def _take_slot(self, step: int, size: int) -> Slot | None:
        """Returns a slot, evicting older checkpoints if needed; or None if the save must use the ring."""
        lower = next((tier for tier in self._run.tiers.values() if not tier.driver.in_memory), None)
        reason = "the policy has no memory tier"
        if self.pool:
            try:
                return self.pool.take(size) or self._wait_for_slot(self.pool, step, size)
            except TierError as error:
                if not lower:
                    raise
                reason = str(error)
                log.debug("step %d gets no slot: %s", step, reason)
        if lower and self._should_warn_of_streaming:
            self._should_warn_of_streaming = False
            log.warning('%s; saves stream to tier "%s", and training may wait for that', reason, lower.name)
        return None

    def _wait_for_slot(self, pool: Pool, step: int, size: int) -> Slot:
        while True:
            # List before `take`, or a deletion between the two calls would cause a needless eviction.
            residents = residents_of(pool.tier)
            if slot := pool.take(size):
                return slot
            if residents:
                self._mover.evict(residents, step)

    def _stage_in_slot(
        self, request: SaveRequest, snapshot: Snapshot, slot: Slot, comparison: ReplicaComparison
    ) -> Future[CommitResult] | None:
        assert self.pool and slot.arena is not None
        staging = _Staging(self.pool, slot, snapshot.metadata, snapshot.engine)
        is_lazy = self._is_lazy and not comparison.is_done
        if self._group.leads_node and _may_drain_early(snapshot, is_lazy=is_lazy):
            staging.reporter = SlotReporter(self._mover.notify, slot.path, request.step, snapshot.size)
        on_ready = staging.reporter.filled if staging.reporter else None
        if on_ready and not is_lazy:
            on_ready(0)  # The mover can create its file while the copy's threads start.
        with self._group.in_callers_code():  # It waits for the device, and so for the caller's kernels.
            self.fence = staging.fence = snapshot.fill(slot.arena, lazy=is_lazy, on_ready=on_ready)
        if snapshot.has_replicas and not comparison.is_done:
            if self.fence:
                staging.snapshot = snapshot
            elif comparison.try_result(snapshot.replicas) != snapshot.unequal:
                return None
        self._committing = self._thread.submit(partial(self._commit_from_slot, request, staging, comparison))
        if self.fence and snapshot.has_replicas:
            self.fence.keep_until(staging.released)
        return self._committing

    def _commit_from_slot(
        self, request: SaveRequest, staging: "_Staging", comparison: ReplicaComparison
    ) -> CommitResult:
        """Commits a slot, on the commit thread. A lazy snapshot stays fenced while replicas are compared."""

        def get_part() -> StagedPart:
            arena = staging.slot.arena if staging.slot else None
            assert arena is not None
            if staging.snapshot and comparison.result() != staging.snapshot.unequal:
                arena = self._stage_again(request, staging, arena, comparison.result())
            staging.release()
            if fence := staging.fence:
                fence.validate()
                request.stall_at_fence = fence.waited
            link = staging.link if staging.slot else None
            return SnapshotPart(staging.metadata, partial(blocks_in, arena, staging.metadata), link)

        try:
            return self.committer.commit(request, get_part, partial(comparison.result, staging.replicas))
        finally:
            staging.release()
            if staging.fence:
                staging.fence.remove()
                self._is_lazy &= not staging.fence.is_torn
            staging.pool.release()
            spawn(partial(staging.pool.prepare, staging.metadata.size, staging.engine))

    def _stage_again(
        self, request: SaveRequest, staging: "_Staging", arena: Arena, unequal: frozenset[int]
    ) -> Arena:
        """Repeats a lazy snapshot, now that it is known which replicas differ. Returns its new memory."""
        snapshot = staging.snapshot
        assert snapshot
        snapshot.rearrange_late(unequal, arena)
        self._cache = snapshot.cache
        staging.metadata, staging.reporter = snapshot.metadata, None
        staging.slot = self._take_slot(request.step, snapshot.size)
        resized = staging.slot.arena if staging.slot else Arena(snapshot.size)
        assert resized is not None
        snapshot.fill(resized, lazy=False)
        return resized

    # In the ring

    def _stage_in_ring(
        self, request: SaveRequest, snapshot: Snapshot, comparison: ReplicaComparison
    ) -> Future[CommitResult]:
        ring = self._rings.setdefault(snapshot.engine, snapshot.new_buffers())
        if snapshot.size <= RING_SIZE:
            blocks = list(snapshot.blocks(ring))
            get_part = partial(SnapshotPart, snapshot.metadata, lambda: blocks)
            return self._start_commit(request, get_part, comparison)
        get_part = partial(SnapshotPart, snapshot.metadata, partial(snapshot.blocks, ring))
        committed: Future[CommitResult] = Future()
        committed.set_result(self.committer.commit(request, get_part, comparison.result))
        return committed


@dataclass
class _Staging:
    """A snapshot in a slot, as `save` hands it to the commit thread."""

    pool: Pool
    slot: Slot | None
    """None if the snapshot was repeated, and then no longer fitted into the pool."""
    metadata: PartMetadata
    engine: Device | None
    fence: Fence | None = None
    snapshot: Snapshot | None = None
    """A lazy snapshot, until its replicas are compared. It keeps the state's memory alive."""
    released: threading.Event = field(default_factory=threading.Event)
    reporter: SlotReporter | None = None

    def link(self, name: str) -> None:
        assert self.slot
        self.pool.link(self.slot, name)
        if self.reporter:
            self.reporter.linked(name)

    def replicas(self) -> Mapping[str, ReplicaDigests]:
        if not (self.snapshot and self.fence):
            return {}
        self.fence.check()  # A tensor that was written too early must not be reported as a faulty GPU.
        return self.snapshot.replicas()

    def release(self) -> None:
        """Lets training change the state again."""
        self.snapshot = None
        self.released.set()


def _may_drain_early(snapshot: Snapshot, *, is_lazy: bool) -> bool:
    """Not while training waits for replicas to be read on the host, which takes all the memory bandwidth."""
    is_one_file = [section.name for section in snapshot.layout.sections] == ["rest"]
    reads_replicas = snapshot.has_replicas and not (is_lazy or snapshot.engine)
    return snapshot.size >= MIN_SIZE and is_one_file and not reads_replicas


def _no_part() -> StagedPart:
    raise SaveFailed("the replicas could not be compared")
