import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import gc
import io
import os
import pathlib
import pickle
import re
import struct
import types
import uuid
import zoneinfo

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tierctl
from support.shelf import shelf_fixture
from support.training import assert_same
from tierctl.engine.state.flatten import converters

shelf = shelf_fixture()

Point = collections.namedtuple("Point", "x y")


class Phase(enum.IntEnum):
    WARM_UP = 1
    DECAY = 2


@dataclasses.dataclass
class Progress:
    tokens: int
    average: torch.Tensor


VALUES = {
    "scalars": [None, True, False, 0, -1, 1.0, -0.0, 5e-324, 1e308, float("inf"), float("-inf"), 2 - 3j],
    "big ints": [2**63, -(2**64) - 1, 2**256 - 1, 2**256, -(7**900)],
    "text": ["", "naïve ☃ \U0001f600", '\0\n"', "\udc80", "tensor", ["tensor", 0]],
    "bytes": [b"", b"\0\xff", bytes(range(256)) * 40, bytearray(b"ab"), bytearray(5000)],
    "empty": [[], (), {}, set(), frozenset(), collections.OrderedDict(), collections.deque(), [[], {}]],
    "nested": ([1, (2, [3, {"a": (4,)}])], {5}, frozenset({(6, "7")})),
    "keys": {1: "int", "1": "str", (1, 2): "tuple", None: 0, 1.5: 1, b"k": 2, False: 3, "a.b": 4, "": 5},
    "ordered": collections.OrderedDict(b=1, a=2),
    "collections": [collections.Counter("abca"), collections.deque([1, (2,)], 3), Point(1, Point(2, 3))],
    "defaultdict": [collections.defaultdict(list, a=[1]), collections.defaultdict(None, b=2)],
    "settings": [argparse.Namespace(lr=0.1, betas=(0.9, 0.99)), types.SimpleNamespace(a=[1]), Phase.DECAY],
    "ranges": [range(1, 10, 3), slice(None, 4)],
    "numbers": [decimal.Decimal("1.10"), fractions.Fraction(1, 3)],
    "names": [pathlib.Path("a/b"), pathlib.PurePosixPath("/c"), uuid.UUID(int=7)],
    "times": [
        datetime.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"), fold=1),
        datetime.datetime(2024, 1, 2, 3, 4, 5, 6),
        datetime.date(2024, 2, 29),
        datetime.time(1, 2),
        datetime.timedelta(-1, 2, 3),
    ],
    "torch": [torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3]), torch.__version__],
    "numpy": [
        *(np.float16(0.1), np.float64(0.1), np.int8(-3), np.uint64(2**64 - 1), np.bool_(True)),
        *(np.complex64(1j), np.str_("é"), np.str_(""), np.datetime64("2024-01-02"), np.dtype(">i2")),
    ],
}


@pytest.mark.parametrize("name", VALUES)
def test_plain_data_comes_back_with_its_exact_types(shelf, name):
    for restored in (shelf.round_trip(VALUES[name]), shelf.load()["value"]):
        assert_same(restored, VALUES[name])
        assert repr(restored) == repr(VALUES[name])


