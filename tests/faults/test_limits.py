"""The limits on stored things are far above real use, cheap to refuse, and the same for a save."""

import functools
import os
import re

import pytest
import torch
from fuzz.forging import content_of, rewrite
from release import stored_run
from zstandard import ZstdCompressor

import tierctl
from support.commands import write_folder
from support.forking import CONTEXT, start_server
from support.training import assert_same
from tierctl.engine.state.flatten.flat_state import FlatState
from tierctl.engine.state.snapshot.file_layout import FileLayout, LayoutSpec
from tierctl.tiers.format import document, limits, manifest
from tierctl.tiers.format.manifest import Manifest, Record

LOAD_UNDER_CAPS = """
import resource, psutil, tierctl, tierctl.engine.state.restore.restore
room = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
try:
    tierctl.load(source, step, keys)
    pipe.send("it loads")
except tierctl.Error as error:
    pipe.send(f"{type(error).__name__}: {error}")
"""
TERABYTE = 1 << 40


def outcome(source, step=25, keys=None):
    """What a load gives in a process that has 1 GiB and 10 seconds."""
    start_server()
    ours, theirs = CONTEXT.Pipe(duplex=False)
    variables = {"source": source, "step": step, "keys": keys, "pipe": theirs}
    process = CONTEXT.Process(target=exec, args=(LOAD_UNDER_CAPS, variables))
    process.start()
    process.join()
    assert process.exitcode == 0
    return ours.recv()


@pytest.fixture
def copy(site):
    stored_run.copy_to(site)
    return site.copies("lustre", 25)[0]


def test_the_caps_leave_room_for_an_intact_checkpoint(site, copy):
    assert outcome(site.policy_file) == "it loads"


@pytest.mark.parametrize("name", ["manifest.json", "part-00000.json"])
def test_a_file_of_a_terabyte_is_not_read(site, copy, name):
    os.truncate(copy / name, TERABYTE)
    assert re.match("Corrupt: .* is larger than", outcome(site.policy_file))


def test_a_mark_of_a_terabyte_is_not_read(site, copy):
    for mark in site.folder.glob("*/run/marks/pin-*"):
        os.truncate(mark, TERABYTE)
    assert re.match(
        f"Corrupt: .* is larger than {limits.MAX_DOCUMENT_SIZE}", outcome(site.policy_file, "warm")
    )


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda: {"parts": [[limits.MAX_RECORD_SIZE + 1, 0]]}, str(limits.MAX_RECORD_SIZE)),
        (lambda: {"parts": [[1, 0]] * (limits.MAX_PARTS + 1)}, f"at most {limits.MAX_PARTS} parts"),
        (lambda: {"parts": []}, "no parts"),
        (
            lambda: {"metrics": dict.fromkeys(range(limits.MAX_METRICS + 1), 0)},
            f"at most {limits.MAX_METRICS}",
        ),
        (lambda: {"bytes": limits.MAX_CHECKPOINT_SIZE + 1}, "bytes"),
        (lambda: {"line": [0] * 4_000_000}, "line"),
        (lambda: {"novelty": nested(250)}, "recursion"),
    ],
)
def test_a_manifest_beyond_a_limit_is_refused(site, copy, change, complaint):
    rewrite(copy / "manifest.json", content_of(copy / "manifest.json") | change())
    assert re.match(f"Corrupt: .*{complaint}", outcome(site.policy_file))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda: {"files": [0] * (limits.MAX_FILES + 1)}, f"at most {limits.MAX_FILES} files"),
        (
            lambda: {"files": [{"name": "files/a", "size": TERABYTE, "checksums": [0]}]},
            "one checksum per chunk",
        ),
        (lambda: b'{"state":' + b"[" * 1_000_000, "nested too deeply|not valid JSON"),
        (lambda: one_tensor([TERABYTE]), "outside its file"),
        (lambda: one_tensor([0, TERABYTE, TERABYTE]), "the shape"),
        (lambda: one_tensor([TERABYTE] * 200_000), "the shape"),
    ],
)
def test_a_record_beyond_a_limit_is_refused(site, copy, change, complaint):
    path, new = copy / "part-00000.json", change()
    rewrite(path, new if isinstance(new, bytes) else content_of(path) | new)
    assert re.match(f"Corrupt: .*({complaint})", outcome(site.policy_file))


