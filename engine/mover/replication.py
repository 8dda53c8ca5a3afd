"""Keeps each node's parts on partner nodes too, so that they outlive it."""

import socket
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tierctl.engine.distributed.peers import PeerServer
from tierctl.engine.distributed.rpc import Client, Server
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Corrupt, Unreachable
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.tier import Tier

_PARTNER_TIMEOUT = 15.0
"""For how long a mover whose ranks have gone waits for a partner's next request."""


class ReplicaPeer(NamedTuple):
    client: Client
    tiers: Sequence[Tier]
    parts: Sequence[int]


def replicate(checkpoint: str, tier: Tier, partners: Sequence[ReplicaPeer], limiter: RateLimiter) -> Manifest:
    """The copy is sealed throughout, and its manifest is replaced once the further parts are there."""
    with CopyWriter(tier, checkpoint) as writer:
        copy = writer.resume() or tier.manifest(checkpoint)
        spare, added = list[int](), 0
        for _, tiers, parts in partners if copy.spare is None else ():
            with Reader(copy.as_saved(), tiers, purpose="move") as reader:
                try:
                    added += sum(writer.write_part(part, reader, limiter) for part in parts)
                except Corrupt as error:  # Which must not count against this node's own parts.
                    raise Unreachable(str(error)) from None
            spare += parts
        if spare:
            stored = copy.footprint + added - writer.saved
            writer.seal(copy := copy.model_copy(update={"spare": tuple(spare), "stored_bytes": stored}))
    for partner in partners:
        with suppress(Unreachable):
            partner.client.call("fetched", tier.name, checkpoint, node_name())
    return copy


class ReplicaServer:
    """Serves this node's shares to the movers that keep replicas of them."""

    def __init__(self, run: Run, descriptor: int, secret: str, nodes: int) -> None:
        self._run = run
        self._nodes = nodes
        self._lender = PeerServer(run)
        self._fetched = defaultdict[tuple[str, str], set[str]](set)
        self._asked_at = time.monotonic()
        Server(socket.socket(fileno=descriptor), secret, {"read": self._read, "fetched": self._note})

    def expect_requests(self) -> None:
        self._asked_at = time.monotonic()

    def is_needed(self, shares: Mapping[str, str]) -> bool:
        """Whether a partner may yet come for the newest share of some tier."""
        owed = (
            len(self._fetched[tier, id]) < min(self._run.policy.tier(tier).replicas, self._nodes) - 1
            for tier, id in shares.items()
        )
        return time.monotonic() - self._asked_at < _PARTNER_TIMEOUT and any(owed)

    def _read(self, tier: str, name: str, offset: int, size: int) -> memoryview:
        self.expect_requests()
        return self._lender.read(tier, name, offset, size)

    def _note(self, tier: str, checkpoint: str, node: str) -> None:
        self._fetched[tier, checkpoint].add(node)
