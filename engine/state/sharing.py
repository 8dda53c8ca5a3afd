"""What one rank's part shares with the others: which tensors it leaves to a replica, and how they all fit."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from tierctl._native import crc32c
from tierctl.engine.state.boxes import spread
from tierctl.engine.state.sharding import Sharding, Shardings, Team
from tierctl.engine.state.stages import name_optimizers
from tierctl.engine.state.tree import Flattened
from tierctl.errors import Unsupported


@dataclass
class Sharing:
    absent: frozenset[int] = frozenset()
    """The tensors that another rank stores."""
    compared: list[int] = field(default_factory=list)
    """Those that ranks outside their scope may have too. A digest shows later whether they were equal."""
    description: dict[str, Any] = field(default_factory=dict)
    """For the record. Each of `spread` is None, or a tensor's sharding and the part that stores it."""
    scopes: dict[str, list[int]] = field(default_factory=dict)


def share(flat: Flattened, ties: dict[int, int], rank: tuple[int, int] | None) -> Sharing:
    """`rank` is this one's number and the count of all; None for a process that saves alone."""
    if rank is None:
        _require_whole(flat)
        return Sharing()
    name_optimizers(flat)
    known = Shardings()
    for module in flat.modules.values():
        known.learn(module)
    known.learn_optimizers(flat.unsplit_optimizers)
    shardings = [_sharding(known, flat, index) for index in range(len(flat.tensors))]

    by_replicas: dict[str, tuple[Team, list[int]]] = {}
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
    return Sharing(absent, compared, description, _scopes(flat, shardings))


def _sharding(known: Shardings, flat: Flattened, index: int) -> Sharding | None:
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


def _require_whole(flat: Flattened) -> None:
    for index, dtensor in flat.dtensors.items():
        if dtensor.shape != flat.tensors[index].shape or any(p.is_partial() for p in dtensor.placements):
            raise Unsupported(
                f"{flat.paths[index]} is spread over several ranks, but this Checkpointer works alone; open "
                "it on every rank, after init_process_group"
            )


def _scopes(flat: Flattened, shardings: list[Sharding | None]) -> dict[str, list[int]]:
    members, tensors = {}, defaultdict(list)
    for path, tensor, sharding in zip(flat.paths, flat.tensors, shardings, strict=True):
        if sharding:
            members[sharding.scope.name] = len(sharding.scope.ranks)
            tensors[sharding.scope.name].append((path, tensor.dtype, sharding.shape, sharding.placements))
    return {name: [count, crc32c(ascii(tensors[name]).encode())] for name, count in members.items()}
