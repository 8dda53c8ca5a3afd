"""Captures each checkpoint: in a slot of the pool, or else on its way to the next tier."""

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tierctl._native import CHUNK, Arena, Device
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.memory.pool import Pool
from tierctl.engine.memory.slots import Slot, residents_of
from tierctl.engine.mover.node import Node
from tierctl.engine.save.commit import OUT_OF_MEMORY, CommitResult, Committer, is_out_of_memory
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.save.replica_comparison import ReplicaComparison
from tierctl.engine.save.request import SaveRequest
from tierctl.engine.save.staged_part import StagedPart
from tierctl.engine.state.flatten.parameters import Baseline
from tierctl.engine.state.snapshot.content import Content
from tierctl.engine.state.snapshot.fence import Fence
from tierctl.engine.state.snapshot.shard_owners import Replicas
from tierctl.engine.state.snapshot.snapshot import Snapshot, SnapshotCache
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Full, SaveFailed, TierError
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, Buffers, block_ranges, chunk_count
from tierctl.tiers.copy_files import CopyFiles
from tierctl.tiers.driver import Stream
from tierctl.tiers.format.manifest import File, Record
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn, try_to_spawn

RING = 128 << 20
"""Without a slot, a state up to this size is captured whole; a larger one is written while `save` waits."""


class StatePart(StagedPart):
    kind = "state"

    def __init__(
        self,
        content: Content,
        blocks: Callable[[], Iterable[Block]],
        link: Callable[[str], None] | None = None,
    ) -> None:
        """`link` gives the bytes a name on the memory tier, if they lie in its pool."""
        self.size, self.is_checked = content.size, content.parameters is not None
        self.tensor_paths = paths = content.layout.outline.paths
        self.parameter_paths = [paths[index] for index in content.parameters or ()]
        self._content = content
        self._blocks = blocks
        self._link = link

    def can_commit_to(self, tier: Tier) -> bool:
        return self._link is not None or not tier.driver.in_memory

    def write(self, files: CopyFiles, part: int, limiter: RateLimiter) -> tuple[Record, int]:
        content, name = self._content, layout.tensors_name(part)
        blocks, stored = content.digesting(self._blocks()), content.size
        if self._link and files.tier.driver.in_memory:
            self._link(f"{files.checkpoint}/{name}")
            for _ in blocks if content.digested else ():
                pass
        else:
            stored = files.write(name, Stream(limiter(blocks), content.size))
        file = File.model_construct(name=name, size=content.size, checksums=content.checksums)
        return Record.model_construct(files=[file], state=content.description), stored

    def nonfinite_parameters(self) -> list[tuple[int, str, bool]]:
        parameters = self._content.parameters or {}
        return [(index, self.tensor_paths[index], parameters[index]) for index in self._content.nonfinite]

    def has_nan(self, index: int) -> bool:
        return self._content.has_nan(index, self._blocks())


