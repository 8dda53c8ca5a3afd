"""Gives each checkpoint its first copy: in a slot of the pool, or else streamed to the next tier."""

import errno
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from tierctl._native import CHUNK, Arena
from tierctl.engine.handle import Landed
from tierctl.engine.job import Job
from tierctl.engine.mover_link import MoverLink
from tierctl.engine.mover_messages import Report
from tierctl.engine.pool import Pool
from tierctl.engine.run import Run, log
from tierctl.engine.slots import Slot
from tierctl.engine.state.fence import Fence
from tierctl.engine.state.part import Layout
from tierctl.engine.state.snapshot import Content, Snapshot
from tierctl.engine.transfer import Pace
from tierctl.errors import Error, Full, Refused, SaveFailed, TierError
from tierctl.policies.planner import no_room, room_on
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, block_ranges, chunk_count
from tierctl.tiers.driver import Stream
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.manifest import Digest, File, Manifest, Metrics, Record
from tierctl.tiers.marks import Mark, Pin
from tierctl.tiers.threads import spawn
from tierctl.tiers.tier import Tier

RING = 128 << 20
"""Without a slot, a state up to this size is captured whole; a larger one is written while `save` waits."""

Blocks = Callable[[], Iterable[Block]]


@dataclass(frozen=True)
class Facts:
    """What the caller said of a checkpoint."""

    step: int
    time: datetime
    metrics: Metrics
    pin: str | None


