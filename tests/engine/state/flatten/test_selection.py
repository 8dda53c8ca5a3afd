from collections import OrderedDict

import pytest
import torch
from torch import nn

import tierctl
from support.shelf import shelf_fixture
from support.training import assert_same

shelf = shelf_fixture()


def make(value, classes=2):
    model = nn.Sequential(OrderedDict(head=nn.Linear(2, classes), header=nn.Linear(2, 2)))
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    optim = torch.optim.SGD(model.parameters(), lr=value, momentum=value)
    return {"model": model, "optim": optim, "info": {"epoch": value, "seen": [value, value]}}


def restored_paths(state):
    values = {name: tensor.mean() for name, tensor in state["model"].state_dict().items()}
    values |= {name: state["optim"].param_groups[0][name] for name in ("lr", "momentum")}
    values |= {
        "epoch": state["info"]["epoch"],
        **{f"seen.{i}": v for i, v in enumerate(state["info"]["seen"])},
    }
    return {name.removeprefix("_orig_mod.") for name, value in values.items() if value == 1}


HEAD, HEADER = {"head.weight", "head.bias"}, {"header.weight", "header.bias"}
OPTIM, INFO = {"lr", "momentum"}, {"epoch", "seen.0", "seen.1"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"only": "model"}, HEAD | HEADER),
        ({"only": ["model.head", "info.epoch"]}, HEAD | {"epoch"}),
        ({"only": "info.seen.1"}, {"seen.1"}),
        ({"skip": ("optim", "model.head")}, HEADER | INFO),
        ({"only": "model", "skip": "model.header.bias"}, HEAD | {"header.weight"}),
        ({"only": "optim", "skip": "optim.param_groups.0.lr"}, {"momentum"}),
        ({"skip": "optim.param_groups"}, HEAD | HEADER | INFO),
        ({"only": "info", "skip": "model.head"}, INFO),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_only_what_is_selected_changes(shelf, options, expected):
    shelf.save(make(1))
    assert restored_paths(shelf.restore(make(2), **options)) == expected


def test_a_head_of_another_size_can_be_skipped(shelf):
    shelf.save(make(1))
    assert restored_paths(shelf.restore(make(2, classes=5), only="model", skip="model.head")) == HEADER


def test_a_path_ignores_wrappers(shelf):
    shelf.save(make(1))
    state = make(2)
    state["model"] = nn.Sequential(OrderedDict(_orig_mod=state["model"]))
    assert restored_paths(shelf.restore(state, only="model.head")) == HEAD


def test_a_path_ignores_the_wrappers_of_a_model_that_is_loaded(shelf):
    shelf.save({"model": nn.Sequential(OrderedDict(_orig_mod=make(1)["model"]))})
    for path in ("model.head", "model._orig_mod.head"):
        assert set(shelf.load(path)["model"]) == {f"_orig_mod.{name}" for name in HEAD}


@pytest.mark.parametrize("option", ["only", "skip"])
@pytest.mark.parametrize("path", ["modle", "model.hea", "info.epoch.more"])
def test_a_misspelt_path_is_an_error(shelf, option, path):
    shelf.save(make(1))
    state = make(2)
    with pytest.raises(tierctl.UsageError, match=f"has '{path}'"):
        shelf.restore(state, **{option: path})
    assert restored_paths(state) == set()


def test_what_the_state_does_not_ask_for_is_left_out_unless_named(shelf):
    shelf.save({"epoch": 1, "best": 0.5})
    assert shelf.restore({"epoch": 0}) == {"epoch": 1}
    assert shelf.restore({}, only="best") == {"best": 0.5}


def test_load_gives_the_named_keys(shelf):
    shelf.save(make(1))
    assert list(shelf.load("model")) == ["model"]
    expected = {"model": OrderedDict({"head.bias": torch.ones(2)}), "info": {"seen": [None, 1]}}
    assert_same(shelf.load(["model.head.bias", "info.seen.1"]), expected)
    with pytest.raises(tierctl.UsageError, match="'modle'"):
        shelf.load("modle")


def test_a_path_must_be_text(shelf):
    shelf.save({3: "three"})
    with pytest.raises(tierctl.UsageError, match="a path is text"):
        shelf.load(3)
    assert shelf.load("3") == {3: "three"}


def test_bytes_that_are_not_selected_are_not_read(shelf):
    shelf.save({"small": torch.ones(3), "large": torch.ones(1 << 20)})
    with open(shelf.part, "r+b") as part:
        part.seek(-1, 2)
        part.write(b"\xff")
    assert_same(shelf.load("small"), {"small": torch.ones(3)})
    with pytest.raises(tierctl.Corrupt):
        shelf.load("large")
