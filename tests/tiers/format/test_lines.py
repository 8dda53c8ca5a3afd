"""A long line is parsed in pieces, with the same result as the whole."""

import json

import pytest

from tierctl._native import crc32c
from tierctl.errors import Corrupt
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Pin, Receipt
from tierctl.tiers.layout import Generation, Position

ID = "step-00000001-g9999.1-0123abcd"


def manifest_after(restarts, **fields):
    line = tuple(Position(Generation(n, f"{n * 7919:08x}"), n % 11) for n in range(restarts))
    return Manifest(
        run="run", id=ID, step=1, time="2030-01-01T00:00:00Z", line=line, bytes=2, parts=[(2, 0)], **fields
    )


def read_back(written):
    return document.decode(type(written), document.encode(written), "it")


@pytest.mark.parametrize("restarts", [0, 1, *range(48, 54), *range(98, 104), 1000])
def test_a_line_of_any_length_is_read_back(restarts):
    manifest = manifest_after(restarts, tags={"note": ',"line":[[[1,"a"],2]]'})
    for written in (manifest, Receipt(tier="archive", manifest=manifest)):
        assert read_back(written) == written
        assert document.encode(read_back(written)) == document.encode(written)


def test_documents_of_one_run_share_the_entries_of_their_lines():
    older, newer = read_back(manifest_after(1000)), read_back(manifest_after(1001))
    assert sum(a is b for a, b in zip(older.line, newer.line, strict=False)) > 940


def test_a_line_under_a_key_of_a_later_release_is_preserved():
    line = json.loads(manifest_after(200).model_dump_json())["line"]
    for extra in ({"line": line}, {"later": {"first": 1, "line": line}}):
        pin = Pin(checkpoint=ID, label="v1", **extra)
        assert read_back(pin) == pin


def test_a_bad_entry_in_a_long_line_is_reported_with_its_place():
    body = document.encode(manifest_after(200)).partition(b",")[2].replace(b'[[150,"', b'[["x","')
    with pytest.raises(Corrupt, match=r"it is not valid: line\.150"):
        document.decode(Manifest, b'{"crc32c":"%08x",%s' % (crc32c(body), body), "it")