def test_a_tensor_that_is_described_consistently_but_exceeds_memory_is_an_error(site, copy):
    size = 1 << 36
    file = {"name": "part-00000.safetensors", "size": size, "checksums": [0] * (size >> 20)}
    rewrite(copy / "part-00000.json", {"files": [file], **one_tensor([size])})
    assert outcome(site.policy_file).startswith("Error: step 25 needs more memory")


def test_a_frame_gives_no_more_than_a_chunk(site, copy):
    (compressed,) = site.copies("archive", 10)
    frames = compressed / "compressed/part-00000.safetensors"
    with ZstdCompressor(level=1).stream_writer(frames.open("wb")) as out:
        for _ in range(96):
            out.write(bytes(16 << 20))
    (compressed / "indexes" / frames.name).write_bytes((frames.stat().st_size << 8 | 1).to_bytes(8, "little"))
    assert re.match("Corrupt: .*is damaged", outcome(compressed, 10, keys="model"))


def nested(depth, wrap=lambda inner: [inner], core=0):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), core)


def one_tensor(shape):
    return {"state": {"tree": ["dict", ["w"], [["tensor", 0]]], "tensors": [["w", "uint8", shape, 0, True]]}}


def test_the_largest_real_documents_take_up_a_small_part_of_the_limits(copy):
    ranks, tensors = 5120, 1_000_000
    large = content_of(copy / "manifest.json") | {
        "parts": [[limits.MAX_RECORD_SIZE, 1 << 31]] * ranks,
        "line": [[[restart, "0123abcd"], 1000] for restart in range(10_000)],
        "metrics": {f"layers.{layer}.gradient_norm": 0.123456789 for layer in range(1000)},
        "bytes": 100 * TERABYTE,
    }
    assert len(document.encode_checked(Manifest(**large), "it")) < limits.MAX_DOCUMENT_SIZE / 10
    sample = {
        f"layers.{n}.self_attn.q_proj.weight": torch.empty(4096, 4096, device="meta") for n in range(100)
    }
    flat = FlatState({"model": sample})
    table = FileLayout(
        LayoutSpec(flat.paths, [torch.bfloat16] * 100, [(4096, 4096)] * 100, [None] * 100, {})
    ).table
    size = len(Record(files=[], state={"tree": flat.tree, "tensors": table}).encode())
    assert size / len(sample) * tensors < limits.MAX_RECORD_SIZE / 5


def dicts(depth, core=0):
    return nested(depth, lambda inner: {"a": inner}, core)


@pytest.mark.parametrize(
    ("state", "metrics", "complaint"),
    [
        ({"model": dicts(limits.MAX_DEPTH + 1)}, dict, "nested over"),
        ({"a": torch.ones([1] * (limits.MAX_DIMENSIONS + 1))}, dict, "dimensions"),
        ({"a": "x" * 100_000}, dict, "the record of this part"),
        ({}, lambda: {"x" * limits.MAX_DOCUMENT_SIZE: 1}, "is larger than"),
        ({}, lambda: {"tokens": 10**5000}, "metrics"),
    ],
)
def test_a_save_refuses_what_a_reader_would(site, monkeypatch, state, metrics, complaint):
    monkeypatch.setattr(manifest, "MAX_RECORD_SIZE", 100_000)
    with pytest.raises(tierctl.Error, match=complaint), tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        ckpt.save(1, state, metrics=metrics())
    assert not site.copies("lustre")


def test_the_deepest_state_that_a_save_takes_can_be_read(site):
    deepest = {"model": dicts(limits.MAX_DEPTH, torch.ones([1] * limits.MAX_DIMENSIONS))}
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        ckpt.save(1, deepest)
    assert_same(tierctl.load(site.policy_file), deepest)
    site.cli("export", "--to", "out")


def test_an_import_refuses_a_path_that_a_reader_would(site):
    site.policy(lustre={})
    folder = write_folder(site.folder / "step-1", **{"a/" * limits.MAX_DEPTH + "b": b""})
    assert "too long a path" in site.cli("import", folder, "--settle", 0, status=1).stderr
    assert not site.copies("lustre")
