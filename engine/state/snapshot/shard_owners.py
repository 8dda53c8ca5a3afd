"""What one rank's part shares with the others: which tensors it leaves to a replica, and how they all fit."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tierctl._native import crc32c
from tierctl.engine.state.flatten.tree import FlatState
from tierctl.engine.state.shards.boxes import spread
from tierctl.engine.state.shards.spec import ReplicaGroup, Sharding, Shardings, is_dtensor, local_of
from tierctl.errors import Unsupported


@dataclass(frozen=True)
class ShardOwners:
    """How one rank stores its tensors. Until the replicas are compared, it takes them to be equal."""

    rank: int = 0
    absent: frozenset[int] = frozenset()
    """The tensors that another rank stores."""
    compared: list[int] = field(default_factory=list)
    """Those that ranks outside their scope may have too. A digest shows later whether they were equal."""
    description: dict[str, Any] = field(default_factory=dict)
    """For the record. Each of `spread` is None, or a tensor's sharding and the part that stores it."""
    scopes: dict[str, list[int]] = field(default_factory=dict)
    groups: dict[str, list[int]] = field(default_factory=dict)
    """For each group of two or more replicas that this rank is in, the tensors that they all have."""
    buffers: frozenset[int] = frozenset()
    """The DTensors among those that are a module's buffers."""

    def with_unequal(self, indices: Collection[int]) -> "ShardOwners":
        """The same, but with this rank's own copy of these tensors, whose replicas differ."""
        if not indices:
            return self
        places, own, sharded = list(self.description["spread"]), set[int](), list[int]()
        for index in sorted(indices):
            shape, _, placements, _, size = self.description["shardings"][number := places[index][0]]
            if placements and not (index in self.buffers and shape == size):
                places[index] = [number, self.rank]
                sharded.append(index)
            else:
                places[index] = None
                own.add(index)
        buffers = sorted(own.intersection(self.buffers).union(self.description["buffers"]))
        return replace(
            self,
            absent=self.absent.difference(indices),
            compared=sorted(own.union(self.compared)),
            description=self.description | {"spread": places, "buffers": buffers, "unequal": sharded},
        )


def share(flat: FlatState, ties: dict[int, int], rank: tuple[int, int] | None) -> ShardOwners:
    """`rank` is this one's number and the count of all; None for a process that saves alone."""
    if rank is None:
        _require_whole(flat)
        return ShardOwners()
    known = Shardings()
    for module in flat.modules.values():
        known.learn(module)
    known.learn_optimizers(flat.unsplit_optimizers)
    shardings = [_sharding(known, flat, index) for index in range(len(flat.tensors))]

    by_replicas: dict[str, tuple[ReplicaGroup, list[int]]] = {}
    for index, sharding in enumerate(shardings):
        if sharding and index not in ties:
            by_replicas.setdefault(sharding.replicas.name, (sharding.replicas, []))[1].append(index)
    owners: dict[int, int] = {}
    for team, indices in by_replicas.values():
        turns = spread([flat.tensors[index].nbytes for index in indices], len(team.ranks))
        owners |= {index: team.ranks[turn] for index, turn in zip(indices, turns, strict=True)}

    absent = frozenset(index for index, owner in owners.items() if owner != rank[0])
    numbers = {sharding: n for n, sharding in enumerate(dict.fromkeys(filter(None, shardings)))}
    description = {
        "shardings": [[s.shape, s.scope.name, s.placements, *s.box] for s in numbers],
        "spread": [[numbers[s], owners[i]] if s and i in owners else None for i, s in enumerate(shardings)],
        "buffers": [i for i, tensor in enumerate(flat.tensors) if tensor.data_ptr() in known.buffers],
    }
    unproven = (i for i, s in enumerate(shardings) if not s or len(s.scope.ranks) < rank[1])
    compared = [index for index in unproven if index not in absent and index not in ties]
    groups = {name: indices for name, (team, indices) in by_replicas.items() if len(team.ranks) > 1}
    buffers = _dtensor_buffers(flat) if groups and flat.dtensors else frozenset()
    return ShardOwners(rank[0], absent, compared, description, _scopes(flat, shardings), groups, buffers)


def _dtensor_buffers(flat: FlatState) -> frozenset[int]:
    buffers = (buffer for module in flat.modules.values() for buffer in module.buffers())
    addresses = {local_of(buffer).data_ptr() for buffer in buffers if is_dtensor(buffer)} - {0}
    return frozenset(
        index
        for index, dtensor in flat.dtensors.items()
        if flat.tensors[index].data_ptr() in addresses or getattr(dtensor, "_is_buffer", False)  # nn.Buffer
    )


def _sharding(known: Shardings, flat: FlatState, index: int) -> Sharding | None:
    try:
        sharding = known.of(flat.dtensors.get(index, flat.tensors[index]))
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
    for index, dtensor in flat.dtensors.items():
        if dtensor.shape != flat.tensors[index].shape or any(p.is_partial() for p in dtensor.placements):
            raise Unsupported(
                f"{flat.paths[index]} is spread over several ranks, but this Checkpointer works alone; open "
                "it on every rank, after init_process_group"
            )


def _scopes(flat: FlatState, shardings: list[Sharding | None]) -> dict[str, list[int]]:
    members, tensors = {}, defaultdict(list)
    for path, tensor, sharding in zip(flat.paths, flat.tensors, shardings, strict=True):
        if sharding:
            members[sharding.scope.name] = len(sharding.scope.ranks)
            tensors[sharding.scope.name].append((path, tensor.dtype, sharding.shape, sharding.placements))
    return {name: [count, crc32c(ascii(tensors[name]).encode())] for name, count in members.items()}


class Replicas(NamedTuple):
    """One rank's copies of the tensors that all ranks of a replica group have, in the same order on all."""

    indices: Sequence[int]
    digests: list[int]
    paths: list[str | None]
    """None for a module's buffer, which may differ without any fault."""