class Saver:
    """One save at a time: the caller waits for each landing before it starts the next."""

    def __init__(self, run: Run, job: Job, mover: MoverLink) -> None:
        self.fence: Fence | None = None
        self._run = run
        self._job = job
        self._mover = mover
        first = run.policy.training_tiers[0]
        self._pool = Pool(run.tiers[first.name], first) if first.is_memory else None
        self._lower = [tier for tier in run.tiers.values() if not tier.driver.in_memory]
        self._layout: Layout | None = None
        self._warned_of_streaming = False

    def warm_up(self, state: Mapping[Any, Any]) -> None:
        """Have memory for a state of this size reserved before its first save."""
        if self._pool:
            snapshot = Snapshot(state, self._layout)
            self._layout = snapshot.layout
            spawn(partial(self._pool.prepare, snapshot.size, snapshot.engine))

    def save(self, facts: Facts, state: Mapping[Any, Any]) -> Future[Landed]:
        self.lower_fence()
        snapshot = Snapshot(state, self._layout)
        self._layout = snapshot.layout
        try:
            slot = self._take_slot(facts.step, snapshot.size)
            return self._through_slot(facts, snapshot, slot) if slot else self._through_ring(facts, snapshot)
        except (MemoryError, OSError) as error:
            if isinstance(error, Error) or getattr(error, "errno", errno.ENOMEM) != errno.ENOMEM:
                raise
            raise Full(f"step {facts.step} was not saved: this process is out of memory") from error

    def lower_fence(self) -> None:
        if self.fence:
            self.fence.remove()
            self.fence = None

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _take_slot(self, step: int, size: int) -> Slot | None:
        reason = "the policy has no memory tier"
        if self._pool:
            try:
                return self._pool.take(size) or self._wait_for_slot(self._pool, step, size)
            except TierError as error:
                if not self._lower:
                    raise
                reason = str(error)
        if not self._warned_of_streaming and (self._pool or size > RING):
            self._warned_of_streaming = True
            log.warning(
                '%s; saves stream to tier "%s", and training may wait for that', reason, self._lower[0].name
            )
        return None

    def _wait_for_slot(self, pool: Pool, step: int, size: int) -> Slot:
        while True:
            occupants = pool.occupants()  # First, so that one which leaves now does not drive out another.
            if slot := pool.take(size):
                return slot
            if occupants:
                self._vacate(pool, occupants, step)

    def _vacate(self, pool: Pool, occupants: list[str], step: int) -> None:
        """Wait until a checkpoint has left memory: the oldest, once it is safe below."""
        start = self._job.start
        generation = list(start.generation) if start else None
        serial = self._mover.order(
            vacate=occupants[0], generation=generation, landed=pool.tier.name, incoming=None
        )

        def over(report: Report) -> bool:
            if generation and report.replaced == generation:
                raise self._job.replaced()
            if not set(occupants) <= set(pool.occupants()):
                return True
            if not self._lower and report.settled and report.serial >= serial:
                raise Full(
                    f'tier "{pool.tier.name}" has no room for step {step}, and no other tier could take '
                    f"{occupants[0]}; raise its capacity, keep fewer checkpoints, or add a tier"
                )
            return False

        try:
            self._mover.wait(over, f'step {step} to get memory on tier "{pool.tier.name}"', None)
        finally:
            self._mover.order(vacate=None)

    def _through_slot(self, facts: Facts, snapshot: Snapshot, slot: Slot) -> Future[Landed]:
        pool, arena = self._pool, slot.arena
        assert pool and arena is not None
        self.fence = fence = snapshot.fill(arena, lazy=self._run.policy.save.snapshot == "lazy")
        content, engine = snapshot.content, snapshot.engine

        def land() -> Landed:
            try:
                if fence:
                    fence.verdict()
                return self._land(
                    facts, content, partial(_blocks_of, arena, content), partial(pool.link, slot)
                )
            finally:
                pool.give_back()
                spawn(partial(pool.prepare, content.size, engine))

        return spawn(partial(_sealed_nowhere_on_failure, facts.step, land), daemon=False)

    def _through_ring(self, facts: Facts, snapshot: Snapshot) -> Future[Landed]:
        """Either way a failing tier costs nothing but time, since the next gets the same bytes."""
        if snapshot.size <= RING:
            blocks, content = list(snapshot.blocks()), snapshot.content
            land = partial(self._land, facts, content, lambda: blocks)
            return spawn(partial(_sealed_nowhere_on_failure, facts.step, land), daemon=False)
        done: Future[Landed] = Future()
        done.set_result(
            _sealed_nowhere_on_failure(
                facts.step, partial(self._land, facts, snapshot.content, snapshot.blocks)
            )
        )
        return done

    def _land(
        self, facts: Facts, content: Content, blocks: Blocks, link: Callable[[str], None] | None = None
    ) -> Landed:
        start, position = self._job.next_position(facts.step)
        id = layout.checkpoint_id(facts.step, position)
        marks: list[Mark] = [start, *([Pin(checkpoint=id, label=facts.pin)] if facts.pin else [])]
        if position.sequence == 1:  # Before the mark, which an uninformed mover would take for a rival's.
            self._mover.order(generation=list(start.generation))
        name, failures = layout.tensors_name(0), []
        for tier in [self._pool.tier, *self._lower] if link and self._pool else self._lower:
            try:
                with tier.writing(id):
                    self._add_marks(tier, marks)
                    if link and tier.driver.in_memory:
                        link(f"{id}/{name}")
                    else:
                        self._stream(tier, facts.step, f"{id}/{name}", content.size, blocks)
                    file = File.model_construct(name=name, size=content.size, checksums=content.checksums)
                    record = Record.model_construct(files=[file], state=content.description).encode()
                    tier.write(f"{id}/{layout.record_name(0)}", record)
                    manifest = Manifest(
                        run=self._run.policy.run,
                        id=id,
                        step=facts.step,
                        time=facts.time,
                        line=start.line,
                        metrics=facts.metrics,
                        bytes=content.size + len(record),
                        parts=(Digest.of(record),),
                    )
                    tier.seal(manifest)
            except TierError as error:
                failures.append(str(error))
                continue
            if failures:
                log.warning('step %d went to tier "%s": %s', facts.step, tier.name, "; ".join(failures))
            self._mover.order(landed=tier.name, incoming=None if tier.driver.in_memory else manifest.bytes)
            return Landed(manifest, tier.name)
        self._mover.order()  # It sweeps up what the attempts left.
        raise SaveFailed("; ".join(failures))

    def _add_marks(self, tier: Tier, marks: list[Mark]) -> None:
        """They lie beside the first copy before it is sealed, and the mover takes them on from there."""
        present = tier.mark_names()
        for mark in marks:
            if mark.name not in present:
                tier.add_mark(mark)

    def _stream(self, tier: Tier, step: int, name: str, size: int, blocks: Blocks) -> None:
        settings = self._run.policy.tier(tier.name)
        if settings.capacity and self._room(tier) < size:
            # The mover may only be late with its deletions.
            serial = self._mover.order(landed=tier.name, incoming=size, afresh=True)
            self._mover.wait(
                lambda r: r.serial >= serial and (r.settled or self._room(tier) >= size), "room", None
            )
            if (room := self._room(tier)) < size:
                raise Full(no_room(settings, step, size, room))
        self._run.store_policy(tier)
        tier.write(name, Stream(Pace(settings.bandwidth)(blocks()), size))

    def _room(self, tier: Tier) -> float:
        return room_on(self._run.policy.tier(tier.name), Inventory({tier.name: self._run.listing(tier.name)}))


def _blocks_of(arena: Arena, content: Content) -> Iterable[Block]:
    for offset, size in block_ranges(0, content.size):
        checksums = content.checksums[offset // CHUNK : chunk_count(offset + size)]
        yield Block.from_chunks(memoryview(arena)[offset : offset + size], checksums)


def _sealed_nowhere_on_failure(step: int, land: Callable[[], Landed]) -> Landed:
    """The error is made anew, since the frames of the old one hold the state's memory."""
    try:
        return land()
    except Exception as error:
        kind = Refused if isinstance(error, Refused) else SaveFailed
        message = f"step {step} was sealed on no tier: {str(error) or type(error).__name__}"
    del land
    log.warning("%s", message)
    raise kind(message)
