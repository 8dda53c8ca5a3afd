"""Counts the requests that reach MinIO for each small save with `keep: {last: 3}`."""

import http.client
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch

import tierctl
from benchmarks import minio
from benchmarks.harness import Bench, Report, Table, Target

_WARM_UPS, _SAVES = 6, 5
_LAYOUTS = {"memory + S3": ("host",), "memory + disk + S3": ("host", "disk"), "S3 alone": ()}


@contextmanager
def _counting(endpoint: str, requests: list[str]) -> Iterator[str]:
    """Yields the endpoint of a proxy, which adds the method of each request to `requests`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self) -> None:
            requests.append(self.command)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            with closing(http.client.HTTPConnection(endpoint.removeprefix("http://"))) as server:
                server.request(self.command, self.path, body, headers)
                reply = server.getresponse()
                body = reply.read()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            if reply.getheader("content-length") is None:
                self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def _per_save(policy: dict[str, Any], requests: list[str]) -> float:
    """Each save is followed by `wait`, which lists the tiers once more."""
    frozen = torch.nn.Linear(1024, 1024).requires_grad_(False)
    model = torch.nn.Sequential(frozen, trained := torch.nn.Linear(4, 4))
    counts = []
    with tierctl.Checkpointer(policy) as ckpt:
        for step in range(1, _WARM_UPS + _SAVES + 1):
            trained.weight.data += 1
            ckpt.save(step, {"model": model, "moments": torch.rand(100)})
            ckpt.wait()
            counts.append(len(requests))
    return (counts[-1] - counts[_WARM_UPS - 1]) / _SAVES


def run(bench: Bench) -> Report:
    requests: list[str] = []
    rows, targets = [], []
    with minio.serving(bench.disk / "minio") as server, _counting(server, requests) as endpoint:
        s3 = {"name": "s3", "driver": "s3", "path": f"s3://{minio.BUCKET}/ckpt", "endpoint_url": endpoint}
        s3_keeping = s3 | {"keep": {"last": 3}}

        def count(higher: tuple[str, ...], *, incremental: bool = False, **settings: Any) -> float:
            policy = bench.policy(f"run-{len(requests)}")
            tiers = [*(tier for tier in policy["tiers"] if tier["name"] in higher), s3_keeping | settings]
            return _per_save(policy | {"tiers": tiers, "save": {"incremental": incremental}}, requests)

        for name, higher in _LAYOUTS.items():
            plain, incremental = count(higher), count(higher, incremental=True)
            weights = count(higher, keep_weights={"last": 5})
            rows.append([name, *(f"{figure:.1f}" for figure in (plain, incremental, weights))])
            targets.append(Target(f"requests for a small save, {name}", plain, 20, ""))
    return Report(Table(["requests for each save", "plain", "incremental", "keep_weights"], rows), targets)
