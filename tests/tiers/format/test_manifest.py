"""Manifests and records: their encoding, their checksums and their validation."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierctl._native import crc32c
from tierctl.errors import Corrupt, NewerFormat
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import Manifest, Record

FIELDS = {
    "run": "run",
    "id": "step-00000007-g2.1-0123abcd",
    "step": 7,
    "time": "2030-01-02T03:04:05Z",
    "line": [[[1, "aaaaaaaa"], 3]],
    "metrics": {"loss": 0.5, "tokens": 10**15},
    "bytes": 10,
    "parts": [[5, 99]],
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def signed(content, version=1):
    """With a checksum that holds, as a faulty writer would leave it."""
    text = content if isinstance(content, str) else json.dumps(content)
    body = f'"format":{version},{text[1:]}'.encode()
    return b'{"crc32c":"%08x",%s' % (crc32c(body), body)


def decode(data):
    return document.decode(Manifest, data, "the manifest")


def record_with(**file):
    content = {"files": [{"name": "files/a", "size": 1, "checksums": [0], **file}]}
    return document.parse(Record, json.dumps(content).encode(), "the record")


def test_a_manifest_is_plain_json_that_comes_back_the_same():
    manifest = Manifest(**FIELDS)
    data = document.encode(manifest)
    assert decode(data) == manifest
    assert json.loads(data).items() >= FIELDS.items()


def test_metrics_keep_their_types_even_when_training_diverges():
    metrics = {"nan": math.nan, "low": -math.inf, "whole": 2.0, "count": 2}
    data = document.encode(Manifest(**FIELDS | {"metrics": metrics}))
    json.loads(data, parse_constant=pytest.fail)
    assert repr(decode(data).metrics) == repr(metrics)


def test_every_flipped_bit_and_every_truncation_is_noticed():
    data = document.encode(Manifest(**FIELDS))
    for at in range(len(data)):
        for bad in (data[:at], *(data[:at] + bytes([data[at] ^ 1 << n]) + data[at + 1 :] for n in range(8))):
            with pytest.raises(Corrupt, match="the manifest"):
                decode(bad)


def test_a_newer_format_is_told_apart_from_damage():
    with pytest.raises(NewerFormat, match="upgrade"):
        decode(signed(FIELDS, version=document.FORMAT + 1))


def test_the_keys_of_a_later_release_are_carried_along():
    assert json.loads(document.encode(decode(signed(FIELDS | {"novelty": [1]}))))["novelty"] == [1]


@pytest.mark.parametrize(
    "content",
    [
        FIELDS | {"id": "../other"},
        FIELDS | {"step": 8},
        FIELDS | {"time": "0001-01-01T00:00:00+10:00"},
        FIELDS | {"time": "2030-01-01T00:00:00"},
        FIELDS | {"parts": [[1 << 60, 0]]},
        FIELDS | {"bytes": -1},
        '{"run":' + "[" * 100_000,
        '{"step":' + "9" * 100_000 + "}",
    ],
    ids=range(8),
)
def test_a_manifest_that_makes_no_sense_is_corrupt(content):
    with pytest.raises(Corrupt):
        decode(signed(content))


@settings(deadline=None, database=None, max_examples=300)
@given(st.sampled_from([*Manifest.model_fields, "position"]), JSON)
def test_any_value_in_any_field_gives_a_usable_manifest_or_corrupt(field, value):
    try:
        manifest = decode(signed(FIELDS | {field: value}))
    except Corrupt:
        return
    assert decode(document.encode(manifest)).position == manifest.position == ((2, "0123abcd"), 1)


@pytest.mark.parametrize(
    "name",
    [
        "../x",
        "/etc/x",
        "files/../../x",
        "files//x",
        "files/./x",
        "files/",
        "files/a\0",
        "",
        "manifest.json",
        "x",
    ],
)
def test_a_record_cannot_name_a_path_outside_its_checkpoint(name):
    with pytest.raises(Corrupt, match="not the name of a checkpoint's file"):
        record_with(name=name)
    with pytest.raises(Corrupt):
        document.parse(Record, json.dumps({"files": [], "empty_folders": [name]}).encode(), "the record")


def test_a_record_leaves_no_chunk_unchecked():
    assert record_with(size=1 << 20).files
    with pytest.raises(Corrupt, match="one checksum per chunk"):
        record_with(size=(1 << 20) + 1)
