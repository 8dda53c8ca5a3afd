"""Starts an RPC server on each node. A server listens only on the address that the other nodes use."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tierctl.engine.distributed.group import PerNode
from tierctl.engine.distributed.large_values import FAN_OUT, LargeValueTree, parent_of
from tierctl.engine.distributed.rpc import Address, Client, Server, listen
from tierctl.engine.distributed.store_group import OPENING, StoreGroup
from tierctl.errors import UsageError
from tierctl.tiers.format.leases import node_name

_LOOPBACK = "127.0.0.1"
_VARIABLE = "TIERCTL_ADDRESS"
_REMEDY = f"set {_VARIABLE} to this node's address"

Endpoint = list[Any]
"""As JSON: a node's name and host, and the ports of its leader and its mover."""
_LEADER_PORT, _MOVER_PORT = 2, 3

T = TypeVar("T")


class _ByNode(dict[int, T]):
    """A value for each node, which is made on first use."""

    def __init__(self, make: Callable[[int], T]) -> None:
        self._make = make

    def __missing__(self, node: int) -> T:
        return self.setdefault(node, self._make(node))


class Network:
    """This node's RPC server, and the means to reach those of the other nodes.

    A rank is told only where its own node, its parent and node 0 listen. It fetches the other addresses when
    it first needs one, as in a restore from other nodes.
    """

    def __init__(self) -> None:
        self.secret = ""
        self.clients = _ByNode(lambda node: Client(self._address(node, _LEADER_PORT), self._silence))
        """The client for the server of each node's leader."""
        self.mover_addresses = _ByNode(lambda node: self._address(node, _MOVER_PORT))
        self.mover_listener: socket.socket | None = None
        """The socket that this node's mover inherits, so that it can serve shares after the ranks exit."""
        self._server: Server | None = None
        self._endpoints: dict[int, Endpoint] = {}
        self._all_endpoints: Callable[[], list[Endpoint]] = list
        self._silence = 0.0

    def open(self, ranks: StoreGroup, methods: Mapping[str, Callable[..., Any]]) -> None:
        """Serves `methods` on each node's leader, and exchanges the addresses. Every rank calls this."""
        spans_machines, self.secret = ranks.collective(
            OPENING, _machine_id, lambda ids: [len({*ids}) > 1, secrets.token_hex(16)]
        )
        host = _choose_host(ranks) if spans_machines else _LOOPBACK
        tree = LargeValueTree(ranks.store.namespace("large values"))
        if ranks.node_count > FAN_OUT:
            ranks.large_values = tree

        def serve() -> Endpoint | None:
            if not ranks.leads_node:
                return None
            try:
                self._server = Server(listen(host), self.secret, {**methods, **tree.methods})
                self.mover_listener = listen(host)
            except OSError as error:
                raise UsageError(f"cannot listen on {host}: {error}; {_REMEDY}") from None
            return [node_name(), host, self._server.port, self.mover_listener.getsockname()[1]]

        def divide(found: list[Endpoint | None]) -> PerNode:
            endpoints = list(filter(None, found))
            near = ({0, node, parent_of(node)} for node in range(len(endpoints)))
            parts = [[[node, endpoints[node]] for node in nodes] for nodes in near]
            return PerNode(ranks.large_values.offer("addresses", endpoints), parts)

        ticket, known = ranks.collective(OPENING, serve, divide)
        self._endpoints, self._silence = dict(known), ranks.silence
        self._all_endpoints = partial(ranks.large_values.fetch, ticket)
        if not ranks.is_first:
            tree.source = self.clients[parent_of(ranks.node) if ranks.leads_node else ranks.node]

    def close(self) -> None:
        for endpoint in (self._server, self.mover_listener, *self.clients.values()):
            if endpoint:
                endpoint.close()

    def _address(self, node: int, port: int) -> Address:
        if node not in self._endpoints:
            self._endpoints = dict(enumerate(self._all_endpoints()))
        endpoint = self._endpoints[node]
        return Address(endpoint[0], endpoint[1], endpoint[port], self.secret)


def _machine_id() -> str:
    """Returns text that is equal for processes that share a loopback interface."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def _choose_host(ranks: StoreGroup) -> str:
    """Returns the local address that routes to the job's master.

    On the master itself that may be a loopback address, so the master then uses its route to another node.
    """
    own = os.environ.get(_VARIABLE) or _route_to(os.environ.get("MASTER_ADDR") or socket.gethostname())
    another = ranks.collective(OPENING, lambda: own, lambda hosts: next(filter(None, hosts), None))
    if host := own or (another and _route_to(another)):
        return str(host)
    raise UsageError(f"the address by which other nodes reach this one is not known; {_REMEDY}")


def _route_to(host: str) -> str | None:
    """Returns the local address, other than loopback, from which `host` is reached.

    Connecting a datagram socket only consults the routing table, and sends nothing.
    """
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                if not ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback:
                    return str(own)
    return None
