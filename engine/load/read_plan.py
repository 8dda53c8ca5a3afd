"""Tells every rank where the parts of a checkpoint are stored, and opens a reader on those tiers."""

from collections import defaultdict
from functools import cache
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.inventory import Cluster
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.errors import Corrupt
from tierctl.tiers.format.digests import Digests
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.layout import format_ranges
from tierctl.tiers.tier import Tier

ReadPlan = dict[str, Any]
"""As JSON: the manifest, and how each shared copy is stored. What grows with the job is behind tickets."""


def plan_reads(run: Run, group: RankGroup, reader: Reader) -> ReadPlan:
    """Makes the plan, on rank 0. Its `reader` leases the shared copies, so the other ranks need no lease."""
    checkpoint = reader.checkpoint
    holdings = None
    shared = reader.lease_copies([tier for tier in reader.tiers if not tier.driver.per_node])
    if isinstance(run, Cluster):
        # A node that has a part of the whole checkpoint also has that part of its weights.
        pairs = zip(*map(run.parts_by_node, (checkpoint.id, checkpoint.checkpoint_id)), strict=True)
        holdings = [sorted({*own, *whole}) for own, whole in pairs]
        if not shared and (lacking := {*range(len(checkpoint.parts))}.difference(*holdings)):
            raise Corrupt(
                f"step {checkpoint.step} cannot be read: none of this job's nodes has what rank "
                f"{format_ranges(lacking)} wrote{''.join(f'; {fault}' for fault in reader.faults.values())}"
            )
    return {
        "manifest": checkpoint.as_saved().model_dump(mode="json", exclude={"parts"}),
        "digests": group.large_values.offer("digests", Digests.of(checkpoint.parts).packed()),
        "holdings": holdings and group.large_values.offer("holdings", holdings),
        "shared": {name: copy.model_dump(include={"compression", "joined"}) for name, copy in shared.items()},
        "same_base": {tier.name: id for tier, id in reader.same_base.items()},
    }


def open_planned(run: Run, group: RankGroup, plan: ReadPlan) -> Reader:
    """Opens a reader that tries this node's tiers, then the nodes that have a part, then shared tiers."""
    digests = Digests.unpacked(group.large_values.fetch(plan["digests"]))
    checkpoint = Manifest.model_validate(plan["manifest"] | {"parts": digests})
    holdings, node = plan["holdings"] and group.large_values.fetch(plan["holdings"]), group.node
    same_base = {run.tiers[name]: id for name, id in plan["same_base"].items()}
    own = [tier for tier in run.tiers.values() if tier.driver.per_node and tier not in same_base]
    shared = [run.tiers[name] for name in plan["shared"]]
    holders = defaultdict(list)
    for other, parts in enumerate(holdings or ()):
        for part in parts:
            holders[part].append(other)

    @cache
    def tiers_of(other: int) -> list[Tier]:
        return [*run.tiers_of(other).values()] if other != node and isinstance(run, Cluster) else own

    def route(part: int) -> list[Tier]:
        nodes = [node] if holdings is None else sorted(holders[part], key=lambda other: other != node)
        return [*(tier for other in nodes for tier in tiers_of(other)), *shared]

    copies = {name: checkpoint.model_copy(update=fields) for name, fields in plan["shared"].items()}
    first = route(min(group.rank, len(checkpoint.parts) - 1))
    return Reader(checkpoint, first, mapped=True, route=route, leased=copies, same_base=same_base)
