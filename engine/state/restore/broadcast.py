"""Has each tensor that several ranks want read by one of them, and sent to the others.

A restore is in the foreground, so this uses the training's own groups, and their fast links.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tierctl._native import crc32c
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.restore.targets import ReadRequest
from tierctl.engine.state.shards.boxes import spread
from tierctl.engine.state.shards.spec import ReplicaGroup
from tierctl.errors import RankFailed

_BUCKET = 32 << 20
_BETWEEN_LOOKS = 0.1


class _GivenUp(Exception):
    """Another rank has failed, and it is for that one to say why."""


class Broadcasts:
    def __init__(self, wants: Sequence[ReadRequest], ranks: RankGroup) -> None:
        self._ranks = ranks
        self._wants = wants
        self._lists: dict[str, tuple[ReplicaGroup, list[ReadRequest]]] = {}
        everyone = (
            ReplicaGroup(range(ranks.size), [dist.group.WORLD])
            if ranks.size > 1 and dist.is_initialized()
            else None
        )
        for want in sorted(wants, key=lambda want: want.stored.number) if everyone else ():
            team = want.sharding.replicas if want.sharding else everyone
            if want.stored.common and team and len(team.ranks) > 1:
                self._lists.setdefault(team.name, (team, []))[1].append(want)

    def proposal(self) -> dict[str, list[int]]:
        """For each team, its size and a digest of what this rank wants with it."""
        return {
            name: [len(team.ranks), crc32c(ascii([*map(_identity, wants)]).encode())]
            for name, (team, wants) in self._lists.items()
        }

    def accept(self, agreed: Collection[str]) -> list[ReadRequest]:
        """Returns what this rank is to read itself."""
        self._lists = {name: entry for name, entry in self._lists.items() if name in agreed}
        shares = ((team.ranks[turn], wants) for team, turn, wants in self._shares())
        others = {id(want) for rank, wants in shares if rank != self._ranks.rank for want in wants}
        return [want for want in self._wants if id(want) not in others]

    def run(self) -> None:
        if self._lists:  # A rank that read nothing itself would wait for its GPU without a timeout.
            gpu.accelerators.wait_until_idle(device for device in self._devices if device.type != "cpu")
        try:
            for team, turn, wants in self._shares():
                for bucket in _buckets([want.tensor for want in wants]):
                    self._send(team, turn, bucket)
        except _GivenUp:
            pass

    @cached_property
    def _devices(self) -> list[torch.device]:
        return list(dict.fromkeys(want.tensor.device for want in self._wants))

    def _shares(self) -> Iterator[tuple[ReplicaGroup, int, list[ReadRequest]]]:
        """In an order that all ranks keep, since one that waits in a group holds up its other groups."""
        for team, wants in sorted(self._lists.values(), key=lambda entry: entry[1][0].stored.name):
            by_turn = defaultdict(list)
            for want, turn in zip(
                wants, spread([w.tensor.nbytes for w in wants], len(team.ranks)), strict=True
            ):
                by_turn[turn].append(want)
            yield from ((team, turn, share) for turn, share in by_turn.items())

    def _send(self, team: ReplicaGroup, turn: int, tensors: list[Tensor]) -> None:
        """Along one group after the other, each time among those that have a rank with the bytes."""
        mine, after = team.ranks.index(self._ranks.rank), len(team.ranks)
        device = _device_for(team.groups[0], tensors[0], self._devices)
        in_place = len(tensors) == 1 and tensors[0].is_contiguous() and tensors[0].device == device
        with torch.inference_mode():
            if in_place or mine == turn:
                pieces = [tensor.contiguous().reshape(-1).view(torch.uint8).to(device) for tensor in tensors]
                data = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            else:
                data = torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device=device)
            for group in team.groups:
                before, after = after, after // group.size()
                if mine % after == turn % after:
                    source = team.ranks[mine - mine % before + turn % before]
                    self._finish(dist.broadcast(data, source, group, async_op=True), source)
            if not (in_place or mine == turn):
                for tensor, piece in zip(
                    tensors, data.split([tensor.nbytes for tensor in tensors]), strict=True
                ):
                    aligned = piece.clone() if piece.storage_offset() % tensor.itemsize else piece
                    tensor.copy_(aligned.view(tensor.dtype).view(tensor.shape))

    def _finish(self, work: Any, source: int) -> None:
        began = looked = time.monotonic()
        while not work.is_completed():
            if (now := time.monotonic()) - looked > _BETWEEN_LOOKS:
                looked = now
                if self._ranks.is_failing():
                    raise _GivenUp
                if now - began > self._ranks.timeout:
                    raise RankFailed(
                        f"the tensors that rank {source} has read did not come in {now - began:.0f} s"
                    )
            time.sleep(min(0.002, (now - began) / 10))
        work.wait()


def agreed_teams(proposals: list[dict[str, list[int]]]) -> list[str]:
    """Those whose ranks all want the same. In the others, each reads for itself."""
    counts: dict[tuple[str, int, int], int] = defaultdict(int)
    for proposal in proposals:
        for name, (size, digest) in proposal.items():
            counts[name, size, digest] += 1
    return [name for (name, size, _), count in counts.items() if count == size]


def _identity(want: ReadRequest) -> tuple[object, ...]:
    """A name alone is not enough: each stage of a pipeline has an "optim.state.0" of its own."""
    stored = want.stored
    return stored[:3], stored.sharding or stored.part, want.box, want.tensor.device.type


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, room = list[Tensor](), math.inf
    for tensor in tensors:
        if bucket and (tensor.nbytes > room or tensor.nbytes > _BUCKET // 8):
            yield bucket
            bucket = []
        room = (room if bucket else _BUCKET) - tensor.nbytes if tensor.nbytes <= _BUCKET // 8 else -1
        bucket.append(tensor)
    yield bucket


def _device_for(group: Any, tensor: Tensor, devices: Sequence[torch.device]) -> torch.device:
    """The tensor's own if the backend can send from there. NCCL cannot from the host.

    `devices` are those of the tensors being restored. The current device is the last resort: it is 0 on
    every rank until `set_device` is called, and NCCL refuses two ranks on one GPU.
    """
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if tensor.device.type in kinds:
        return tensor.device
    if kinds[0] == "cpu":
        return torch.device("cpu")
    candidates: list[torch.device | None] = [getattr(group, "bound_device_id", None), *devices]
    if known := next((device for device in candidates if device and device.type == kinds[0]), None):
        return known
    module = torch.get_device_module(kinds[0])
    return torch.device(kinds[0], (gpu.indices_in_use(module) or [module.current_device()])[0])