def test_a_nan_keeps_its_sign_and_payload(shelf):
    bits = bytes.fromhex("fff8000000000123")
    assert struct.pack(">d", shelf.round_trip(struct.unpack(">d", bits)[0])) == bits


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
TREES = st.recursive(
    KEYS | st.floats() | st.lists(st.integers(0, 9), max_size=3).map(torch.tensor).map(lambda t: t.short()),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@settings(max_examples=30, deadline=None, database=None, derandomize=True)
@given(TREES)
def test_any_tree_comes_back(shelf, tree):
    assert_same(shelf.round_trip(tree), tree)


def test_no_placeholder_survives_a_restore(shelf):
    saved = {"epoch": 20, "best": 0.25, "name": "run", "note": None, "flags": {"amp": True}, "seen": [1, 2]}
    shelf.save({"model": torch.nn.Linear(2, 2), **saved})
    flags, seen = {"amp": 0, "stale": 1}, [0, 0, 0]
    state = {"epoch": 0.0, "best": None, "name": [], "note": "unset", "flags": flags, "seen": seen}
    assert_same(shelf.restore(state), saved)
    assert state["flags"] is flags and state["seen"] is seen


def test_a_bytes_stream_is_refilled_with_its_position(shelf):
    for size in (3, 5000):
        (saved := io.BytesIO(b"x" * size)).seek(2)
        live = io.BytesIO(b"longer" * 1000)
        assert shelf.round_trip(saved, live) is live
        for found in (live, shelf.load()["value"]):
            assert (found.getvalue(), found.tell()) == (saved.getvalue(), 2)


def test_a_dataclass_is_restored_into_the_live_instance(shelf):
    saved, live = Progress(5, torch.ones(2)), Progress(0, average := torch.zeros(2))
    saved.note = "not a field"
    assert shelf.round_trip(saved, live) is live and live.average is average
    for found in (live, shelf.load()["value"], shelf.restore({"value": None})["value"]):
        assert type(found) is Progress
        assert_same(vars(found), vars(saved))


def test_a_dataclass_that_cannot_be_imported_needs_a_live_instance(shelf):
    def config(*names, **options):
        return dataclasses.make_dataclass("Config", names, **options)

    live = config("lr", "added", frozen=True, slots=True)(0.0, "default")
    found = shelf.round_trip(config("lr")(0.5), live)
    assert (type(found), found.lr, found.added, live.lr) == (type(live), 0.5, "default", 0.0)
    assert shelf.load() == {"value": types.SimpleNamespace(lr=0.5)}
    with pytest.raises(tierctl.Mismatch, match=r"value is a \S*Config; import that, or give the state an"):
        shelf.restore({"value": None})


def test_a_key_whose_dataclass_is_not_imported_is_not_taken_for_damage(shelf):
    shelf.save({"value": {dataclasses.make_dataclass("Source", ["name"], frozen=True)("web"): 1}})
    with pytest.raises(tierctl.Mismatch, match="a dict has a dataclass as a key; import"):
        shelf.load()


def test_an_enum_takes_the_class_of_the_live_member(shelf):
    moved = enum.Enum("Phase", {member.name: member.value for member in Phase}, module="elsewhere")
    assert shelf.round_trip(Phase.DECAY, next(iter(moved))) is moved.DECAY


def test_one_placeholder_can_stand_for_two_values(shelf):
    shelf.save({"train": [1], "valid": [2]})
    empty = []
    assert shelf.restore({"train": empty, "valid": empty}) == {"train": [1], "valid": [2]}


def test_plain_data_is_saved_as_it_was_at_the_call(shelf):
    state = {"seen": [1], "counts": collections.Counter(a=1), "blob": bytearray(5000), "array": np.zeros(2)}
    shelf.begin(state)
    state["seen"].append(2)
    state["counts"]["a"] = state["blob"][0] = state["array"][0] = 2
    shelf.checkpointer.wait()
    expected = {
        "seen": [1],
        "counts": collections.Counter(a=1),
        "blob": bytearray(5000),
        "array": np.zeros(2),
    }
    assert_same(shelf.load(), expected)


class Broken:
    def state_dict(self):
        raise OSError("the file is closed")

    def load_state_dict(self, state):
        pass


def holding_itself():
    loop = []
    loop += [loop, loop]
    return loop


UNSUPPORTED = {
    "object": (object, "is a builtins.object"),
    "function": (lambda: len, "cannot be saved"),
    "class": (lambda: torch.nn.Linear, "cannot be saved"),
    "subclass": (type("Name", (str,), {}), "tierctl.register"),
    "object array": (lambda: np.array([{}]), "pickle"),
    "masked array": (lambda: np.ma.masked_equal([1, 2], 1), "MaskedArray"),
    "factory": (lambda: collections.defaultdict(lambda: 1), "default factory"),
    "local enum": (lambda: enum.Enum("Local", "A").A, "could not find the enum"),
    "tensor key": (lambda: {torch.ones(1): 1}, "only plain data can be a key"),
    "cycle": (holding_itself, "contain itself"),
    "failing object": (Broken, "the file is closed"),
    "meta tensor": (lambda: torch.empty(3, device="meta"), "meta device"),
    "nested tensor": (lambda: torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged), "subclass"),
    "lazy module": (lambda: torch.nn.LazyLinear(2), "not initialised"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_value_is_refused_with_its_path(shelf, name):
    make, why = UNSUPPORTED[name]
    shelf.save({"fine": 1})
    with pytest.raises(tierctl.Unsupported, match=re.escape("extra.items.1") + f".*{why}"):
        shelf.save({"fine": 2, "extra": {"items": [0, make()]}})
    assert shelf.load() == {"fine": 1}
    assert gc.isenabled()


def test_a_process_forked_by_state_dict_still_collects_garbage(shelf):
    class Forking(Broken):
        def state_dict(self):
            if not (child := os.fork()):
                os._exit(gc.isenabled())
            return {"collects": bool(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))}

    assert shelf.round_trip(Forking()) == {"collects": True}


def test_a_collector_that_was_off_stays_off(shelf):
    gc.disable()
    try:
        shelf.round_trip(torch.ones(1))
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.fixture
def registry():
    """Undoes registrations when called, and after the test."""
    tables = [(table, dict(table)) for table in (converters.by_name, converters._by_type)]

    def forget():
        for table, before in tables:
            table.clear()
            table.update(before)

    yield forget
    forget()


def test_a_registered_type_comes_back(shelf, registry):
    tierctl.register(Progress, vars, lambda fields: Progress(**fields))
    restored = shelf.round_trip([Progress(5, torch.ones(2))], [Progress(0, torch.zeros(7))])
    assert type(restored[0]) is Progress
    assert_same(vars(restored[0]), {"tokens": 5, "average": torch.ones(2)})


def test_a_type_that_is_no_longer_registered_is_named_and_can_be_skipped(shelf, registry):
    tierctl.register(Progress, vars, lambda fields: Progress(**fields))
    shelf.save({"weights": torch.ones(2), "progress": Progress(5, torch.ones(2))})
    registry()
    state = {"weights": torch.zeros(2), "progress": None}
    with pytest.raises(tierctl.Mismatch, match=r"progress is a Progress; call tierctl\.register"):
        shelf.restore(state)
    assert not state["weights"].any()
    assert shelf.restore(state, skip="progress")["weights"].all()


def test_a_failing_decoder_is_not_taken_for_damage(shelf, registry):
    tierctl.register(Progress, lambda progress: progress.tokens, lambda tokens: {}[tokens])
    with pytest.raises(tierctl.Mismatch, match="value cannot be rebuilt: KeyError"):
        shelf.round_trip(Progress(5, None))


def test_two_types_cannot_share_a_name(registry):
    tierctl.register(Progress, vars, dict, name="same")
    with pytest.raises(tierctl.UsageError, match="name="):
        tierctl.register(Broken, vars, dict, name="same")


@pytest.mark.parametrize("kind", [dict, float, torch.Tensor, torch.nn.Parameter, np.ndarray])
def test_the_types_that_all_else_is_made_of_cannot_be_registered(registry, kind):
    with pytest.raises(tierctl.UsageError, match="saved as it is"):
        tierctl.register(kind, str, str)


def test_nothing_is_pickled(shelf, monkeypatch):
    shelf.save({"value": 0})  # Starts the mover, for which the tests' fork server uses pickle.
    for name in ("dump", "dumps", "load", "loads", "Pickler", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    assert_same(shelf.round_trip(VALUES), VALUES)
