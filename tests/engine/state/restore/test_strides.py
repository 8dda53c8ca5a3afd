"""Dense tensors come back with their strides, which decide the order of a kernel's sums."""

import pytest
import torch
from torch import nn, optim

from support.shelf import shelf_fixture
from support.training import assert_same

shelf = shelf_fixture()


def channels_last(*shape):
    return torch.empty(shape, memory_format=torch.channels_last).normal_()


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


def test_new_tensors_and_loaded_ones_have_the_saved_strides(shelf):
    saved = {
        "transposed": torch.randn(8, 3).t(),
        "permuted": torch.randn(2, 3, 4).permute(2, 0, 1),
        "channels last": channels_last(2, 3, 4, 5),
        "pointwise": channels_last(4, 3, 1, 1),
        "row-major": torch.randn(3, 8),
    }
    shelf.save(saved)
    for found in (shelf.restore(dict.fromkeys(saved)), shelf.load()):
        assert_same(found, saved)
        assert [t.stride() for t in found.values()] == [t.stride() for t in saved.values()]


def test_a_view_with_gaps_comes_back_dense_and_a_live_tensor_keeps_its_strides(shelf):
    saved, live = {"gaps": torch.randn(4, 6)[:, ::2], "filled": torch.randn(4, 4).t()}, torch.zeros(4, 4)
    shelf.save(saved)
    found = shelf.restore({"gaps": None, "filled": live})
    assert_same(found, saved)
    assert found["gaps"].is_contiguous() and found["filled"] is live and live.is_contiguous()


@pytest.mark.parametrize("width", [8, 600])
def test_an_object_gets_its_tensor_with_the_saved_strides(shelf, width):
    saved = Holder(torch.randn(width, width).t())
    assert shelf.round_trip(saved, Holder(torch.zeros(width, width))).tensor.stride() == (1, width)


@pytest.mark.parametrize("transposed", ["parameter", "state"])
def test_optimizer_state_keeps_strides_that_are_not_its_parameters(shelf, transposed):
    def make():
        model = nn.Linear(8, 8, bias=False)
        model.weight.data = model.weight.data.t() if transposed == "parameter" else model.weight.data
        return {"model": model, "optim": optim.SGD(model.parameters(), momentum=0.9)}

    saved, momentum = make(), torch.randn(8, 8).t() if transposed == "state" else torch.randn(8, 8)
    saved["optim"].state[saved["model"].weight] = {"momentum_buffer": momentum}
    shelf.save(saved)
    (state,) = shelf.restore(make())["optim"].state.values()
    assert torch.equal(state["momentum_buffer"], momentum)
    assert state["momentum_buffer"].stride() == momentum.stride()


def test_moments_follow_a_model_that_has_changed_its_memory_format(shelf):
    model = nn.Conv2d(3, 4, 2, bias=False)
    saved = {"model": model, "optim": optim.Adam(model.parameters())}
    model(torch.ones(1, 3, 3, 3)).sum().backward()
    saved["optim"].step()
    shelf.save(saved)
    model.to(memory_format=torch.channels_last)
    resumed = shelf.restore({"model": model, "optim": optim.Adam(model.parameters())})
    assert resumed["optim"].state[model.weight]["exp_avg"].stride() == model.weight.stride()
