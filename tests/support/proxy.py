"""A proxy on loopback, in front of the test's S3 server, that lets a test see and spoil requests."""

import http.client
import threading
from contextlib import closing
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Exchange:
    method: str
    path: str
    headers: dict
    body: bytes
    refusal: tuple | None = None
    """The status and error code to answer with, in the server's place."""
    cut_after: int | None = None
    """How many bytes of the reply get through."""
    hidden_header: str | None = None


class Proxy(ThreadingHTTPServer):
    """`meddle` is called with each Exchange, on that request's own thread, and may change it."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.meddle = lambda exchange: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        headers = {name.lower(): value for name, value in self.headers.items() if name != "Expect"}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        self.server.meddle(exchange := Exchange(self.command, self.path, headers, body))
        if exchange.refusal:
            status, code = exchange.refusal
            reply_headers, reply = [], f"<Error><Code>{code}</Code></Error>".encode()
        else:
            with closing(http.client.HTTPConnection(self.server.target)) as connection:
                connection.request(self.command, self.path, exchange.body, headers)
                response = connection.getresponse()
                status, reply_headers, reply = response.status, response.getheaders(), response.read()
        self.send_response_only(status)
        for name, value in reply_headers:
            if name.lower() not in (
                "content-length",
                "transfer-encoding",
                "connection",
                exchange.hidden_header,
            ):
                self.send_header(name, value)
        self.send_header("Content-Length", len(reply))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(reply[: exchange.cut_after])

    do_GET = do_PUT = do_POST = do_DELETE = relay
