"""Only a bad record is `Corrupt`: a bug in reading a good one never leads to an older checkpoint."""

import pytest
import torch
from fuzz.forging import content_of, rewrite

import tierctl
from support.shelf import shelf_fixture
from tierctl.engine.state.restore import matching, restore

shelf = shelf_fixture()


@pytest.mark.parametrize("bug", [TypeError, KeyError, ValueError, AttributeError])
@pytest.mark.parametrize(
    ("module", "real"),
    [(matching, matching.match_tensor), (restore, restore.read_tensors)],
    ids=["match", "read"],
)
def test_a_bug_in_a_restore_is_not_taken_for_damage(site, monkeypatch, module, real, bug):
    with tierctl.Checkpointer(site.policy(host={})) as ckpt:
        ckpt.save(1, {"value": 1})
        ckpt.save(2, {"value": torch.ones(2)})
        failures = [bug("a bug")]

        def fails_once(*arguments):
            if failures:
                raise failures.pop()
            return real(*arguments)

        monkeypatch.setattr(module, real.__name__, fails_once)
        with pytest.raises(bug, match="a bug"):
            ckpt.restore({"value": None})


def with_entry(*entry):
    return {"tensors": [["a", *entry, True]]}


def with_node(node):
    return {"tree": ["dict", ["a"], [node]]}


def with_shard(region, *traits, whole=2):
    shardings = {"shardings": [[[whole], "shards-0/0", [], [0], [2]]], "spread": [[0, 0]]}
    return with_node(["custom", "shard", ["list", [region]], *traits]) | shardings


def nested(depth):
    return ["list", [nested(depth - 1)]] if depth else 0


FORGERIES = {
    "past the end": with_entry("float32", [2], 4100),
    "before the start": with_entry("float32", [2], -4),
    "not aligned": with_entry("float32", [2], 4095),
    "fraction": with_entry("float32", [2], 0.5),
    "negative shape": with_entry("float32", [-2, -2], 0),
    "huge shape": with_entry("float32", [1 << 62, 0], 0),
    "stored nowhere": with_entry("float32", [2], None),
    "more than it holds": {"tensors": [[name, "uint8", [4000], 0, True] for name in "ab"]},
    "tied to itself": {"tensors": [0]},
    "no dict": {"tree": ["list", []]},
    "unknown node": with_node(["novelty", 0]),
    "unknown tensor": with_node(["tensor", 1]),
    "too few keys": with_node(["dict", [], [0]]),
    "list as a key": with_node(["dict", [["list", []]], [0]]),
    "tensor as a key": with_node(["dict", [["tensor", 0]], [0]]),
    "no numpy dtype": with_node(["array", 0, "float3", [2]]),
    "too few names": with_node(["optimizer", ["dict", [], []], [[2]], "SGD", []]),
    "too deep": with_node(nested(150)),
    "strides with gaps": {"strides": {"0": [1 << 40]}},
    "unknown sharding": {"spread": [[0, 0]]},
    "region outside": {"shardings": [[[2], "0+1-0", ["S0"], [1], [2]]], "spread": [[0, 0]]},
    "Shard without a shape": with_shard(["tensor", 0]),
    "Shard of another size": with_shard(["tensor", 0], [3]),
    "Shard of no tensor": with_shard(7, [2]),
    "Shard with a gap": with_shard(["tensor", 0], [2, 2], whole=4),
    "subclass without traits": with_node(["custom", "subclass", ["dict", [], []]]),
    "dataclass without fields": with_node(["custom", "dataclass", 0, "module", "Name"]),
    "region missing": {"shardings": [[[4], "0+1-0", ["S0"], [0], [2]]], "spread": [[0, 0]]},
}


def load_forged(shelf, changes):
    shelf.save({"a": torch.ones(2)})
    path = shelf.part.with_suffix(".json")
    content = content_of(path)
    content["state"] |= changes
    originals = {file: file.read_bytes() for file in (path, path.with_name("manifest.json"))}
    rewrite(path, content)
    try:
        return tierctl.load(path.parent)
    finally:
        for file, data in originals.items():
            file.write_bytes(data)


@pytest.mark.parametrize("name", FORGERIES)
def test_a_malformed_record_is_corrupt(shelf, name):
    with pytest.raises(tierctl.Corrupt):
        load_forged(shelf, FORGERIES[name])


def test_a_shard_has_the_documented_form(shelf):
    assert load_forged(shelf, with_shard(["tensor", 0], [2, 1]))["a"].tolist() == [[1], [1]]


def test_what_a_later_release_may_write_is_not_taken_for_damage(shelf):
    assert load_forged(shelf, {"novelty": [1]})["a"].tolist() == [1, 1]
    with pytest.raises(tierctl.Mismatch, match="no dtype float3"):
        load_forged(shelf, with_entry("float3", [2], 0))
