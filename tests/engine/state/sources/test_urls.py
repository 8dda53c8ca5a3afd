"""Sources at URLs."""

import logging
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tierctl
from support.ftp import PASSWORD, FtpServer
from support.s3 import bucket_of
from support.sources import fresh_state, save_dcp, save_index, save_torch, start_from, trained_state
from support.training import assert_same

SIGNATURE = "?X-Signature=very/secret"


def write_all(folder):
    """Writes the same weights in each format, beside a large tensor. Returns them and the sources' names."""
    weights, unused = trained_state()["model"].state_dict(), torch.ones(1 << 20)
    save_dcp({"model": weights, "unused": unused}, folder / "sharded.ckpt")
    save_torch({"model": weights, "unused": unused}, folder / "a.pt")
    save_file(weights, folder / "a.safetensors")
    save_index(weights, folder / "index")
    return weights, ["sharded.ckpt", "a.pt", "a.safetensors", "index/", "index/model.safetensors.index.json"]


def assert_all_load(site, url_of, weights, names):
    for name in names:
        start_from(site, url_of(name), state := fresh_state("model"))
        assert_same(state["model"].state_dict(), weights)
    with pytest.raises(tierctl.NotFound, match=r"typo\.pt does not exist"):
        start_from(site, url_of("typo.pt"), state)


@pytest.mark.s3
@pytest.mark.slow
def test_every_format_is_read_from_s3(site, s3, monkeypatch):
    (folder := site.folder / "old").mkdir()
    written, bucket = write_all(folder), bucket_of(s3.tier())
    for path in filter(Path.is_file, folder.rglob("*")):
        s3.client.upload_file(path, bucket, str(path.relative_to(folder)))
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    assert_all_load(site, lambda name: f"s3://{bucket}/{name}", *written)


@pytest.mark.slow
def test_every_format_is_read_over_ftp_and_no_password_is_kept(site, caplog):
    caplog.set_level(logging.DEBUG, "tierctl")
    server = FtpServer(site.folder)
    try:
        assert_all_load(site, server.url, *write_all(server.root))
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            restored = ckpt.restore(state := fresh_state("model"), source=server.url("a.pt"))
            ckpt.save(1, state)
    finally:
        server.stop()
    assert restored.run == site.json("show")["source"] == server.url("a.pt", password=None)
    stored = b"".join(path.read_bytes() for path in site.root("lustre").rglob("*") if path.is_file())
    assert PASSWORD.encode() not in stored and PASSWORD not in caplog.text


@pytest.fixture
def web(site):
    """A web server for `site.folder` that needs a signature, and lists in `sent` the size of each range."""

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=site.folder)

        def do_GET(self):
            path = Path(self.translate_path(self.path))
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if path.is_file() and not self.path.endswith(SIGNATURE):
                return self.send_error(403)
            if not (wanted and path.is_file()):
                return super().do_GET()
            data = path.read_bytes()[int(wanted[1]) : int(wanted[2]) + 1]
            server.sent.append(len(data))
            self.send_response(206)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sent, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_signed_address_is_read_in_ranges_and_its_signature_is_not_shown(site, web, caplog):
    caplog.set_level(logging.DEBUG, "tierctl")
    weights, _ = write_all(site.folder)
    names = ["sharded.ckpt/.metadata", "a.pt", "a.safetensors", "index/model.safetensors.index.json"]
    for name in names:
        web.sent.clear()
        restored = start_from(site, f"{web.url}/{name}{SIGNATURE}", state := fresh_state("model"))
        assert_same(state["model"].state_dict(), weights)
        assert 0 < sum(web.sent) < 1 << 20 and "secret" not in repr(restored)
    (site.folder / "index/model-00002-of-00004.safetensors").unlink()
    for url in (f"{names[-1]}{SIGNATURE}", f"typo.pt{SIGNATURE}", "a.pt?X-Signature=wrong-secret"):
        with pytest.raises(tierctl.Error, match=web.url) as raised:
            start_from(site, f"{web.url}/{url}", state)
        assert "secret" not in str(raised.value) + caplog.text
