"""Starts each node's server, on the address by which the others can reach it and on no other."""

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
_SETTING = "TIERCTL_ADDRESS"


class Network:
    def __init__(self) -> None:
        self.clients: list[Client] = []
        """One for each node; none for a process that works alone."""
        self.movers: list[Address] = []
        self.for_mover: socket.socket | None = None
        """Where this node's mover is to answer, which can so lend its shares after the ranks have gone."""
        self._server: Server | None = None

    def open(self, ranks: StoreGroup, methods: Mapping[str, Callable[..., Any]]) -> None:
        """Every rank calls it."""
        is_spread, secret = ranks.collective(
            OPENING, _machine, lambda ids: [len({*ids}) > 1, secrets.token_hex(16)]
        )
        host = _choose_host(ranks) if is_spread else _LOOPBACK

        def serve() -> list[Any] | None:
            if not ranks.leads_node:
                return None
            try:
                self._server, self.for_mover = Server(listen(host), secret, methods), listen(host)
            except OSError as error:
                raise UsageError(f"cannot listen on {host}: {error}; set {_SETTING} to this node's") from None
            return [host, self._server.port, self.for_mover.getsockname()[1]]

        places = ranks.collective(OPENING, serve, lambda found: list(filter(None, found)))
        for name, (at, port, movers_port) in zip(ranks.node_names, places, strict=True):
            self.clients.append(Client(Address(name, at, port, secret), ranks.silence))
            self.movers.append(Address(name, at, movers_port, secret))

    def close(self) -> None:
        if self._server:
            self._server.close()
        if self.for_mover:
            self.for_mover.close()
        for client in self.clients:
            client.close()


def _machine() -> str:
    """Equal for processes that share a loopback interface."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def _choose_host(ranks: StoreGroup) -> str:
    """The one that leads to the job's master. On the master itself, that may be a loopback address."""
    own = os.environ.get(_SETTING) or _toward(os.environ.get("MASTER_ADDR") or socket.gethostname())
    another = ranks.collective(OPENING, lambda: own, lambda hosts: next(filter(None, hosts), None))
    if host := own or (another and _toward(another)):
        return str(host)
    raise UsageError(f"the address by which other nodes reach this one is not known; set {_SETTING} to it")


def _toward(host: str) -> str | None:
    """Connecting a datagram socket only asks the routing table; it sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, place in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(place)
                if not ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback:
                    return str(own)
    return None
