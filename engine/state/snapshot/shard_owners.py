"""Assigns each replicated tensor to the one rank that stores it, and describes the shards for the record."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from tierctl._native import crc32c
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.flatten.parameters import hints_of
from tierctl.engine.state.shards.assignment import Assignment, ShardForm, region_key
from tierctl.engine.state.shards.boxes import split_evenly
from tierctl.engine.state.shards.spec import (
    ReplicaGroup,
    Sharding,
    ShardingResolver,
    distributed_buffers,
    is_whole,
)
from tierctl.errors import Unsupported
from tierctl.tiers.format.shards import SHARD_SCOPE


@dataclass(frozen=True)
class ShardOwners:
    """Which tensors one rank stores. Replicas are assumed to be equal until they have been compared."""

    rank: int = 0
    absent: frozenset[int] = frozenset()
    """The indices of the tensors that another rank stores."""
    compared: list[int] = field(default_factory=list)
    """The tensors that ranks outside their scope may have too. A restore compares their digests."""
    description: dict[str, Any] = field(default_factory=dict)
    """The entries that this adds to the record's `state`.

    "spread" has one item per tensor: None, or its index in "shardings" and the part that stores it.
    """
    scopes: dict[str, list[int]] = field(default_factory=dict)
    """For each `Sharding.scope`, by name: its number of ranks, and a digest of which tensors it has."""
    groups: dict[str, list[int]] = field(default_factory=dict)
    """For each group of two or more replicas that includes this rank, the tensors that they all have."""
    buffers: frozenset[int] = frozenset()
    """The tensors in `groups` that may differ: DTensors that are buffers, and Shards that say so."""

    def with_unequal(self, indices: Collection[int]) -> "ShardOwners":
        """Returns a copy in which this rank stores these tensors itself, because their replicas differ."""
        if not indices:
            return self
        entries = list(self.description["spread"])
        own, sharded = set[int](), list(self.description.get("unequal", ()))
        for index in sorted(indices):
            shape, scope, placements, _, size = self.description["shardings"][number := entries[index][0]]
            is_sharded = placements and not (index in self.buffers and shape == size)
            if is_sharded or scope.startswith(SHARD_SCOPE):
                entries[index] = [number, self.rank]
                sharded.append(index)
            else:
                entries[index] = None
                own.add(index)
        buffers = sorted(own.intersection(self.buffers).union(self.description["buffers"]))
        return replace(
            self,
            absent=self.absent.difference(indices),
            compared=sorted(own.union(self.compared)),
            description=self.description | {"spread": entries, "buffers": buffers, "unequal": sharded},
        )


def assign_owners(
    flat: FlatState,
    ties: dict[int, int],
    rank: tuple[int, int] | None,
    assignment: Assignment | None,
    *,
    modules_apart: bool = False,
) -> ShardOwners:
    """Divides the replicated tensors evenly among their replicas. Every rank computes the same division.

    `rank` is this rank and the number of ranks, or None for a process that saves alone. A state with Shards
    needs their `assignment`. With `modules_apart`, the modules' tensors are divided on their own. They then
    keep their owners when an optimizer's state appears, so that each rank's base stays the same.
    """
    if rank is None:
        _require_whole(flat)
        if not assignment:
            return ShardOwners()
    own, count = rank or (0, 1)
    resolver = ShardingResolver()
    if rank:
        for module in flat.modules.values():
            resolver.add_module(module)
        resolver.add_optimizers(flat.unsplit_optimizers)
        for module in hints_of(flat).modules.values():
            resolver.add_buffers(module)
    regions = _region_shardings(flat, assignment) if assignment else {}
    others = [index for index in range(len(flat.tensors)) if index not in regions]
    found = {index: _sharding(resolver, flat, index) for index in others if rank} | regions
    shardings = list(map(found.get, range(len(flat.tensors))))

    by_replicas: dict[str, tuple[ReplicaGroup, list[int]]] = {}
    for index, sharding in found.items():
        if sharding and index not in ties:
            by_replicas.setdefault(sharding.replicas.name, (sharding.replicas, []))[1].append(index)
    owners: dict[int, int] = {}
    apart = _in_modules(flat) if modules_apart else set()
    for group, indices in by_replicas.values():
        ranks = group.ranks or [own]
        for some in ([i for i in indices if i in apart], [i for i in indices if i not in apart]):
            positions = split_evenly([flat.tensors[index].nbytes for index in some], len(ranks))
            owners |= {index: ranks[position] for index, position in zip(some, positions, strict=True)}

    absent = frozenset(index for index, owner in owners.items() if owner != own)
    numbers = {sharding: n for n, sharding in enumerate(dict.fromkeys(filter(None, shardings)))}
    may_differ = [index for index in regions if flat.shards[flat.paths[index]].may_differ]
    description = {
        "shardings": [[s.shape, s.scope.name, s.placements, *s.box] for s in numbers],
        "spread": [[numbers[s], owners[i]] if s and i in owners else None for i, s in enumerate(shardings)],
        "buffers": [i for i in others if flat.tensors[i].data_ptr() in resolver.buffers] + may_differ,
    }
    if uncompared := [index for index in may_differ if not regions[index].replicas.ranks]:
        description["unequal"] = uncompared
    unproven = (i for i in others if rank and (not (s := shardings[i]) or len(s.scope.ranks) < count))
    compared = [index for index in unproven if index not in absent and index not in ties]
    groups = {name: indices for name, (group, indices) in by_replicas.items() if len(group.ranks) > 1}
    buffers = (
        distributed_buffers(flat.modules.values(), flat.wrappers) if groups and flat.wrappers else frozenset()
    )
    scopes = _scopes(flat, shardings, apart)
    return ShardOwners(own, absent, compared, description, scopes, groups, buffers.union(may_differ))


def _in_modules(flat: FlatState) -> set[int]:
    """The indices of the tensors that the state's modules hold, without the regions of Shards."""
    prefixes = tuple(f"{path}." for path in flat.modules | hints_of(flat).modules)
    return {i for i, path in enumerate(flat.paths) if path.startswith(prefixes) and i not in flat.regions}