class Saver:
    """One save at a time: before the next, the caller lowers the fence and waits for the landing."""

    def __init__(self, run: Run, ranks: RankGroup, node: Node, job: GenerationGuard | None) -> None:
        self.fence: Fence | None = None
        self._run = run
        self._node = node
        self._ranks = ranks
        self._rank = (ranks.rank, ranks.size) if ranks.size > 1 else None
        self.committer = Committer(run, ranks, node, job)
        first = run.policy.training_tiers[0]
        replicas = min(first.replicas, len(ranks.nodes))
        self.pool = Pool(run.tiers[first.name], first, replicas) if first.is_memory else None
        self._lower = [tier for tier in run.tiers.values() if not tier.driver.in_memory]
        self._precedent: SnapshotCache | None = None
        self._is_lazy = run.policy.save.snapshot == "lazy"
        self._odd_ranks: set[tuple[int, ...]] = set()
        self._committing: Future[CommitResult] | None = None
        self._rings: dict[Device | None, Buffers] = {}
        self._warned_of_streaming = not (self.pool or ranks.is_first)

    def restored(self, baseline: Baseline | None) -> None:
        """After a restore: later saves are checked for divergence against that checkpoint."""
        self.committer.divergence.restored(baseline)

    def warm_up(self, state: Mapping[Any, Any]) -> None:
        """Have memory for a state of this size reserved before its first save."""
        if self.pool:
            snapshot = self._snapshot_of(state)
            spawn(partial(self.pool.prepare, snapshot.size, snapshot.engine))

    def save(self, facts: SaveRequest, state: Mapping[Any, Any]) -> Future[CommitResult]:
        self._await_commit()
        try:
            with self._ranks.in_callers_code():
                snapshot = self._snapshot_of(state)
            comparison = ReplicaComparison(self._ranks, facts, snapshot.content.scopes, self._odd_ranks)
            while not (committing := self._stage(facts, snapshot, comparison)):
                pass
            return committing
        except (MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            raise Full(f"step {facts.step} was not saved: {OUT_OF_MEMORY}") from error

    def lower_fence(self) -> None:
        if self.fence:
            self.fence.remove()
            self.fence = None

    def close(self) -> None:
        self._rings.clear()
        if self.pool:
            self.pool.close()

    def _await_commit(self) -> None:
        """The caller has waited already, unless it was interrupted before it got the last save's future."""
        if self._committing:
            wait([self._committing])
            self._committing = None

    def _snapshot_of(self, state: Mapping[Any, Any]) -> Snapshot:
        save = self._run.policy.save
        snapshot = Snapshot(
            state, self._precedent, self._rank, check_finite=save.check_finite, timeout=save.timeout
        )
        self._precedent = snapshot.precedent
        return snapshot

    def _stage(
        self, facts: SaveRequest, snapshot: Snapshot, comparison: ReplicaComparison
    ) -> Future[CommitResult] | None:
        """Returns None if it has compared the replicas, and must be called again to act on the outcome."""
        with self._ranks.working(facts.call):
            if comparison.has_failed:
                self._committing = spawn(
                    partial(self.committer.commit, facts, _no_part, comparison.run), daemon=False
                )
                return self._committing
            if comparison.is_done:
                snapshot.rearrange(comparison.run())
                self._precedent = snapshot.precedent
            if slot := self._take_slot(facts.step, snapshot.size):
                return self._through_slot(facts, snapshot, slot, comparison)
            if snapshot.has_replicas and not comparison.is_done:
                comparison.attempt(partial(self._read_replicas, snapshot))
                return None
            return self._through_ring(facts, snapshot, comparison)

    def _read_replicas(self, snapshot: Snapshot) -> Mapping[str, Replicas]:
        with self._ranks.in_callers_code():
            return snapshot.read_replicas()

    def _take_slot(self, step: int, size: int) -> Slot | None:
        reason = "the policy has no memory tier"
        if self.pool:
            try:
                return self.pool.take(size) or self._wait_for_slot(self.pool, step, size)
            except TierError as error:
                if not self._lower:
                    raise
                reason = str(error)
        if not self._warned_of_streaming:
            self._warned_of_streaming = True
            log.warning(
                '%s; saves stream to tier "%s", and training may wait for that', reason, self._lower[0].name
            )
        return None

    def _wait_for_slot(self, pool: Pool, step: int, size: int) -> Slot:
        while True:
            # First, so that one which leaves now does not drive out another.
            residents = residents_of(pool.tier)
            if slot := pool.take(size):
                return slot
            if residents:
                self._node.evict(residents, step)

    def _through_slot(
        self, facts: SaveRequest, snapshot: Snapshot, slot: Slot, comparison: ReplicaComparison
    ) -> Future[CommitResult] | None:
        pool, arena = self.pool, slot.arena
        assert pool and arena is not None
        staging = _Staging(pool, slot, snapshot.content, snapshot.engine)
        filled: Future[None] = Future()

        def commit() -> CommitResult:
            filled.result()
            return self._commit_staged(facts, staging, comparison)

        # Starting a thread blocks for a moment, which a running copy would stretch to milliseconds.
        try:
            self._committing = try_to_spawn(commit, daemon=False)
            with self._ranks.in_callers_code():  # It waits for the device, and so for the caller's kernels.
                self.fence = staging.fence = snapshot.fill(
                    arena, lazy=self._is_lazy and not comparison.is_done
                )
            if snapshot.has_replicas and not comparison.is_done:
                if self.fence:
                    staging.snapshot = snapshot
                elif comparison.attempt(snapshot.replicas) != snapshot.unequal:
                    return None
            filled.set_result(None)
            if self.fence and snapshot.has_replicas:
                self.fence.keep_until(staging.released)
        finally:
            filled.cancel()
        return self._committing or spawn(commit, daemon=False)

    def _commit_staged(
        self, facts: SaveRequest, staging: "_Staging", comparison: ReplicaComparison
    ) -> CommitResult:
        """On the thread that seals. The replicas of a lazy snapshot are compared here, behind its fence."""

        def capture() -> StagedPart:
            arena = staging.slot.arena if staging.slot else None
            assert arena is not None
            if staging.snapshot and comparison.run() != staging.snapshot.unequal:
                arena = self._stage_again(facts, staging, arena, comparison.run())
            staging.release()
            if fence := staging.fence:
                fence.verdict()
                facts.stall.at_fence = fence.waited
            link = partial(staging.pool.link, staging.slot) if staging.slot else None
            return StatePart(staging.content, partial(_blocks_of, arena, staging.content), link)

        try:
            return self.committer.commit(facts, capture, partial(comparison.run, staging.replicas))
        finally:
            staging.release()
            if staging.fence:
                staging.fence.remove()
                self._is_lazy &= not staging.fence.is_torn
            staging.pool.give_back()
            spawn(partial(staging.pool.prepare, staging.content.size, staging.engine))

    def _stage_again(
        self, facts: SaveRequest, staging: "_Staging", arena: Arena, unequal: frozenset[int]
    ) -> Arena:
        """A lazy snapshot once more, now that it is known which replicas differ."""
        snapshot = staging.snapshot
        assert snapshot
        snapshot.rearrange_late(unequal, arena)
        self._precedent, staging.content = snapshot.precedent, snapshot.content
        staging.slot = self._take_slot(facts.step, snapshot.size)
        larger = staging.slot.arena if staging.slot else Arena(snapshot.size)
        assert larger is not None
        snapshot.fill(larger, lazy=False)
        return larger

    def _through_ring(
        self, facts: SaveRequest, snapshot: Snapshot, comparison: ReplicaComparison
    ) -> Future[CommitResult]:
        ring = self._rings.setdefault(snapshot.engine, snapshot.new_ring())
        if snapshot.size <= RING:
            blocks = list(snapshot.blocks(ring))
            capture = partial(StatePart, snapshot.content, lambda: blocks)
            self._committing = spawn(
                partial(self.committer.commit, facts, capture, comparison.run), daemon=False
            )
            return self._committing
        committing: Future[CommitResult] = Future()
        capture = partial(StatePart, snapshot.content, partial(snapshot.blocks, ring))
        committing.set_result(self.committer.commit(facts, capture, comparison.run))
        return committing


@dataclass
class _Staging:
    """A snapshot in a slot, as `save` hands it to the thread that seals."""

    pool: Pool
    slot: Slot | None
    """None if the snapshot was taken again, and no longer fitted into the pool."""
    content: Content
    engine: Device | None
    fence: Fence | None = None
    snapshot: Snapshot | None = None
    """A lazy one, until its replicas are compared. It holds the state's memory."""
    released: threading.Event = field(default_factory=threading.Event)

    def replicas(self) -> Mapping[str, Replicas]:
        if not (self.snapshot and self.fence):
            return {}
        self.fence.check()  # A write that came too soon must not pass for a faulty GPU.
        return self.snapshot.replicas()

    def release(self) -> None:
        self.snapshot = None
        self.released.set()


def _no_part() -> StagedPart:
    raise SaveFailed("the replicas could not be compared")


def _blocks_of(arena: Arena, content: Content) -> Iterable[Block]:
    for offset, size in block_ranges(0, content.size):
        checksums = content.checksums[offset // CHUNK : chunk_count(offset + size)]
        yield Block.from_chunks(memoryview(arena)[offset : offset + size], checksums)
