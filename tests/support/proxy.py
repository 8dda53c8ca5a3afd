"""A proxy on loopback, in front of the test's S3 server, that lets a test see and alter requests."""

import base64
import hashlib
import http.client
import itertools
import math
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tierctl.tiers.blocks import Block

CRC32C, MD5 = "x-amz-checksum-crc32c", "content-md5"


@dataclass
class Exchange:
    """One request, and what the proxy will do with it."""

    method: str
    path: str
    headers: dict
    body: bytes = field(repr=False)
    refusal: tuple | None = None
    """The status, error code and perhaps message to answer with instead of asking the server."""
    answer: tuple | None = None
    """The status, headers and body to answer with instead of asking the server."""
    cut_after: int | None = None
    """How many bytes of the reply get through."""
    hidden_header: str | None = None
    added_headers: dict = field(default_factory=dict)
    leading_spaces: Iterable = ()
    """One space is sent ahead of the body for each item, as a store does while it is still working."""
    afterwards: Callable = lambda: None
    """Called once the server has answered, before the client learns of it."""

    @property
    def is_completion(self):
        return self.method == "POST" and "uploadId=" in self.path

    def puts(self, text):
        return self.method == "PUT" and text in self.path

    def compare(self, *checksums):
        """Refuses a body that does not match these checksums, as a real store does and moto does not."""
        digests = {
            CRC32C: lambda: Block.of(self.body).crc32c.to_bytes(4, "big"),
            MD5: lambda: hashlib.md5(self.body, usedforsecurity=False).digest(),
        }
        for name in set(checksums) & set(self.headers) if self.method == "PUT" else ():
            if base64.b64decode(self.headers[name]) != digests[name]():
                self.refusal = (400, "BadDigest")


def override_exchanges(matches=lambda exchange: True, times=math.inf, **changes):
    """Returns a handler for `on_request` that sets these fields of the first `times` matching exchanges."""
    seen = itertools.count()

    def on_request(exchange):
        if matches(exchange) and next(seen) < times:
            vars(exchange).update(changes)

    return on_request


class Proxy(ThreadingHTTPServer):
    """Relays requests to the server at `target`.

    `on_request` is called with each Exchange, on that request's thread, and may change it. `resets` is called
    before the body has arrived; if it returns true, the connection is reset halfway through the body. `seen`
    has the exchanges so far, with only the start of each body.
    """

    request_queue_size = 64

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.on_request = lambda exchange: None
        self.resets = lambda exchange: False
        self.seen = []
        self._closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self._closing.set()
        self.shutdown()
        self.server_close()

    def never_answer(self, exchange):
        """A handler for `on_request`: the request is never answered, and never reaches the server."""
        self._closing.wait()
        exchange.refusal = (403, "AccessDenied")

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # Clients hang up and get killed.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        headers = {name.lower(): value for name, value in self.headers.items() if name != "Expect"}
        exchange, length = Exchange(self.command, self.path, headers, b""), headers.get("content-length", 0)
        self.close_connection = True
        if self.server.resets(exchange):
            self.rfile.read(int(length) // 2)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            return
        exchange.body = self.rfile.read(int(length))
        if len(exchange.body) == int(length):
            self.server.on_request(exchange)
            self.server.seen.append(replace(exchange, body=exchange.body[:4096]))
            self._reply(exchange, *self._answer(exchange))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _answer(self, exchange):
        if exchange.refusal:
            status, code, message = (*exchange.refusal, "")[:3]
            return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        if exchange.answer:
            return exchange.answer
        with closing(http.client.HTTPConnection(self.server.target)) as connection:
            connection.request(self.command, exchange.path, exchange.body, exchange.headers)
            response = connection.getresponse()
            answer = response.status, dict(response.getheaders()), response.read()
        exchange.afterwards()
        return answer

    def _reply(self, exchange, status, headers, body):
        headers = {name.lower(): value for name, value in headers.items()} | exchange.added_headers
        if self.command != "HEAD":
            headers["content-length"] = len(body)
        hidden = {
            "transfer-encoding",
            exchange.hidden_header,
            "content-length" if exchange.leading_spaces else None,
        }
        self.send_response_only(status)
        for name, value in (headers | {"connection": "close"}).items():
            if name not in hidden:
                self.send_header(name, value)
        self.end_headers()
        for _ in exchange.leading_spaces:
            self.wfile.write(b" ")
        if self.command != "HEAD":
            self.wfile.write(body[: exchange.cut_after])
