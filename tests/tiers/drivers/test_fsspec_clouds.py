"""The fsspec driver on fake object stores, and fsspec's own WebHDFS client on a fake HDFS."""

import gc
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from fsspec.implementations.webhdfs import WebHDFS
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from tierctl.errors import Denied, Unreachable
from tierctl.tiers.blocks import BLOCK, Block
from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.fsspec import FsspecDriver, FsspecOptions
from tierctl.tiers.drivers.fsspec.protocols import adapt


class Upload(AbstractBufferedFile):
    """As in adlfs and gcsfs, the last chunk makes the object appear."""

    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final:
            self.fs.created.append((self.path, sum(map(len, self.parts))))


class Store(AbstractFileSystem):
    cachable = False

    def __init__(self, protocol):
        super().__init__()
        self.protocol, self.created = protocol, []

    def _open(self, path, mode="rb", **settings):
        return Upload(self, path, mode, **settings)


def driver_on(fs, monkeypatch):
    driver = FsspecDriver("any://bucket/ckpt", FsspecOptions())
    monkeypatch.setattr(driver, "_connect", lambda: adapt(fs, "bucket/ckpt"))
    return driver


@pytest.mark.parametrize("protocol", ["abfs", "gs", "oci"])
@pytest.mark.parametrize("blocks", [0, 1, 3])
def test_an_object_is_created_once_under_its_final_name_or_not_at_all(monkeypatch, protocol, blocks):
    driver, content = driver_on(store := Store(protocol), monkeypatch), [Block.of(bytes(BLOCK))] * blocks

    def cut_short():
        yield from content
        raise Unreachable("given up")

    with pytest.raises(Unreachable, match="given up"):
        driver.write("run/file", Stream(cut_short(), blocks * BLOCK))
    gc.collect(0)
    driver.write("run/file", Stream(content, blocks * BLOCK))
    assert store.created == [("bucket/ckpt/run/file", blocks * BLOCK)]


def test_googles_refusal_is_denied(monkeypatch):
    def refuse(*_):
        raise OSError("Forbidden: b/bucket/o\nno storage.objects.create access")

    monkeypatch.setattr(store := Store("gs"), "pipe_file", refuse)
    with pytest.raises(Denied):
        driver_on(store, monkeypatch).write("run/file", Stream.of(b""))


class NameNode(BaseHTTPRequestHandler):
    """Renames as Hadoop's NamenodeWebHdfsMethods does. A gateway ignores the options."""

    def answer(self):
        url, files, kind = urlsplit(self.path), self.server.files, self.server.kind
        path, query = url.path.removeprefix("/webhdfs/v1"), dict(parse_qsl(url.query))
        if query["op"] == "GETFILESTATUS":
            reply = {"FileStatus": {"type": "FILE", "length": len(files[path])}}
        elif query["op"] == "DELETE":
            reply = {"boolean": files.pop(path, None) is not None}
        else:
            overwrites = kind == "name node" and query.get("renameoptions") == "OVERWRITE"
            if renames := kind != "refusing" and (overwrites or query["destination"] not in files):
                files[query["destination"]] = files.pop(path)
            reply = None if overwrites else {"boolean": renames}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode() if reply else b"")

    do_GET = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("kind", ["name node", "gateway", "refusing"])
def test_a_rename_on_webhdfs_replaces_the_file_or_fails(kind):
    with HTTPServer(("127.0.0.1", 0), NameNode) as server:
        server.kind, server.files = kind, {"/ckpt/temporary": "new", "/ckpt/file": "old"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            fs = WebHDFS("127.0.0.1", server.server_port, skip_instance_cache=True)
            fs.session.trust_env = False
            backend = adapt(fs, "/ckpt")
            if kind == "refusing":
                with pytest.raises(OSError, match="refused to rename"):
                    backend.move("/ckpt/temporary", "/ckpt/file")
            else:
                backend.move("/ckpt/temporary", "/ckpt/file")
                assert server.files == {"/ckpt/file": "new"}
        finally:
            server.shutdown()
