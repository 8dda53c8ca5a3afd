"""A module's own loading code and hooks decide what fits it."""

import sys

import pytest
import torch
from torch import nn

import tierctl
from support.shelf import shelf_fixture
from support.training import assert_same, frozen, stepped_twice

shelf = shelf_fixture()


class Growing(nn.Module):
    """Takes any table that it is given."""

    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table = torch.empty_like(state[prefix + "table"])
        super()._load_from_state_dict(state, prefix, *rest)


class Hooked(nn.Linear):
    """Its hook changes nothing."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.register_load_state_dict_pre_hook(lambda *_: None)


class Scaled(nn.Linear):
    """Saves a value that it does not load."""

    def __init__(self, scale):
        super().__init__(2, 2)
        self.scale = torch.tensor(scale)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = self.scale.clone()


@pytest.mark.parametrize("table", [torch.zeros(0), torch.zeros(3), None], ids=["shape", "dtype", "none"])
def test_a_module_takes_a_buffer_that_it_has_no_room_for_yet(shelf, table):
    saved = nn.Sequential(nn.Linear(2, 2), Growing(torch.arange(3)))
    live = nn.Sequential(nn.Linear(2, 2), Growing(table))
    assert_same(shelf.round_trip(saved, live).state_dict(), saved.state_dict())


def test_a_hook_around_a_layer_may_resize_its_parameter(shelf):
    def resize(model, state, *_):
        model[0].weight.data = torch.empty_like(state["0.weight"])

    def make(rows):
        model = nn.Sequential(nn.Embedding(rows, 2))
        model.register_load_state_dict_pre_hook(resize)
        return {"optim": torch.optim.Adam(model.parameters()), "model": model}

    saved = make(5)
    saved["model"](torch.arange(5)).sum().backward()
    saved["optim"].step()
    shelf.save(saved)
    assert_same(frozen(shelf.restore(make(1))), frozen(saved))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_hook_may_rename_keys(shelf):
    saved = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)))
    live = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    assert torch.equal(shelf.round_trip(saved, live)(batch := torch.randn(4)), saved(batch))


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (nn.Linear(2, 2), Hooked(2, 3), "size mismatch for weight"),
        (nn.Linear(2, 2), Hooked(2, 2, dtype=torch.half), r"value\.weight is torch\.float32 .*float16 here"),
        (nn.Linear(2, 2), Hooked(2, 2, bias=False), r"has value\.bias, which value lacks; .* skip="),
        (nn.Linear(2, 2, bias=False), Hooked(2, 2), r"has no value\.bias; .* skip="),
        (nn.BatchNorm1d(2), nn.BatchNorm1d(3), r"value\.weight has shape \[2\]"),
    ],
    ids=["shape", "dtype", "unexpected", "missing", "torch's own code"],
)
def test_what_the_loading_code_does_not_take_is_still_refused(shelf, saved, live, message):
    with pytest.raises(tierctl.Mismatch, match=message):
        shelf.round_trip(saved, live)


def test_a_value_that_is_saved_and_never_loaded_must_be_right_already(shelf):
    saved = Scaled(2.0)
    assert_same(shelf.round_trip(saved, Scaled(2.0)).state_dict(), saved.state_dict())
    with pytest.raises(tierctl.Mismatch, match=r"does not load that; .* skip=\['value\.scale'\]"):
        shelf.restore({"value": Scaled(3.0)})
    assert torch.equal(shelf.restore({"value": Scaled(3.0)}, skip="value.scale")["value"].bias, saved.bias)


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_a_model_with_4_bit_weights_resumes_exactly(shelf, nested, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # With it, bitsandbytes would download a kernel.
    bnb = pytest.importorskip("bitsandbytes")

    def make(seed):
        torch.manual_seed(seed)
        base = bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4", compress_statistics=nested)
        model = nn.Sequential(nn.Linear(64, 64), base.to("cpu"))
        assert base.weight.dtype == torch.uint8
        return {"model": model, "optim": torch.optim.AdamW(model[0].parameters())}

    stepped_twice(saved := make(0))
    shelf.save(saved)
    assert_same(stepped_twice(shelf.restore(make(1))), stepped_twice(saved))