def _region_shardings(flat: FlatState, assignment: Assignment) -> dict[int, Sharding]:
    """Returns the sharding of each region of a Shard by its index, in an order that is alike on all ranks."""
    groups = [ReplicaGroup(ranks, label=f"replicas-{n}") for n, ranks in enumerate(assignment.groups)]

    @cache
    def shardings_of(distribution: int, form: ShardForm) -> list[tuple[int, Sharding]]:
        keys = [region_key(region, form.shape) for region in form.regions]
        found = []
        for number in sorted(range(len(keys)), key=keys.__getitem__):
            region, group = form.regions[number], assignment.replicas[distribution].get(keys[number])
            shape = (math.prod(form.shape),) if len(region.start) == 1 else form.shape
            scope, replicas = (
                f"{SHARD_SCOPE}{distribution}/{number}",
                None if group is None else groups[group],
            )
            found.append((number, Sharding.of_region(shape, region, scope, replicas)))
        return found

    return {
        flat.first_regions[path] + number: sharding
        for path in sorted(flat.shards)
        for number, sharding in shardings_of(assignment.distributions[path], flat.shards[path])
    }


def _sharding(resolver: ShardingResolver, flat: FlatState, index: int) -> Sharding | None:
    try:
        sharding = resolver.of(flat.wrappers.get(index, flat.tensors[index]))
    except Unsupported as error:
        raise Unsupported(f"{flat.paths[index]} cannot be saved: {error}") from None
    local = flat.tensors[index]
    if sharding and sharding.box.size != local.shape and (sharding.box.volume or local.numel()):
        raise Unsupported(
            f"{flat.paths[index]} cannot be saved: its local shape is {list(local.shape)}, "
            f"but its placements say {list(sharding.box.size)}"
        )
    return sharding


def _require_whole(flat: FlatState) -> None:
    """Raises if a process that saves alone holds only a part of some tensor."""
    wrappers = ((flat.paths[index], tensor) for index, tensor in flat.wrappers.items())
    for path, tensor in (*wrappers, *flat.subclasses.items()):
        if not is_whole(tensor):
            raise Unsupported(
                f"{path} is spread over several ranks, but this Checkpointer works alone; open "
                "it on every rank, after init_process_group"
            )


def _scopes(flat: FlatState, shardings: list[Sharding | None], apart: set[int]) -> dict[str, list[int]]:
    """Returns each scope's size, and a digest of its tensors' metadata. Its ranks must agree on both."""
    members, tensors = {}, defaultdict(list)
    for index, (path, tensor, sharding) in enumerate(zip(flat.paths, flat.tensors, shardings, strict=True)):
        if sharding and not sharding.is_of_shard:
            members[sharding.scope.name] = len(sharding.scope.ranks)
            form = tensor.dtype, sharding.shape, sharding.placements
            tensors[sharding.scope.name].append((path, *form, *(["apart"] if index in apart else [])))
    return {name: [count, crc32c(ascii(tensors[name]).encode())] for name, count in members.items()}


class ReplicaDigests(NamedTuple):
    """The digests of this rank's copies of a replica group's tensors. All its ranks use the same order."""

    indices: Sequence[int]
    digests: list[int]
    paths: list[str | None]
    """Each tensor's path, or None for a module's buffer, whose replicas may legitimately differ."""
