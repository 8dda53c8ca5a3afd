"""`resize` fills the overlap of a tensor, and of its optimizer state, which is neutral elsewhere."""

import pytest
import torch
from torch import nn, optim

import tierctl
from support.changed_models import by_name, expected_after, fresh, layers, state_of, trained
from support.shelf import shelf_fixture
from support.training import assert_same

shelf = shelf_fixture()


@pytest.mark.parametrize("shape", [(5, 4, 2), (2, 4, 2), (3, 6, 1), (1, 9, 7), (3, 0, 2)])
@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: tierctl.Shard(t, t.shape)], ids=["tensor", "shard"])
def test_the_overlap_is_filled_and_the_rest_is_kept(shelf, shape, wrap):
    shelf.save({"w": (saved := torch.randn(3, 4, 2))})
    expected = (live := torch.randn(shape[::-1]).permute(2, 1, 0)).clone()
    overlap = tuple(map(slice, map(min, saved.shape, shape)))
    expected[overlap] = saved[overlap]
    shelf.restore({"w": wrap(live)}, resize="w")
    assert torch.equal(live, expected) and shelf.checkpointer.restored.resized == ["w"]


@pytest.mark.parametrize("rows", [9, 3])
@pytest.mark.parametrize("path", ["model.embed.weight", "model.head.weight"])
def test_either_name_of_tied_weights_resizes_them_and_their_moments(shelf, rows, path):
    shelf.save(saved := trained(tied=True, embed=6, a=4, head=6))
    before = by_name(state := fresh(tied=True, embed=rows, a=4, head=rows))
    shelf.restore(state, resize=[path, "model.head.bias"])
    assert shelf.checkpointer.restored.resized == [
        "model.embed.weight",
        "model.head.bias",
        "model.head.weight",
    ]
    assert_same(by_name(state), expected_after(by_name(saved), before))
    assert state["model"]["head"].weight is state["model"]["embed"].weight
    trained(state)


OPTIMIZERS = {
    "Adam": {"amsgrad": True},
    "AdamW": {"fused": True},
    "SGD": {"momentum": 0.9},
    "NAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adagrad": {"initial_accumulator_value": 0.25},
    "Rprop": {"lr": 0.125},
    "ASGD": {},
    "Adafactor": {},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_new_rows_have_what_a_new_optimizer_starts_with(shelf, name):
    def make(seed, rows):
        return state_of(layers(seed, a=rows), getattr(optim, name), **OPTIMIZERS[name])

    shelf.save(saved := trained(make(0, 4)))
    start = by_name(state := make(1, 6))["a.weight"]["value"][4:]
    found, old = by_name(shelf.restore(state, resize="model.a"))["a.weight"], by_name(saved)["a.weight"]
    neutral = {"value": start, "ax": start, "sum": 0.25, "step_size": 0.125}
    assert found.keys() == old.keys()
    for key, tensor in found.items():
        is_per_row = tensor.ndim and len(old[key]) == 4
        assert torch.equal(tensor[:4] if is_per_row else tensor, old[key]), key
        assert not is_per_row or (len(tensor) == 6 and (tensor[4:] == neutral.get(key, 0)).all()), key
    weight = trained(state)["model"]["a"].weight
    assert weight.isfinite().all() and (weight[4:] != start).any()


def test_state_of_another_form_is_refused(shelf):
    (saved := trained(a=4))["optim"].state[saved["model"]["a"].weight]["absmax"] = torch.ones(2)
    shelf.save(saved)
    with pytest.raises(tierctl.Mismatch, match=r"its state cannot be resized.* skip=\['optim'\]"):
        shelf.restore(fresh(a=6), resize="model.a")


def test_a_tensor_in_an_object_or_behind_a_load_hook_is_resized(shelf):
    class Average:
        def __init__(self, size):
            self.state = {"shadow": torch.randn(size)}
            self.state_dict, self.load_state_dict = self.state.copy, self.state.update

    shelf.save(saved := {"ema": Average(2), "model": nn.Linear(2, 2)})
    state = {"ema": Average(3), "model": nn.Linear(3, 2)}
    state["model"].register_load_state_dict_pre_hook(lambda *_: None)
    shelf.restore(state, resize=["ema", "model"])
    assert len(state["ema"].state["shadow"]) == 3
    assert torch.equal(state["ema"].state["shadow"][:2], saved["ema"].state["shadow"])
    assert torch.equal(state["model"].weight[:, :2], saved["model"].weight)


@pytest.mark.parametrize(
    ("live", "path", "error", "message"),
    [
        (torch.zeros(3, 2), "ww", tierctl.UsageError, "state has no 'ww', which resize names"),
        (torch.zeros(2, 2), "w.weight", tierctl.UsageError, "state has no 'w.weight'"),
        (torch.zeros(6), "w", tierctl.Mismatch, r"shape \[2, 2\] .* \[6\] here; .* skip=\['w'\]"),
        (torch.zeros(3, 2).half(), "w", tierctl.Mismatch, "float32 in the checkpoint and torch.float16 here"),
    ],
)
def test_what_cannot_be_resized_is_an_error(shelf, live, path, error, message):
    shelf.save({"w": torch.ones(2, 2)})
    with pytest.raises(error, match=message):
        shelf.restore({"w": live}, resize=[path])
    assert not live.any()
