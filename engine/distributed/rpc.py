"""RPC between the nodes of a job, over TCP.

A connection starts with the job's secret. Each request and each reply is one line of JSON, and raw bytes
may follow a reply. While a call runs, the server sends empty lines to show that it is alive.
"""

import hmac
import json
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tierctl.engine.distributed.errors import as_error, as_failure
from tierctl.errors import Unreachable
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import spawn

_MAX_LINE_BYTES = 1 << 20
_KEEPALIVE_INTERVAL = 0.5


class Address(NamedTuple):
    """Where a server listens, and how to authenticate to it."""

    node: str
    host: str
    port: int
    secret: str
    """Only the job's ranks and movers know it. Never log it."""


def listen(host: str) -> socket.socket:
    """Opens a listening socket on a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=1024)


class Server(socketserver.ThreadingTCPServer):
    """Serves methods that return JSON or a memoryview. A method may be slow, but needs its own timeout."""

    daemon_threads = True
    block_on_close = False

    def __init__(
        self, listener: socket.socket, secret: str, methods: Mapping[str, Callable[..., Any]]
    ) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.secret = secret.encode()
        self.methods = methods
        self.is_open = True
        self.port: int = self.socket.getsockname()[1]
        threading.Thread(target=self._accept, name="tierctl-server", daemon=True).start()

    def close(self) -> None:
        self.is_open = False
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # This also closes it in forked children.
        self.server_close()

    def _accept(self) -> None:
        while self.is_open:
            try:
                self.process_request(*self.get_request())
            except (OSError, RuntimeError):  # Closed, or out of descriptors or threads for now.
                time.sleep(0.05)


class _Handler(socketserver.StreamRequestHandler):
    """Answers the requests of one connection."""

    server: Server
    timeout = 600
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with ignoring(OSError, ValueError, doing="answering another node"):
            if not hmac.compare_digest(self.rfile.readline(100).strip(), self.server.secret):
                return
            while (line := self.rfile.readline(_MAX_LINE_BYTES)) and self.server.is_open:
                self._answer(*json.loads(line))

    def _answer(self, method: str, arguments: list[Any]) -> None:
        call = spawn(partial(self.server.methods[method], *arguments))
        while not wait([call], _KEEPALIVE_INTERVAL).done:
            self.wfile.write(b"\n")
        error = call.exception()
        result = None if error else call.result()
        if isinstance(result, memoryview):
            self.wfile.write(b'{"bytes":%d}\n' % len(result))
            self.wfile.write(result)
        else:
            reply = {"failure": as_failure(error)} if error else {"result": result}
            self.wfile.write(json.dumps(reply).encode() + b"\n")


class Client:
    """Calls one server, from any thread. Raises Unreachable if the server is silent for `silence` seconds."""

    def __init__(self, address: Address, silence: float) -> None:
        self.address = address
        self._silence = silence
        self._idle: list[socket.socket] = []

    def call(self, method: str, *arguments: Any, into: memoryview | None = None) -> Any:
        """Returns the method's result. Bytes are read `into` the buffer, and their count is returned."""
        request = json.dumps([method, arguments]).encode() + b"\n"
        try:
            reply = self._try_idle(request, into) or self._exchange(self._connect(), request, into)
        except OSError as error:
            raise Unreachable(f"the node {self.address.node} does not answer: {error}") from None
        if "failure" in reply:
            raise as_error(reply["failure"])
        return reply.get("bytes", reply.get("result"))

    def close(self) -> None:
        """Closes the idle connections. The client can still be used."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _try_idle(self, request: bytes, into: memoryview | None) -> dict[str, Any] | None:
        """Sends the request on an idle connection. Returns None if there is none, or the server closed it."""
        with suppress(IndexError), ignoring(ConnectionError, doing=f"calling the node {self.address.node}"):
            return self._exchange(self._idle.pop(), request, into)
        return None

    def _connect(self) -> socket.socket:
        connection = socket.create_connection((self.address.host, self.address.port), self._silence)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(self.address.secret.encode() + b"\n")
        return connection

    def _exchange(self, connection: socket.socket, request: bytes, into: memoryview | None) -> dict[str, Any]:
        try:
            connection.sendall(request)
            with connection.makefile("rb") as replies:
                while (line := replies.readline(_MAX_LINE_BYTES)) == b"\n":
                    pass
                if not line.endswith(b"\n"):
                    raise ConnectionError("it closed the connection")
                reply: dict[str, Any] = json.loads(line)
                if into is not None and (size := reply.get("bytes")) and replies.readinto(into[:size]) < size:
                    raise ConnectionError("its reply was truncated")
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return reply
