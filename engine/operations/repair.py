"""Rewrites a damaged copy from the intact chunks of every copy that has some of its bytes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from tierctl._native import CHUNK
from tierctl.engine.operations.components import copies_on
from tierctl.engine.operations.context import CommandContext
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.thaw import start_thaw
from tierctl.engine.storage.transfer import RateLimiter, transfer
from tierctl.errors import Corrupt, Error, Frozen
from tierctl.policies.planning.actions import Copy
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, block_ranges
from tierctl.tiers.format.manifest import File, JoinedFile, Manifest, Record
from tierctl.tiers.tier import Tier


class BaseLost(Corrupt):
    """No tier has an intact copy of some chunk of a base."""


def rewrite_copy(context: CommandContext, id: str, tier: Tier) -> None:
    """Rewrites a copy from all copies, itself included: its other chunks may be the only good ones."""
    inventory = context.inventory.with_weights
    checkpoint = inventory.checkpoints.get(id)
    if checkpoint is None or not (holders := context.holders(checkpoint)):
        raise Corrupt("no tier has a good manifest of it")
    sources = sorted(holders, key=lambda holder: holder is tier)
    if context.dry_run:  # A dry run records no damage, so this copy would count as a good source.
        sources = [holder for holder in sources if holder is not tier]
    copy = Copy(checkpoint, tier.name, "repairs a damaged copy")
    if tier.driver.per_node:  # A node's share is rewritten as the same share.
        copy = Copy.to(context.run.policy.tier(tier.name), inventory, id, copy.reason)
    others = list(_copies_with_components(context, checkpoint, tier))
    try:
        if (checkpoint.base or checkpoint.weights) and not context.dry_run:
            _rewrite_with(context, copy, sources, others)
        else:
            context.copy(copy, sources, rewrite=True)
    except Frozen as error:
        for frozen, holders in [(checkpoint, sources), *((other, [holder]) for holder, other in others)]:
            if (started := start_thaw(frozen, holders, error)) is not error:
                raise started from None
        raise


def _copies_with_components(
    context: CommandContext, checkpoint: Manifest, damaged: Tier
) -> Iterator[tuple[Tier, Manifest]]:
    """For each other tier without a copy of `checkpoint`, a copy that has its weights, or else its base."""
    inventory = context.inventory.with_weights
    for name in context.run.listed(inventory):
        if name == damaged.name or checkpoint.id in inventory[name].copies:
            continue
        copies = copies_on(context.inventory, name)
        related = [
            c for c in copies.values() if checkpoint.base and c.base and c.base.id == checkpoint.base.id
        ]
        newest = max(related, key=lambda copy: copy.position, default=None)
        if found := copies.get(checkpoint.checkpoint_id, newest):
            yield context.run.tiers[name], found


def _rewrite_with(
    context: CommandContext, copy: Copy, sources: list[Tier], others: list[tuple[Tier, Manifest]]
) -> None:
    tier, began = context.run.tiers[copy.tier], time.monotonic()
    with ExitStack() as stack:
        progress = stack.enter_context(context.meter(f"step {copy.checkpoint.step}: repairing", copy.size))
        readers = [stack.enter_context(Reader(other, [holder])) for holder, other in others]
        reader = stack.enter_context(_ComponentReader(copy.outcome, sources, readers))
        limiter = RateLimiter(context.run.bandwidth(tier, *sources), progress)
        transfer(reader, tier, limiter, read_back=True, rewrite=True)
    reason, seconds = "the copy was damaged", time.monotonic() - began
    context.record(
        Event(action="repair", checkpoint=copy.subject, tier=tier.name, reason=reason, seconds=seconds)
    )


class _ComponentReader(Reader):
    """Reads a checkpoint, and takes what its copies lack from `others`, which share a component with it."""

    def __init__(self, checkpoint: Manifest, tiers: Sequence[Tier], others: Sequence[Reader]) -> None:
        super().__init__(checkpoint, tiers, records_damage=False)
        self._others = others
        self._with_weights = [each for each in others if each.checkpoint.position == checkpoint.position]

    def record_bytes(self, part: int) -> bytes:
        failures = []
        for read in (super().record_bytes, *(other.record_bytes for other in self._with_weights)):
            try:
                return read(part)
            except Error as error:
                failures.append(error)
        raise _combined(failures, Corrupt)

    def parse_record(self, part: int, data: bytes) -> Record:
        for other in self._others:  # A reader must know the part of each file that it is asked for.
            other.parse_record(part, data)
        return super().parse_record(part, data)

    def read(self, file: File, offset: int, size: int) -> Block:
        try:
            return super().read(file, offset, size)
        except Error:
            if isinstance(file, JoinedFile) or layout.section_of(file.name) == "rest":
                raise
        chunks = (self._read_chunk(file, *span) for span in block_ranges(offset, offset + size, CHUNK))
        data = self._buffers.take(size)
        data[:] = b"".join(chunks)
        return Block.of(data)

    def _read_chunk(self, file: File, offset: int, size: int) -> bytes:
        is_base, failures = layout.section_of(file.name) == "base", []
        for read in (
            super().read,
            *(each.read for each in (self._others if is_base else self._with_weights)),
        ):
            try:
                return bytes(read(file, offset, size).data)
            except Error as error:
                failures.append(error)
        raise _combined(failures, BaseLost if is_base else Corrupt)


def _combined(failures: list[Error], lost: type[Corrupt]) -> Error:
    """The error for bytes that no reader could supply. One that may be temporary takes precedence."""
    temporary = (error for error in failures if not isinstance(error, Corrupt))
    return next(temporary, lost("; ".join(map(str, failures))))
