"""Seals a captured checkpoint on the first tier that takes it."""

import errno
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import NamedTuple

from tierctl.engine.job import Job
from tierctl.engine.journal import Event
from tierctl.engine.mover_link import Arrivals, MoverLink
from tierctl.engine.run import Run, log
from tierctl.engine.state.snapshot import Content
from tierctl.engine.transfer import Pace
from tierctl.errors import Full, Refused, Replaced, SaveFailed, TierError, Timeout
from tierctl.policies.planner import no_room, room_on
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block
from tierctl.tiers.copies import CopyFiles
from tierctl.tiers.driver import Stream
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.manifest import Digest, File, Manifest, Metrics, Record
from tierctl.tiers.marks import Mark, Marks, Pin, Start
from tierctl.tiers.tier import Tier

OUT_OF_MEMORY = "this process is out of memory"


@dataclass(frozen=True)
class Facts:
    """What the caller said of a checkpoint."""

    step: int
    time: datetime
    metrics: Metrics
    pin: str | None


class Captured(NamedTuple):
    """A part's bytes, wherever they lie."""

    content: Content
    blocks: Callable[[], Iterable[Block]]
    """Called once for each tier that is tried, so a failing tier costs nothing but time."""
    link: Callable[[str], None] | None = None
    """Gives the bytes that name on the memory tier, if they lie in its pool."""


class Landed(NamedTuple):
    """A checkpoint's first copy."""

    manifest: Manifest
    tier: str
    arrivals: Arrivals


class Lander:
    def __init__(self, run: Run, job: Job, mover: MoverLink) -> None:
        self._run = run
        self._job = job
        self._mover = mover

    def land(self, facts: Facts, capture: Callable[[], Captured]) -> Landed:
        """A failure is raised anew, since the frames of the first error hold the state's memory."""
        try:
            return self._land(facts, capture())
        except Exception as error:
            kind = type(error) if isinstance(error, Refused | Replaced) else SaveFailed
            cause = OUT_OF_MEMORY if is_out_of_memory(error) else str(error) or type(error).__name__
            message = f"step {facts.step} was sealed on no tier: {cause}"
        del capture
        log.warning("%s", message)
        if kind is SaveFailed:  # The mover also sweeps up what the attempts left.
            self._mover.order(Event(action="save", error=message))
        raise kind(message)

    def _land(self, facts: Facts, captured: Captured) -> Landed:
        start, position = self._job.next_position(facts.step)
        if position.sequence == 1:  # Before the mark, which an uninformed mover would take for a rival's.
            self._mover.order(generation=list(start.generation))
        id = layout.checkpoint_id(facts.step, position)
        pins = [self._pin(id, facts.step, facts.pin)] if facts.pin else []
        arrivals, failures = self._mover.follow(id), list[str]()
        tiers = [tier for tier in self._run.tiers.values() if captured.link or not tier.driver.in_memory]
        for tier in sorted(tiers, key=lambda tier: tier.watchdog.is_stuck):
            event = partial(Event, action="save", checkpoint=id, tier=tier.name)
            try:
                manifest = self._seal_on(tier, id, start, pins, facts, captured)
            except TierError as error:
                failures.append(str(error))
                self._mover.order(event(error=str(error)))
                continue
            if failures:
                log.warning('step %d went to tier "%s": %s', facts.step, tier.name, "; ".join(failures))
            seconds = max(0.0, (datetime.now(timezone.utc) - facts.time).total_seconds())
            self._mover.order(
                event(reason="the job saved it", bytes=manifest.bytes, seconds=seconds),
                landed=tier.name,
                incoming=None if tier.driver.in_memory else manifest.bytes,
            )
            return Landed(manifest, tier.name, arrivals)
        raise SaveFailed("; ".join(failures))

    def _pin(self, id: str, step: int, label: str) -> Pin:
        """A label that is in use is no reason to lose a save."""
        known = self._run.known_marks
        earlier = (pin.checkpoint for pin in Marks(list(known.values())).pins if pin.label == label)
        if steps := {layout.parse_id(other)[0] for other in earlier} - {step}:
            log.warning(
                'the label "%s" now names step %d; step %d stays pinned under it too', label, step, max(steps)
            )
        pin = Pin(checkpoint=id, label=label)
        known[pin.name] = pin
        return pin

    def _seal_on(
        self, tier: Tier, id: str, start: Start, pins: list[Pin], facts: Facts, captured: Captured
    ) -> Manifest:
        content, name, files = captured.content, layout.tensors_name(0), CopyFiles.new(tier, id)
        with tier.writing(id):
            _add_marks(tier, [start, *pins])
            if captured.link and tier.driver.in_memory:
                captured.link(f"{id}/{name}")
                stored = content.size
            else:
                stored = self._stream(files, facts.step, name, captured)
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
            manifest = files.manifest(manifest, content.size - stored)
            tier.seal(manifest)
        return manifest

    def _stream(self, files: CopyFiles, step: int, name: str, captured: Captured) -> int:
        tier = files.tier
        settings, size = self._run.policy.tier(tier.name), captured.content.size
        if settings.capacity and self._room(tier) < size:
            # The mover may only be late with its deletions.
            serial = self._mover.order(landed=tier.name, incoming=size, afresh=True)
            with suppress(Timeout, SaveFailed):
                self._mover.wait(
                    lambda report: report.serial >= serial and tier.name not in report.working, "room", None
                )
            if (room := self._room(tier)) < size:
                raise Full(no_room(settings, step, size, room))
        self._run.store_policy(tier)
        return files.write(name, Stream(Pace(settings.bandwidth)(captured.blocks()), size))

    def _room(self, tier: Tier) -> float:
        return room_on(self._run.policy.tier(tier.name), Inventory({tier.name: self._run.listing(tier.name)}))


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def _add_marks(tier: Tier, marks: list[Mark]) -> None:
    """They lie beside the first copy before it is sealed, and the mover takes them on from there."""
    present = tier.mark_names()
    for mark in marks:
        if mark.name not in present:
            tier.add_mark(mark)
