"""Estimates what `save.incremental` would spare a run, from the checksums in a few of its records."""

from itertools import pairwise
from typing import NamedTuple

from tierctl._native import CHUNK
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.errors import Error
from tierctl.policies.config.units import format_size
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers.blocks import chunk_count
from tierctl.tiers.format.manifest import Manifest, Record
from tierctl.tiers.format.record import StateRecord
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring

_PARTS_SAMPLED = 3
_WORTH_ADVICE = 0.3
"""The least fraction of a checkpoint that must be unchanged."""


class _Tensor(NamedTuple):
    """Where a tensor is in its file, and the checksums that depend on it."""

    name: str
    offset: int
    size: int
    checksums: tuple[int, ...]


def incremental_advice(run: Run, inventory: Inventory) -> str | None:
    """Advises `incremental` if much of the newest checkpoint is the same as in the one before."""
    if run.policy.save.incremental:
        return None
    healthy = [each for each in Lineage(inventory).live.values() if not each.diverged][-2:]
    if len(healthy) < 2 or any(each.base or each.kind != "state" for each in healthy):
        return None
    older, newer = healthy
    if newer.bytes < CHUNK or len(older.parts) != len(newer.parts):
        return None
    with ignoring(Error, doing="comparing the two newest checkpoints"):
        fraction = _unchanged_fraction(run, inventory, older, newer)
        if fraction >= _WORTH_ADVICE and (size := fraction * newer.bytes) >= CHUNK:
            return (
                f"about {fraction:.0%} of step {newer.step} ({format_size(size)}) is unchanged since step "
                f'{older.step}; "save: {{incremental: true}}" would store and upload that only once'
            )
    return None


def _unchanged_fraction(run: Run, inventory: Inventory, *checkpoints: Manifest) -> float:
    """Reads only the `auto` tiers, since any other may be slow, frozen or billed by the request."""
    copies: list[tuple[Tier, Manifest]] = []
    for id in (checkpoint.id for checkpoint in checkpoints):
        holders = [name for name in inventory.sources(id) if run.policy.tier(name).promote == "auto"]
        copies += [(run.tiers[name], inventory[name].copies[id]) for name in holders[:1]]
    if len(copies) < 2:
        return 0
    parts = sorted({*copies[0][1].parts_here} & {*copies[1][1].parts_here})
    unchanged = total = 0
    for part in parts[:: max(1, -(-len(parts) // _PARTS_SAMPLED))]:
        before, after = (_tensors(_record(tier, copy, part)) for tier, copy in copies)
        unchanged += sum(tensor.size for tensor in before & after)
        total += sum(tensor.size for tensor in after)
    return unchanged / max(total, 1)


def _record(tier: Tier, copy: Manifest, part: int) -> Record:
    with Reader(copy, [tier], unsealed=True) as reader:  # It takes no lease, so `status` writes nothing.
        return reader.record(part)


def _tensors(record: Record) -> set[_Tensor]:
    """The tensors that a part stores. The chunks that a large one shares with its neighbours are left out."""
    entries = (entry for entry in StateRecord.parse(record.state).tensors if not isinstance(entry, int))
    names = {entry.offset: entry.name for entry in entries if entry.offset is not None}
    found = set()
    for file in [record.joined] if record.joined else record.files[:1]:
        for start, end in pairwise([*sorted(names), file.size]):
            inner = file.checksums[chunk_count(start) : end // CHUNK]
            checksums = inner or file.checksums[start // CHUNK : chunk_count(end)]
            found.add(_Tensor(names[start], start, end - start, tuple(checksums)))
    return found
