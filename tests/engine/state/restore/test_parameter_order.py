"""Optimizer state goes to the parameter of the same name, in whatever order the layers are declared."""

from argparse import Namespace

import pytest
import torch
from fuzz.forging import content_of, rewrite
from torch import nn, optim

import tierctl
from support.shelf import shelf_fixture
from support.training import assert_same

shelf = shelf_fixture()


class Holder:
    def __init__(self, show):
        self.state_dict = show

    def load_state_dict(self, state):
        pass


def layers(order, *, tied=False):
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in order})
    if tied:
        model["a"].weight = model["b"].weight
    return model


def train(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model["b"](model["a"](torch.ones(8)).tanh()).square().sum()
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    return dict(sorted((name, value.clone()) for name, value in model.state_dict().items()))


PLACES = {
    "top": lambda model: model,
    "list": lambda model: [{"net": model}],
    "namespace": lambda model: Namespace(net=model),
    "object": lambda model: Holder(lambda: {"net": model}),
    "state dict": lambda model: model.state_dict(),
    "parameters": lambda model: dict(model.named_parameters()),
}


@pytest.mark.parametrize(("place", "tied"), [*((place, False) for place in PLACES), ("top", True)])
def test_layers_in_another_order_get_their_own_moments(shelf, place, tied):
    def make(order):
        model = layers(order, tied=tied)
        return model, optim.Adam(model.named_parameters() if tied else model.parameters())

    saved, resumed = make("ab"), make("ba")
    train(*saved)
    shelf.save({"optim": saved[1], "model": PLACES[place](saved[0])})
    shelf.restore({"optim": resumed[1], "model": PLACES[place](resumed[0])})
    assert_same(train(*resumed), train(*saved))


def test_a_parameter_outside_the_state_keeps_its_place_among_the_others(shelf):
    def make(order):
        model, extra = layers(order), nn.Parameter(torch.ones(8))
        return {"model": model, "optim": optim.Adam([extra, *model.parameters()])}, extra

    (saved, extra), (resumed, other) = make("ab"), make("ba")
    train(*saved.values())
    saved["optim"].state[extra] = {"step": torch.tensor(7.0)}
    shelf.save(saved)
    shelf.restore(resumed)
    assert resumed["optim"].state[other]["step"] == 7
    assert_same(train(*resumed.values()), train(*saved.values()))


UNFIT = {
    "another order": lambda model: optim.LBFGS(model.parameters(), max_iter=2),
    "other groups": lambda model: optim.Adam([{"params": layer.parameters()} for layer in model.values()]),
    "other parameters": lambda model: optim.Adam(next(iter(model.values())).parameters()),
}


@pytest.mark.parametrize("why", UNFIT)
def test_state_that_cannot_follow_its_parameters_is_refused(shelf, why):
    saved, resumed = ({"model": (m := layers(order)), "optim": UNFIT[why](m)} for order in ("ab", "ba"))
    train(*saved.values())
    shelf.save(saved)
    with pytest.raises(tierctl.Mismatch, match=rf"{why} than .* skip=\['optim'\]"):
        shelf.restore(resumed)


def test_renamed_layers_are_matched_by_position(shelf):
    saved, renamed = (
        {"model": (m := layers(order)), "optim": optim.Adam(m.parameters())} for order in ("ab", "cd")
    )
    train(*saved.values())
    shelf.save(saved)
    assert_same(shelf.restore(renamed, skip="model")["optim"].state_dict(), saved["optim"].state_dict())


def test_a_record_without_names_is_matched_by_position(site):
    saved, resumed = ({"model": (m := layers("ab")), "optim": optim.Adam(m.parameters())} for _ in range(2))
    train(*saved.values())
    with tierctl.Checkpointer(policy := site.policy(nvme={})) as ckpt:
        ckpt.save(1, saved)
    (path,) = site.root("nvme").glob("run/step-*/part-*.json")
    content = content_of(path)
    assert content["state"]["tree"][2][1].pop()[0] == "model.a.weight"
    rewrite(path, content)
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(resumed)
    assert_same(train(*resumed.values()), train(*saved.values()))
