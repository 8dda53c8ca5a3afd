"""Copies each node's parts to other nodes, so that they survive the loss of that node."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tierctl.engine.distributed.heartbeat import heartbeat_timeout
from tierctl.engine.distributed.peers import PeerServer, peer_tiers
from tierctl.engine.distributed.rpc import Address, Client, Server
from tierctl.engine.memory.pool import Pool
from tierctl.engine.mover.protocol import MoverRequest, MoverSetup, RebuildOrder
from tierctl.engine.storage.copy_check import size_of
from tierctl.engine.storage.copy_writer import CopyWriter
from tierctl.engine.storage.read_errors import combined_error
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter
from tierctl.errors import Corrupt, Error, Full, Unreachable
from tierctl.policies.planning.actions import Rebuild, Replicate
from tierctl.policies.planning.context import ClusterState
from tierctl.policies.planning.room import no_room, room_in
from tierctl.tiers import layout
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Listing
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring

_PEER_TIMEOUT = 15.0
"""How long a mover whose ranks have exited waits for a peer's next request."""


def room_for_parts(run: Run, tier: str, listing: Listing) -> float:
    """The bytes that a tier can still take. In memory, the pool's free slots take up room too."""
    settings = run.policy.tier(tier)
    return Pool(run.tiers[tier], settings).room(0) if settings.is_memory else room_in(settings, listing)


class Replicator:
    """Fetches other nodes' parts into this node's shares."""

    def __init__(self, run: Run, setup: MoverSetup) -> None:
        self._run = run
        self._peers = setup.peers
        self._clients: dict[Address, Client] = {}
        self._orders: dict[tuple[str, str], RebuildOrder] = {}
        self._rebuilt: list[RebuildOrder] = []

    def cluster_state(self, request: MoverRequest) -> ClusterState:
        """What the planner must know of the other nodes. A job that is closing rebuilds nothing more."""
        peer_parts = {tier: [n for peer in peers for n in peer.parts] for tier, peers in self._peers.items()}
        orders = [each for each in request.rebuilds or () if not (request.final or each in self._rebuilt)]
        self._orders |= {(order.tier, order.checkpoint): order for order in orders}
        rebuilds = [Rebuild(order.checkpoint, order.tier, tuple(order.parts)) for order in orders]
        return ClusterState(
            request.generation, request.whole, frozenset(request.broken), peer_parts, rebuilds
        )

    def perform(self, action: Replicate, limiter: RateLimiter) -> int:
        """Adds the action's parts to this node's share, and returns their size.

        A share stays sealed throughout. Its manifest is replaced once the new parts are there.
        """
        tier = self._run.tiers[action.tier]
        if not isinstance(action, Rebuild):
            return self._replicate(action.subject, tier, limiter)
        order = self._orders[action.tier, action.subject]
        added = self._rebuild(order, tier, limiter)
        self._rebuilt.append(order)
        return added

    def _replicate(self, id: str, tier: Tier, limiter: RateLimiter) -> int:
        peers, sizes = self._peers[tier.name], dict[int, int]()
        with CopyWriter.of(tier, tier.manifest(id)) as writer:
            copy = writer.resume() or tier.manifest(id)
            for peer in peers if copy.spare is None else ():
                with _reading(copy.as_saved(), self._tiers_at(peer.address)) as reader:
                    sizes |= {part: writer.write_part(part, reader, limiter) for part in peer.parts}
            if sizes:
                writer.seal(_with_parts(copy, writer, sizes))
        for peer in peers:
            with ignoring(Unreachable, doing="telling a node that its parts are replicated"):
                self._client(peer.address).call("fetched", tier.name, id, node_name())
        return sum(sizes.values())

    def _rebuild(self, order: RebuildOrder, tier: Tier, limiter: RateLimiter) -> int:
        shared = [other for other in self._run.tiers.values() if not other.driver.per_node]
        nodes = [(self._tiers_at(source.address), source.parts) for source in order.sources]
        sources = [*(each for tiers, _ in nodes for each in tiers), *shared]

        def route(part: int) -> list[Tier]:
            return [*(each for tiers, parts in nodes if part in parts for each in tiers), *shared]

        checkpoint = _first_manifest(order.checkpoint, sources)
        with CopyWriter.of(tier, checkpoint) as writer, _reading(checkpoint, sources, route) as reader:
            copy = writer.resume()
            lacking = [part for part in order.parts if not (copy and part in copy.parts_here)]
            needed = sum(size_of(each, checkpoint) for n in lacking for each in writer.items_of(n, reader))
            if needed > (room := max(0, room_for_parts(self._run, tier.name, self._run.listing(tier.name)))):
                raise Full(no_room(self._run.policy.tier(tier.name), checkpoint.step, needed, room))
            sizes = {part: writer.write_part(part, reader, limiter) for part in lacking}
            for name in order.marks:
                _copy_mark(name, sources, tier)
            if copy is None:
                empty = checkpoint.limited_to((), 0)
                copy = writer.files.manifest(empty, 0, dict.fromkeys(layout.SECTIONS, 0))
            writer.seal(_with_parts(copy, writer, sizes, order.held))
        return sum(sizes.values())

    def _client(self, address: Address) -> Client:
        client = Client(address, heartbeat_timeout(self._run.policy.save.timeout))
        return self._clients.setdefault(address, client)

    def _tiers_at(self, address: Address) -> list[Tier]:
        """Another node's tiers in the order in which to read them: disks before memory."""
        return [*reversed(peer_tiers(self._run.policy, self._client(address)).values())]


@contextmanager
def _reading(
    checkpoint: Manifest, tiers: list[Tier], route: Callable[[int], list[Tier]] | None = None
) -> Iterator[Reader]:
    """Opens a reader on other nodes. Damage there must not count as damage to this node's parts."""
    try:
        with Reader(checkpoint, tiers, purpose="move", route=route) as reader:
            yield reader
    except Corrupt as error:
        raise Unreachable(str(error)) from None


def _with_parts(
    copy: Manifest, writer: CopyWriter, sizes: Mapping[int, int], held: Sequence[int] = ()
) -> Manifest:
    """The manifest of a share to which `writer` has added parts. Those in `held` become the node's own."""
    own = [part for part in sizes if part in held]
    stored = writer.stored
    fields = {
        "held": (*(copy.held or ()), *own),
        "held_bytes": (copy.held_bytes or 0) + sum(sizes[part] for part in own),
        "spare": (*(copy.spare or ()), *(part for part in sizes if part not in own)) or None,
        "stored_bytes": copy.footprint + sum(sizes.values()) - writer.saved,
        "in_components": copy.in_components and {k: n + stored[k] for k, n in copy.in_components.items()},
    }
    return copy.model_copy(update=fields)


def _first_manifest(id: str, tiers: Sequence[Tier]) -> Manifest:
    failures = []
    for tier in tiers:
        try:
            return tier.manifest(id).as_saved()
        except Error as error:
            failures.append(error)
    raise combined_error(layout.parse_id(id)[0], failures)


def _copy_mark(name: str, sources: Sequence[Tier], to: Tier) -> None:
    """Copies a mark from the first source that has it. One that none has protects nothing there either."""
    for source in sources:
        with ignoring(Error, doing=f"reading the mark {name}"):
            mark = source.mark(name)
            break
    else:
        return
    to.add_missing_marks([mark])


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
