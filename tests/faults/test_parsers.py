"""Bad bytes give a tierctl.Error: never another exception, a huge allocation, or a path outside."""

import resource

import psutil
import pytest
from fuzz.forging import content_of, rewrite
from fuzz.parsers import PARSERS
from fuzz.readers import FILE_KINDS, FuzzedRun
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import tierctl

ENDLESS = ["custom", "range", ["list", [0, 1 << 33, 1]]]


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )


@pytest.fixture
def fuzzed(site):
    """A FuzzedRun, in a process whose address space is limited so that a huge allocation fails."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (6 << 30), before[1]))
    yield FuzzedRun(site)
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("parser", PARSERS)
@seeded(150)
@given(st.randoms(use_true_random=True))
def test_a_parser_accepts_a_changed_document_or_refuses_it(parser, random):
    parser(random.choice)


@pytest.mark.parametrize("examples", [3, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", FILE_KINDS)
def test_every_reader_accepts_a_changed_file_or_refuses_it(fuzzed, kind, examples):
    @seed(examples)  # The slow run must not repeat the examples of the quick one.
    @seeded(examples)
    @given(st.randoms(use_true_random=True))
    def try_one(random):
        fuzzed.run(kind, random.choice)

    try_one()


def test_bytes_that_a_record_names_many_times_are_in_memory_once(fuzzed):
    (path,) = fuzzed.files("record of one rank")
    content = content_of(path)
    _, keys, nodes = content["state"]["tree"]
    table = enumerate(content["state"]["tensors"])
    number, entry = next((n, e) for n, e in table if isinstance(e, list) and e[1] == "uint8")
    nodes[keys.index("plain")] = ["list", [["custom", "bytes", ["array", number, "|u1", entry[2]]]] * 1000]
    rewrite(path, content)
    blobs = tierctl.load(path.parent)["plain"]
    assert len(blobs) == 1000 and len(blobs[0]) > 1 and len({*map(id, blobs)}) == 1


def test_a_forged_record_gets_past_the_checksums(fuzzed):
    (path,) = fuzzed.files("record of one rank")
    rewrite(path, content_of(path) | {"novelty": 1})
    assert fuzzed.read(path) == 0


@pytest.mark.parametrize(
    "node",
    [
        ["custom", "set", ENDLESS],
        ["custom", "deque", ["object", ENDLESS], None],
        ["custom", "fraction", ["list", ["1e999999999"]]],
        ["custom", "numpy scalar", ["list", ["<f4", 1 << 40]]],
        ["array", 0, "|u1", ["x", 1 << 40]],
        ["array", 0, "|u1", [-4, -4]],
        ["parameter", 0, "yes"],
        ["ordered", [], [], 5],
        ["custom", "packed tensor", ["dict", ["bytes", "scale", "zero_point"], [["tensor", 0], 1.0, 0]],
         "torch.strided", "torch.qint8", [1 << 40]],
    ],
    ids=str,
)  # fmt: skip
def test_a_node_that_would_exhaust_memory_or_fail_late_is_refused(fuzzed, node):
    (path,) = fuzzed.files("record of one rank")
    content = content_of(path)
    _, keys, nodes = content["state"]["tree"]
    nodes[keys.index("plain")] = node
    rewrite(path, content)
    assert fuzzed.refuses(lambda: fuzzed.load(25))


@pytest.mark.parametrize(
    "name",
    ["files/../../../escaped", "files/run.sh", "files/run.sh/x", "files/" + "a/" * 1500 + "b"],
    ids=range(4),
)
def test_a_folder_whose_names_do_not_form_a_tree_inside_it_is_damaged(fuzzed, tmp_path, name):
    (path,) = fuzzed.files("record of a folder")
    content = content_of(path)
    content["files"][0]["name"] = name
    rewrite(path, content)
    fuzzed.read(path)
    with pytest.raises(tierctl.Corrupt, match="is not valid"):
        fuzzed.cli("restore", 1, "--to", tmp_path / "out")
