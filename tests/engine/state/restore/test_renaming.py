"""`rename` moves saved values to their present paths, and optimizer state goes with them."""

import pytest
import torch
from torch import nn, optim

import tierctl
from support.changed_models import by_name, expected_after, fresh, layers, moved, trained
from support.shelf import shelf_fixture
from support.training import assert_same, frozen

shelf = shelf_fixture()


@pytest.mark.parametrize(
    ("names", "order"),
    [({"c": "head"}, "head a b"), ({"a": "b", "b": "a"}, "a b c"), ({"a": "b", "b": "c", "c": "d"}, "b c d")],
    ids=["one", "swap", "chain"],
)
@pytest.mark.parametrize("leaves", [[""], [".weight", ".bias"]], ids=["prefixes", "tensors"])
def test_weights_and_moments_move_together(shelf, names, order, leaves):
    shelf.save(saved := trained(a=4, b=4, c=4))
    before = by_name(state := fresh(**dict.fromkeys(order.split(), 4)))
    rename = {f"model.{old}{leaf}": f"model.{new}{leaf}" for old, new in names.items() for leaf in leaves}
    shelf.restore(state, rename=rename)
    assert_same(by_name(state), expected_after(moved(by_name(saved), **names), before))


def test_a_layer_is_inserted_under_an_old_name(shelf):
    shelf.save(saved := trained(a=4, b=4))
    before = by_name(state := fresh(a=4, b=4, c=4))
    shelf.restore(state, rename={"model.b": "model.c"}, strict=False)
    assert shelf.checkpointer.restored.missing == ["model.b.bias", "model.b.weight"]
    assert_same(by_name(state), expected_after(moved(by_name(saved), b="c"), before))


def test_a_layer_that_another_replaces_is_unexpected(shelf):
    shelf.save(saved := trained(a=4, b=4, c=4))
    before = by_name(state := fresh(a=4, b=4))
    with pytest.raises(tierctl.Mismatch, match=r"model.b.weight, which rename replaces.*strict=False"):
        shelf.restore(state, rename={"model.c": "model.b"})
    shelf.restore(state, rename={"model.c": "model.b"}, strict=False)
    assert shelf.checkpointer.restored.unexpected == ["model.b.bias", "model.b.weight"]
    assert_same(by_name(state), expected_after(moved(by_name(saved), b="gone", c="b"), before))


PLACES = {
    "top-level key": (lambda model: {"net": model}, {"model": "net"}),
    "wrapped": (lambda model: {"model": nn.ModuleDict({"body": model})}, {"model": "model.body"}),
    "list": (lambda model: {"nets": [model]}, {"model": "nets.0"}),
    "split": (
        lambda model: {"a": model["a"], "rest": {"b": model["b"]}},
        {"model.a": "a", "model.b": "rest.b"},
    ),
    "nested rules": (
        lambda model: {"net": nn.Sequential(*model.values())},
        {"model": "net", "model.a": "net.0", "model.b": "net.1"},
    ),
    "state dict": (lambda model: {"weights": model.state_dict()}, {"model": "weights"}),
}


@pytest.mark.parametrize("name", PLACES)
def test_values_move_between_containers_and_back(shelf, name):
    place, rename = PLACES[name]
    shelf.save(saved := trained(a=4, b=3))
    there, back = fresh(a=4, b=3), fresh(a=4, b=3)
    state = shelf.restore({"opt": there["optim"], **place(there["model"])}, rename=rename | {"optim": "opt"})
    assert_same(by_name(there), by_name(saved))
    shelf.save(state)
    shelf.restore(back, rename={new: old for old, new in rename.items()} | {"opt": "optim"})
    assert_same(by_name(back), by_name(saved))


def test_items_of_a_list_change_places(shelf):
    shelf.save({"values": [torch.ones(1), torch.zeros(1)]})
    state = {"values": [torch.full([1], 5.0) for _ in range(3)]}
    shelf.restore(state, rename={"values.0": "values.2"}, strict=False)
    assert [value.item() for value in state["values"]] == [5, 0, 1]


def test_one_top_level_key_takes_the_place_of_another(shelf):
    shelf.save({"model": layers(0, a=4), "ema": (ema := layers(1, a=4))})
    assert_same(
        frozen(shelf.restore({"model": layers(2, a=4)}, rename={"ema": "model"}))["model"], ema.state_dict()
    )


def test_names_of_wrappers_do_not_matter_and_the_groups_keep_their_present_names(shelf):
    def make(name):
        model = torch.compile(layers(0, **{name: 4}), backend="eager")
        return {"model": model, "optim": optim.AdamW(model.named_parameters())}

    shelf.save(make("fc"))
    for rename in [{"model.fc": "model.head"}, {"model._orig_mod.fc": "model._orig_mod.head"}]:
        (group,) = shelf.restore(make("head"), rename=rename)["optim"].param_groups
        assert group["param_names"] == ["_orig_mod.head.weight", "_orig_mod.head.bias"]


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"model.fcc": "model.head"}, "checkpoint has no 'model.fcc'"),
        ({"model.f": "model.head"}, "checkpoint has no 'model.f'"),
        ({"model.fc": "model.haed"}, "state has no 'model.haed'"),
        ({"model.head": "model.fc"}, "state has no 'model.fc'.* saved paths to present ones"),
        ({"fc": "head"}, "state has no 'head'"),
        ({"model.a": "model.b", "model.bb": "model.a"}, "checkpoint has no 'model.bb'"),
        ({"model.fc": "model.head", "model.a": "model.head"}, "to two saved values"),
        (["model.fc"], "rename maps saved paths"),
        ({"model.fc": None}, "is text"),
        ({"model.fc.": "model.head."}, "is text"),
    ],
)
def test_a_wrong_rename_is_an_error_even_if_not_strict(shelf, rename, message):
    shelf.save(trained(a=4, b=4, fc=4))
    before = frozen(state := fresh(a=4, b=4, head=4))
    with pytest.raises(tierctl.UsageError, match=message):
        shelf.restore(state, rename=rename, strict=False)
    assert_same(frozen(state), before)
