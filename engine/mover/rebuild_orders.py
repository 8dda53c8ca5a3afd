"""Finds the replicas that a job's nodes lack, and makes each node's orders to rebuild them."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tierctl.engine.distributed.rpc import Address
from tierctl.engine.mover.protocol import PartSource, RebuildOrder
from tierctl.engine.mover.replication import room_for_parts
from tierctl.engine.storage.journal import Event
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.errors import Error
from tierctl.policies.config.schema import Policy, TierPolicy
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.missing_replicas import Assignment
from tierctl.policies.planning.placement import Placement
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.layout import format_ranges
from tierctl.tiers.util.log import ignoring


class TierShares(NamedTuple):
    """What one node has on one of its tiers."""

    shares: Mapping[str, tuple[Sequence[int], Sequence[int]]]
    """For each intact share, the node's own parts and its replicas."""
    damaged: Sequence[str]
    room: float


def list_shares(run: Run) -> dict[str, TierShares]:
    """Lists this node's own tiers. One that cannot be listed is left out."""
    names = [name for name, tier in run.tiers.items() if tier.driver.per_node]
    inventory, found = run.list_tiers(LISTING_TIMEOUT, only=names), {}
    for name in (name for name in names if not inventory[name].error):
        listing, room = inventory[name], 0.0
        with ignoring(Error, OSError, doing=f'measuring the room on tier "{name}"'):
            room = min(room_for_parts(run, name, listing), sys.maxsize)
        intact = (copy for copy in listing.copies.values() if copy.id not in listing.damaged)
        shares = {c.id: ([*(c.parts_here if c.held is None else c.held)], c.spare or ()) for c in intact}
        found[name] = TierShares(shares, [*listing.damaged, *listing.unreadable], room)
    return found


class RebuildPlan:
    """Rank 0's plan for the healthy checkpoints of the live line, the newest first.

    A tier rebuilds only what some node still has on it, so a job on other nodes altogether changes nothing.
    """

    def __init__(
        self,
        policy: Policy,
        inventory: Inventory,
        placement: Placement,
        ranks: Sequence[Sequence[int]],
        addresses: Mapping[int, Address],
        nodes: Sequence[Mapping[str, TierShares]],
    ) -> None:
        """The last three arguments have each node's ranks, its mover's address and its `list_shares`."""
        self.orders: list[list[RebuildOrder]] = [[] for _ in nodes]
        self.failures: list[Event] = []
        """The replicas for which there is no room."""
        self._inventory = inventory
        self._placement = placement
        self._addresses = addresses
        self._nodes = nodes
        self._node_of = {rank: node for node, own in enumerate(ranks) for rank in own}
        self._shared = {tier.name for tier in policy.training_tiers if not tier.per_node}
        healthy = [each for each in reversed(Lineage(inventory).live.values()) if not each.diverged]
        for tier in (tier for tier in policy.training_tiers if tier.replicas > 1):
            listed = {node: tiers[tier.name] for node, tiers in enumerate(nodes) if tier.name in tiers}
            present = {id for each in listed.values() for id in each.shares}
            room = {node: each.room for node, each in listed.items()}
            for checkpoint in (each for each in healthy if each.id in present):
                self._plan(tier, checkpoint, listed, room)

    def _plan(
        self, tier: TierPolicy, checkpoint: Manifest, listed: Mapping[int, TierShares], room: dict[int, float]
    ) -> None:
        """Adds the orders for one checkpoint on one tier, and subtracts their sizes from `room`."""
        id, count = checkpoint.id, len(checkpoint.parts)
        part_size = max(1, checkpoint.bytes / count)
        # A node with nothing in memory has no pool yet, and its first save will take a share's room.
        slot = count / len(self._nodes) if tier.is_memory else 0
        fitting = {
            node: room[node] / part_size - (0 if each.shares else slot)
            for node, each in listed.items()
            if id not in each.damaged
        }
        shares = {node: each.shares[id] for node, each in listed.items() if id in each.shares}
        stored = {node: [*held, *spare] for node, (held, spare) in shares.items()}
        owners = [self._node_of[part * len(self._node_of) // count] for part in range(count)]
        assignment = Assignment(self._placement, tier.replicas, owners, stored, fitting)
        if not (assignment.added or assignment.short):
            return
        holders = self._holders(id)
        if len(holders) < count and self._shared.isdisjoint(self._inventory.sources(id)):
            return  # A part is lost for good.
        # A part that no node has as its own goes to the node that would restore it, or else to the first.
        is_held = {part for held, _ in shares.values() for part in held}
        takers: dict[int, int] = {}
        for node, parts in assignment.added.items():
            takers |= {n: node for n in parts if n not in is_held and (n not in takers or owners[n] == node)}
        marks = self._marks(checkpoint)
        for node, parts in assignment.added.items():
            held = [part for part in parts if takers.get(part) == node]
            room[node] -= len(parts) * part_size
            sources = list(self._sources(parts, holders))
            self.orders[node].append(
                RebuildOrder(
                    checkpoint=id, tier=tier.name, parts=parts, held=held, sources=sources, marks=marks
                )
            )
        if assignment.short:
            error = (
                f'no node has room on tier "{tier.name}" for the missing replicas of step {checkpoint.step} '
                f"(rank {format_ranges(sorted(assignment.short))}); the next save there has all its replicas"
            )
            self.failures.append(Event(action="rebuild", checkpoint=id, tier=tier.name, error=error))

    def _holders(self, id: str) -> dict[int, list[int]]:
        """For each part, the nodes that have it on any tier."""
        holders = defaultdict[int, list[int]](list)
        for node, tiers in enumerate(self._nodes):
            for part in {n for tier in tiers.values() for parts in tier.shares.get(id, ()) for n in parts}:
                holders[part].append(node)
        return dict(holders)

    def _sources(self, parts: Sequence[int], holders: Mapping[int, list[int]]) -> Iterator[PartSource]:
        by_node = defaultdict[int, list[int]](list)
        for part in parts:
            for node in holders.get(part, ()):
                by_node[node].append(part)
        return (PartSource(self._addresses[node], found) for node, found in by_node.items())

    def _marks(self, checkpoint: Manifest) -> list[str]:
        marks, generation = self._inventory.marks, checkpoint.position.generation
        starts = [start.name for start in marks.recent_starts if start.generation == generation]
        return [*starts, *(pin.name for pin in marks.pins if pin.checkpoint == checkpoint.id)]
