"""Starts an RPC server on each node. A server listens only on the address that the other nodes use."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tierctl.engine.distributed.rpc import Address, Client, Server, listen
from tierctl.engine.distributed.store_group import OPENING, StoreGroup
from tierctl.errors import UsageError

_LOOPBACK = "127.0.0.1"
_VARIABLE = "TIERCTL_ADDRESS"
_REMEDY = f"set {_VARIABLE} to this node's address"


class Network:
    """This node's RPC server, and a client for the server of every node."""

    def __init__(self) -> None:
        self.clients: list[Client] = []
        """One for each node. The list is empty in a single process."""
        self.mover_addresses: list[Address] = []
        self.mover_listener: socket.socket | None = None
        """The socket that this node's mover inherits, so that it can serve shares after the ranks exit."""
        self._server: Server | None = None

    def open(self, ranks: StoreGroup, methods: Mapping[str, Callable[..., Any]]) -> None:
        """Serves `methods` on each node's leader, and exchanges the addresses. Every rank calls this."""
        spans_machines, secret = ranks.collective(
            OPENING, _machine_id, lambda ids: [len({*ids}) > 1, secrets.token_hex(16)]
        )
        host = _choose_host(ranks) if spans_machines else _LOOPBACK

        def serve() -> list[Any] | None:
            if not ranks.leads_node:
                return None
            try:
                self._server = Server(listen(host), secret, methods)
                self.mover_listener = listen(host)
            except OSError as error:
                raise UsageError(f"cannot listen on {host}: {error}; {_REMEDY}") from None
            return [host, self._server.port, self.mover_listener.getsockname()[1]]

        endpoints = ranks.collective(OPENING, serve, lambda found: list(filter(None, found)))
        for name, (node_host, port, mover_port) in zip(ranks.node_names, endpoints, strict=True):
            self.clients.append(Client(Address(name, node_host, port, secret), ranks.silence))
            self.mover_addresses.append(Address(name, node_host, mover_port, secret))

    def close(self) -> None:
        for endpoint in (self._server, self.mover_listener, *self.clients):
            if endpoint:
                endpoint.close()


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
