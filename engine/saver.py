"""Captures each checkpoint: in a slot of the pool, or else on its way to the next tier."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from tierctl._native import CHUNK, Arena, Device
from tierctl.engine.facts import Facts
from tierctl.engine.job import Job
from tierctl.engine.landing import OUT_OF_MEMORY, Landed, Lander, is_out_of_memory
from tierctl.engine.node import Node
from tierctl.engine.parts import Captured
from tierctl.engine.pool import Pool
from tierctl.engine.ranks.ranks import Ranks
from tierctl.engine.run import Run, log
from tierctl.engine.slots import Slot, occupants_of
from tierctl.engine.state.fence import Fence
from tierctl.engine.state.parameters import Baseline
from tierctl.engine.state.part import Layout
from tierctl.engine.state.snapshot import Content, Snapshot
from tierctl.engine.transfer import Pace
from tierctl.errors import Full, TierError
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, Buffers, block_ranges, chunk_count
from tierctl.tiers.copies import CopyFiles
from tierctl.tiers.driver import Stream
from tierctl.tiers.manifest import File, Record
from tierctl.tiers.threads import spawn, try_to_spawn
from tierctl.tiers.tier import Tier

RING = 128 << 20
"""Without a slot, a state up to this size is captured whole; a larger one is written while `save` waits."""


class StatePart(Captured):
    kind = "state"

    def __init__(
        self,
        content: Content,
        blocks: Callable[[], Iterable[Block]],
        link: Callable[[str], None] | None = None,
    ) -> None:
        """`link` gives the bytes a name on the memory tier, if they lie in its pool."""
        self.size, self.scopes = content.size, content.scopes
        self._content = content
        self._blocks = blocks
        self._link = link

    def can_land_on(self, tier: Tier) -> bool:
        return self._link is not None or not tier.driver.in_memory

    def write(self, files: CopyFiles, part: int, pace: Pace) -> tuple[Record, int]:
        content, name = self._content, layout.tensors_name(part)
        blocks, stored = content.digesting(self._blocks()), content.size
        if self._link and files.tier.driver.in_memory:
            self._link(f"{files.checkpoint}/{name}")
            for _ in blocks if content.digested else ():
                pass
        else:
            stored = files.write(name, Stream(pace(blocks), content.size))
        file = File.model_construct(name=name, size=content.size, checksums=content.checksums)
        return Record.model_construct(files=[file], state=content.description), stored


class Saver:
    """One save at a time: before the next, the caller lowers the fence and waits for the landing."""

    def __init__(self, run: Run, ranks: Ranks, node: Node, job: Job | None) -> None:
        self.fence: Fence | None = None
        self._run = run
        self._node = node
        self._ranks = ranks
        self._rank = (ranks.rank, ranks.size) if ranks.size > 1 else None
        self.lander = Lander(run, ranks, node, job)
        first = run.policy.training_tiers[0]
        replicas = min(first.replicas, len(ranks.nodes))
        self.pool = Pool(run.tiers[first.name], first, replicas) if first.is_memory else None
        self._lower = [tier for tier in run.tiers.values() if not tier.driver.in_memory]
        self._layout: Layout | None = None
        self._landing: Future[Landed] | None = None
        self._rings: dict[Device | None, Buffers] = {}
        self._warned_of_streaming = not (self.pool or ranks.is_first)

    def restored(self, baseline: Baseline | None) -> None:
        """After a restore: later saves are checked for divergence against that checkpoint."""
        self.lander.divergence.restored(baseline)

    def warm_up(self, state: Mapping[Any, Any]) -> None:
        """Have memory for a state of this size reserved before its first save."""
        if self.pool:
            snapshot = Snapshot(state, self._layout, self._rank)
            self._layout = snapshot.layout
            spawn(partial(self.pool.prepare, snapshot.size, snapshot.engine))

    def save(self, facts: Facts, state: Mapping[Any, Any]) -> Future[Landed]:
        self._await_landing()
        try:
            with self._ranks.in_callers_code():
                snapshot = Snapshot(state, self._layout, self._rank)
            self._layout = snapshot.layout
            slot = self._take_slot(facts.step, snapshot.size)
            return self._through_slot(facts, snapshot, slot) if slot else self._through_ring(facts, snapshot)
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

    def _await_landing(self) -> None:
        """The caller has waited already, unless it was interrupted before it got the last save's future."""
        if self._landing:
            wait([self._landing])
            self._landing = None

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
            occupants = occupants_of(pool.tier)
            if slot := pool.take(size):
                return slot
            if occupants:
                self._node.vacate(occupants, step)

    def _through_slot(self, facts: Facts, snapshot: Snapshot, slot: Slot) -> Future[Landed]:
        pool, arena = self.pool, slot.arena
        assert pool and arena is not None
        content, engine = snapshot.content, snapshot.engine
        filled: Future[Fence | None] = Future()

        def capture(fence: Fence | None) -> Captured:
            if fence:
                fence.verdict()
                facts.stall.at_fence = fence.waited
            return StatePart(content, partial(_blocks_of, arena, content), partial(pool.link, slot))

        def land() -> Landed:
            fence = filled.result()
            try:
                return self.lander.land(facts, partial(capture, fence))
            finally:
                pool.give_back()
                spawn(partial(pool.prepare, content.size, engine))

        # Starting a thread blocks for a moment, which a running copy would stretch to milliseconds.
        try:
            self._landing = try_to_spawn(land, daemon=False)
            with self._ranks.in_callers_code():  # It waits for the device, and so for the caller's kernels.
                self.fence = snapshot.fill(arena, lazy=self._run.policy.save.snapshot == "lazy")
            filled.set_result(self.fence)
        finally:
            filled.cancel()
        return self._landing or spawn(land, daemon=False)

    def _through_ring(self, facts: Facts, snapshot: Snapshot) -> Future[Landed]:
        ring = self._rings.setdefault(snapshot.engine, snapshot.new_ring())
        if snapshot.size <= RING:
            blocks = list(snapshot.blocks(ring))
            capture = partial(StatePart, snapshot.content, lambda: blocks)
            self._landing = spawn(partial(self.lander.land, facts, capture), daemon=False)
            return self._landing
        landing: Future[Landed] = Future()
        capture = partial(StatePart, snapshot.content, partial(snapshot.blocks, ring))
        landing.set_result(self.lander.land(facts, capture))
        return landing


def _blocks_of(arena: Arena, content: Content) -> Iterable[Block]:
    for offset, size in block_ranges(0, content.size):
        checksums = content.checksums[offset // CHUNK : chunk_count(offset + size)]
        yield Block.from_chunks(memoryview(arena)[offset : offset + size], checksums)
