"""Starts each node's server, on the address by which the others can reach it and on no other."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tierctl.engine.ranks.many import OPENING, ManyRanks
from tierctl.engine.ranks.wire import Address, Client, Server
from tierctl.errors import UsageError

_LOOPBACK = "127.0.0.1"
_SETTING = "TIERCTL_ADDRESS"


class Network:
    def __init__(self) -> None:
        self.clients: list[Client] = []
        """One for each node; none for a process that works alone."""
        self._server: Server | None = None

    def open(self, ranks: ManyRanks, methods: Mapping[str, Callable[..., Any]]) -> None:
        """Every rank calls it."""
        is_spread, secret = ranks.agree(
            OPENING, _machine, lambda ids: [len({*ids}) > 1, secrets.token_hex(16)]
        )
        host = _choose_host(ranks) if is_spread else _LOOPBACK

        def listen() -> list[Any] | None:
            if not ranks.leads_node:
                return None
            try:
                self._server = Server(host, secret, methods)
            except OSError as error:
                raise UsageError(f"cannot listen on {host}: {error}; set {_SETTING} to this node's") from None
            return [host, self._server.port]

        places = ranks.agree(OPENING, listen, lambda found: list(filter(None, found)))
        named = zip(ranks.node_names, places, strict=True)
        self.clients = [Client(Address(name, at, port, secret), ranks.silence) for name, (at, port) in named]

    def close(self) -> None:
        if self._server:
            self._server.close()
        for client in self.clients:
            client.close()


def _machine() -> str:
    """Equal for processes that share a loopback interface."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def _choose_host(ranks: ManyRanks) -> str:
    """The one that leads to the job's master. On the master itself, that may be a loopback address."""
    own = os.environ.get(_SETTING) or _toward(os.environ.get("MASTER_ADDR") or socket.gethostname())
    another = ranks.agree(OPENING, lambda: own, lambda hosts: next(filter(None, hosts), None))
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
