"""Copies each node's parts to other nodes, so that they survive the loss of that node."""

import socket
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tierctl.engine.distributed.heartbeat import heartbeat_timeout
from tierctl.engine.distributed.peers import PeerServer, peer_tiers
from tierctl.engine.distributed.rpc import Address, Client, Server
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Corrupt, Unreachable
from tierctl.policies.config.schema import Policy
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring

_PEER_TIMEOUT = 15.0
"""How long a mover whose ranks have exited waits for a peer's next request."""


class ReplicaPeer(NamedTuple):
    """The mover of another node, whose `parts` this node replicates."""

    client: Client
    tiers: Sequence[Tier]
    """That node's tiers in the order in which to read them: disks before memory."""
    parts: Sequence[int]

    @classmethod
    def connect(cls, policy: Policy, address: Address, parts: Sequence[int]) -> "ReplicaPeer":
        client = Client(address, heartbeat_timeout(policy.save.timeout))
        return cls(client, [*reversed(peer_tiers(policy, client).values())], parts)


def replicate(checkpoint: str, tier: Tier, peers: Sequence[ReplicaPeer], limiter: RateLimiter) -> int:
    """Adds the peers' parts to this node's share, and returns their size.

    The share stays sealed throughout. Its manifest is replaced once the new parts are there.
    """
    spare: list[int] = []
    added = 0
    with CopyWriter.of(tier, tier.manifest(checkpoint)) as writer:
        copy = writer.resume() or tier.manifest(checkpoint)
        for peer in peers if copy.spare is None else ():
            with Reader(copy.as_saved(), peer.tiers, purpose="move") as reader:
                try:
                    added += sum(writer.write_part(part, reader, limiter) for part in peer.parts)
                except Corrupt as error:  # Damage on the peer must not count as damage to this node's parts.
                    raise Unreachable(str(error)) from None
            spare += peer.parts
        if spare:
            stored = copy.footprint + added - writer.saved
            sizes = copy.in_components and {k: n + writer.stored[k] for k, n in copy.in_components.items()}
            fields = {"spare": tuple(spare), "stored_bytes": stored, "in_components": sizes}
            writer.seal(copy.model_copy(update=fields))
    for peer in peers:
        with ignoring(Unreachable, doing="telling a node that its parts are replicated"):
            peer.client.call("fetched", tier.name, checkpoint, node_name())
    return added


class ReplicaServer:
    """Serves this node's shares to the movers that keep replicas of them."""

    def __init__(self, run: Run, descriptor: int, secret: str, nodes: int) -> None:
        self._replicas = {tier.name: min(tier.replicas, nodes) - 1 for tier in run.policy.tiers}
        self._files = PeerServer(run)
        self._fetched = defaultdict[tuple[str, str], set[str]](set)
        """The nodes that have replicated each (tier, checkpoint)."""
        self._asked_at = time.monotonic()
        Server(socket.socket(fileno=descriptor), secret, {"read": self._read, "fetched": self._note_fetched})

    def expect_requests(self) -> None:
        """Restarts the timeout of `is_needed`."""
        self._asked_at = time.monotonic()

    def is_needed(self, newest: Mapping[str, str]) -> bool:
        """Whether a peer may still fetch the newest share of some tier."""
        lacking = (len(self._fetched[tier, id]) < self._replicas[tier] for tier, id in newest.items())
        return time.monotonic() - self._asked_at < _PEER_TIMEOUT and any(lacking)

    def _read(self, tier: str, name: str, offset: int, size: int) -> memoryview:
        self.expect_requests()
        return self._files.read(tier, name, offset, size)

    def _note_fetched(self, tier: str, checkpoint: str, node: str) -> None:
        self._fetched[tier, checkpoint].add(node)
