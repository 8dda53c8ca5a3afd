"""Lets one rank read each replicated tensor and broadcast it to the other ranks that need it.

Training waits during a restore, so this uses the training's own process groups and their fast links.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tierctl._native import crc32c
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.state.devices import gpu
from tierctl.engine.state.restore.requests import ReadRequest
from tierctl.engine.state.shards.boxes import split_evenly
from tierctl.engine.state.shards.spec import ReplicaGroup
from tierctl.errors import RankFailed

_BUCKET = 32 << 20
_POLL_SECONDS = 0.1

Proposal = dict[str, list[int]]
"""For each replica group of one rank: its size, and a digest of the tensors that the rank needs in it."""
Matching = dict[str, list[str]]
"""The groups that broadcast: none if it is empty, and else all "except" some. A large job has thousands."""


class _OtherRankFailed(Exception):
    """Ends this rank's broadcasts. The rank that failed reports the cause."""


class Broadcasts:
    """One rank's broadcasts. Ranks exchange their `proposal`, `accept` the matching groups, and `run`."""

    def __init__(self, requests: list[ReadRequest], ranks: RankGroup) -> None:
        self._ranks = ranks
        self._requests = requests
        self._by_group: dict[str, tuple[ReplicaGroup, list[ReadRequest]]] = {}
        if ranks.size == 1 or not dist.is_initialized():
            return
        everyone = ReplicaGroup(range(ranks.size), [dist.group.WORLD])
        for request in sorted(requests, key=lambda request: request.stored.number):
            replicas = request.sharding.replicas if request.sharding else everyone
            if request.stored.common and len(replicas.ranks) > 1:
                self._by_group.setdefault(replicas.name, (replicas, []))[1].append(request)

    def proposal(self) -> Proposal:
        return {
            name: [len(replicas.ranks), crc32c(ascii([*map(_identity, requests)]).encode())]
            for name, (replicas, requests) in self._by_group.items()
        }

    def accept(self, groups: Matching) -> list[ReadRequest]:
        """Limits the broadcasts to these groups. Returns the requests that this rank must read itself."""
        left_out = set(groups.get("except", self._by_group))
        self._by_group = {name: entry for name, entry in self._by_group.items() if name not in left_out}
        shares = ((replicas.ranks[position], share) for replicas, position, share in self._shares())
        others = {id(request) for rank, share in shares if rank != self._ranks.rank for request in share}
        return [request for request in self._requests if id(request) not in others]

    def run(self) -> None:
        """Sends the tensors that this rank has read, and receives the others."""
        if self._by_group:  # Otherwise a rank that read nothing would wait for its GPU without a timeout.
            gpu.accelerators.wait_until_idle(device for device in self._devices if device.type != "cpu")
        with suppress(_OtherRankFailed):
            for replicas, position, requests in self._shares():
                for bucket in _buckets([request.tensor for request in requests]):
                    self._send(replicas, position, bucket)

    @cached_property
    def _devices(self) -> list[torch.device]:
        return list(dict.fromkeys(request.tensor.device for request in self._requests))

    def _shares(self) -> Iterator[tuple[ReplicaGroup, int, list[ReadRequest]]]:
        """Yields a group, a position among its ranks, and the requests that the rank there reads.

        All ranks use the same order, since a rank that waits in one group blocks its other groups.
        """
        for replicas, requests in sorted(self._by_group.values(), key=lambda entry: entry[1][0].stored.name):
            positions = split_evenly([request.tensor.nbytes for request in requests], len(replicas.ranks))
            shares = defaultdict(list)
            for request, position in zip(requests, positions, strict=True):
                shares[position].append(request)
            yield from ((replicas, position, share) for position, share in shares.items())

    def _send(self, replicas: ReplicaGroup, position: int, tensors: list[Tensor]) -> None:
        """Broadcasts the tensors from the rank at `position`, along one axis of the mesh after another.

        Along each axis, a process group takes part only if one of its ranks already has the bytes.
        """
        mine = replicas.ranks.index(self._ranks.rank)
        sizes = [tensor.nbytes for tensor in tensors]
        device = _device_for(replicas.groups[0], tensors[0], self._devices)
        in_place = len(tensors) == 1 and tensors[0].is_contiguous() and tensors[0].device == device
        needs_buffer = not (in_place or mine == position)
        with torch.inference_mode():
            if needs_buffer:
                data = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
            else:
                pieces = [tensor.contiguous().reshape(-1).view(torch.uint8).to(device) for tensor in tensors]
                data = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            stride = len(replicas.ranks)
            for group in replicas.groups:
                outer, stride = stride, stride // group.size()
                if mine % stride == position % stride:
                    source = replicas.ranks[mine - mine % outer + position % outer]
                    self._wait(dist.broadcast(data, source, group, async_op=True), source)
            if needs_buffer:
                for tensor, piece in zip(tensors, data.split(sizes), strict=True):
                    aligned = piece.clone() if piece.storage_offset() % tensor.itemsize else piece
                    tensor.copy_(aligned.view(tensor.dtype).view(tensor.shape))

    def _wait(self, work: Any, source: int) -> None:
        """Waits for one broadcast, until it ends or times out, or another rank fails."""
        began = polled = time.monotonic()
        while not work.is_completed():
            if (now := time.monotonic()) - polled > _POLL_SECONDS:
                polled = now
                if self._ranks.is_failing():
                    raise _OtherRankFailed
                if now - began > self._ranks.timeout:
                    raise RankFailed(f"rank {source} did not send its tensors in {now - began:.0f} s")
            time.sleep(min(0.002, (now - began) / 10))
        work.wait()


def matching_groups(proposals: list[Proposal]) -> Matching:
    """Finds the groups whose ranks all need the same tensors. Other groups do not broadcast."""
    counts = Counter((name, size, digest) for each in proposals for name, (size, digest) in each.items())
    matching = {name for (name, size, _), count in counts.items() if count == size}
    return {"except": sorted({name for name, _, _ in counts} - matching)} if matching else {}


def _identity(request: ReadRequest) -> tuple[object, ...]:
    """Identifies what a request reads. A name is not enough: each pipeline stage has an "optim.state.0"."""
    stored = request.stored
    return stored[:3], stored.sharding or stored.part, request.box, request.tensor.device.type


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Groups small tensors into buckets that are sent together. A large tensor gets a bucket of its own."""
    bucket, used = list[Tensor](), 0
    for tensor in tensors:
        size = tensor.nbytes if tensor.nbytes <= _BUCKET // 8 else _BUCKET + 1
        if bucket and used + size > _BUCKET:
            yield bucket
            bucket, used = [], 0
        bucket.append(tensor)
        used += size
    yield bucket


def _device_for(group: Any, tensor: Tensor, devices: Sequence[torch.device]) -> torch.device:
    """Returns the device to broadcast from: the tensor's own if the backend supports it.

    NCCL cannot send from the host. `devices` lists the devices of the tensors being restored. The current
    device is the last resort: it is 0 on every rank until `set_device` is called, and NCCL rejects two ranks
    on one GPU.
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
