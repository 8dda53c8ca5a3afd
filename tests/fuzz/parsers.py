"""Fuzz targets that call one parser each, in memory, and so are fast enough for a guided fuzzer."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path

from fuzz.forging import content_of, garbled, restructured, signed
from release.stored_run import STORED

import tierctl
from tierctl._native import CHUNK
from tierctl.policies.config.load import parse_policy
from tierctl.tiers import layout
from tierctl.tiers.blocks import Block, Buffers
from tierctl.tiers.format import codec, document
from tierctl.tiers.format.leases import Lease
from tierctl.tiers.format.manifest import Manifest, Record
from tierctl.tiers.format.record import StateRecord
from tierctl.tiers.format.run_marks import decode_mark

YAML = [
    b"&a ", b"*a", b"<<: ", b"!!binary ", b"!!python/object ", b"!!int ", b"!!timestamp ", b"? ", b"- ",
    b"---\n", b"[", b"{", b"${", b"~", b'"\\0"', b'"\\ud800"', b"1e999", b".nan", b".inf", b"-1", b"0",
    b"null", b"[]", b"{}", b"2026-13-45", b"9" * 5000, b"9" * 400 + b"GB", b"9" * 400 + b"d", b"../x",
    b"s3://[", b"\xff\xfe", b"\t",
]  # fmt: skip


@cache
def _seeds(pattern):
    return [(path.name, content_of(path)) for path in sorted(STORED.glob(f"format-*/*/run/{pattern}"))]


def _changed(pattern, choose):
    name, content = choose(_seeds(pattern))
    if choose([True, False]):
        return name, json.dumps(restructured(content, choose)).encode()
    return name, garbled(json.dumps(content).encode(), choose)


def manifest(choose):
    """A manifest that is accepted must also survive being copied to another tier."""
    with suppress(tierctl.Corrupt):
        found = document.decode(Manifest, signed(_changed("*/manifest.json", choose)[1]), "it")
        document.encode_checked(found.as_saved(), "its copy")
        assert all(part < len(found.parts) for part in found.parts_here)
        assert all(map(layout.is_component_id, found.components))
        if found.weights:
            found.weights_only()


def mark(choose):
    name, data = _changed("marks/*", choose)
    with suppress(tierctl.Corrupt):
        document.encode_checked(decode_mark(name, signed(data), "it"), "its copy")


def record(choose):
    with suppress(tierctl.Corrupt):
        found = document.parse(Record, _changed("*/part-*.json", choose)[1], "it")
        for name in [*(file.name for file in found.files), *found.empty_folders]:
            assert (STORED / name).resolve().is_relative_to(STORED.resolve())
        StateRecord.parse(found.state)


def lease(choose):
    name = Lease("step-00000020-g2.2-00eaff5f", "read", 1 << 33, "0123456789ab-1", "00ff").name
    if found := Lease.parse(garbled(name.encode(), choose).decode(errors="surrogateescape")):
        assert layout.is_id(found.checkpoint) and "/" not in found.name
        found.is_live(0)


@cache
def _compressed():
    plain, index = bytes(range(256)) * (CHUNK // 256 + 9), bytearray()
    return (
        len(plain),
        b"".join(block.data for block in codec.compress([Block.of(plain)], index)),
        bytes(index),
    )


def frames(choose):
    """Whatever the frames hold, decompression must return as many bytes as the record has checksums for."""
    size, *stored = _compressed()
    which = choose([0, 1])
    stored[which] = garbled(stored[which], choose)

    def source(offset, length):
        assert length <= size + CHUNK
        return memoryview(stored[0])[offset : offset + length]

    assert len(codec.decompressing(source, stored[1], size, Buffers())(0, size)) == size


@cache
def _policies():
    paths = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    lines = ([line.partition(b"#")[0].rstrip() for line in path.read_bytes().splitlines()] for path in paths)
    return [list(filter(None, each)) for each in lines]


def policy(choose):
    lines = list(choose(_policies()))
    at = choose(range(len(lines)))
    head, colon, tail = lines[at].rpartition(b": ")
    piece = choose(YAML)
    lines[at] = choose([head + colon + piece, head + colon + piece + tail, garbled(lines[at], choose)])
    with suppress(tierctl.PolicyError):
        parse_policy(b"\n".join(lines), "/run.yaml")


PARSERS = [manifest, mark, record, lease, frames, policy]
