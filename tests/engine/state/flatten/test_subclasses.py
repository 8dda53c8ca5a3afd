"""Tensor subclasses with `__tensor_flatten__`, and the quantized state of bitsandbytes.

tests/frameworks/torchao has the same for torchao's classes, and inside DTensors.
"""

import sys

import pytest
import torch
from torch import nn

import tierctl
from support.shelf import shelf_fixture
from support.training import assert_same, stepped_twice

shelf = shelf_fixture()


class Wrapper(torch.Tensor):
    """Supports only what a state dict needs. `copies` makes its `detach` clone the inner tensors."""

    def __new__(cls, inner, settings=None, copies=False):
        return cls._make_wrapper_subclass(cls, next(iter(inner.values())).shape, dtype=torch.float32)

    def __init__(self, inner, settings=None, copies=False):
        vars(self).update(inner, names=list(inner), settings=settings, copies=copies)

    def __tensor_flatten__(self):
        return self.names, self.settings

    @classmethod
    def __tensor_unflatten__(cls, inner, settings, size, strides):
        return cls(inner, settings)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        inner = {name: getattr(args[0], name) for name in args[0].names}
        if function is torch.ops.aten.copy_.default:
            for name, tensor in inner.items():
                tensor.copy_(getattr(args[1], name))
            return args[0]
        assert function is torch.ops.aten.detach.default
        inner = {name: tensor.clone() if args[0].copies else tensor for name, tensor in inner.items()}
        return cls(inner, args[0].settings)


def quantized(value, settings=None, **options):
    inner = {"codes": torch.full((4,), value, dtype=torch.int8), "scale": torch.tensor(value / 2)}
    return Wrapper(inner, settings or {"block": 4}, **options)


def layer_with(weight):
    layer = nn.Module()
    layer.weight = nn.Parameter(weight)
    layer.weight.copies = weight.copies
    return layer


@pytest.mark.parametrize("copies", [False, True])
def test_the_inner_tensors_of_a_live_parameter_are_filled(shelf, copies):
    live = layer_with(quantized(0, copies=copies))
    weight, codes = live.weight, live.weight.codes
    shelf.round_trip(layer_with(quantized(3)), live)
    assert live.weight is weight and weight.codes is codes
    assert (codes.tolist(), weight.scale.item()) == ([3] * 4, 1.5)


@pytest.mark.parametrize(
    ("live", "message"),
    [
        (lambda: quantized(0, {"block": 2}), "has metadata.block=4 in the checkpoint and 2 here"),
        (lambda: torch.zeros(4), "is a Wrapper in the checkpoint, but not here"),
        (lambda: Wrapper({"codes": torch.zeros(4).char()}), "has the inner tensors"),
    ],
)
def test_another_quantization_is_a_mismatch(shelf, live, message):
    with pytest.raises(tierctl.Mismatch, match=f"value {message}"):
        shelf.round_trip(quantized(3), live())


def test_a_setting_that_only_one_side_has_is_ignored(shelf):
    assert shelf.round_trip(quantized(3), quantized(0, {"block": 4, "new": True})).scale == 1.5


def test_without_a_live_tensor_it_is_rebuilt_only_from_an_imported_class(shelf, monkeypatch):
    for found in (shelf.round_trip(quantized(3)), shelf.load()["value"]):
        assert (type(found), found.settings, found.scale) == (Wrapper, {"block": 4}, 1.5)
    monkeypatch.setattr(Wrapper, "__module__", "not_imported")
    with pytest.raises(tierctl.Mismatch, match="value is a Wrapper; import not_imported first"):
        shelf.round_trip(quantized(3))
    assert_same(shelf.load()["value"], {"codes": quantized(3).codes, "scale": torch.tensor(1.5)})


def test_a_class_that_could_be_imported_is_not(shelf, monkeypatch, tmp_path):
    (tmp_path / "importable.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Wrapper, "__module__", "importable")
    shelf.save({"value": quantized(3)})
    assert type(shelf.load()["value"]) is dict and "importable" not in sys.modules


def test_metadata_that_cannot_be_saved_needs_a_live_tensor(shelf):
    assert shelf.round_trip(quantized(3, {"round": round}), quantized(0, {"round": round})).scale == 1.5
    with pytest.raises(tierctl.Mismatch, match=r"metadata\.round=round in the checkpoint and abs here"):
        shelf.restore({"value": quantized(0, {"round": abs})})
    with pytest.raises(tierctl.Mismatch, match="give the state such a tensor"):
        shelf.restore({"value": None})


def test_metadata_with_a_tensor_is_refused(shelf):
    with pytest.raises(tierctl.Unsupported, match=r"value cannot be saved: .* among the metadata"):
        shelf.save({"value": quantized(3, {"table": torch.ones(2)})})


def test_a_subclass_around_its_own_values_is_an_ordinary_tensor_unless_it_has_numbers(shelf):
    live = shelf.round_trip(torch.ones(2), Wrapper({"data_": torch.zeros(2)}, {"cast": torch.half}))
    assert live.data_.tolist() == [1, 1]
    assert shelf.round_trip(live, torch.zeros(2)).tolist() == [1, 1]
    assert shelf.round_trip(Wrapper({"data_": torch.ones(2)}, {"scale": 0.5})).settings == {"scale": 0.5}


@pytest.mark.parametrize("name", ["scale", "only"])
def test_a_nan_inside_a_trainable_subclass_is_divergence(site, name):
    layer = layer_with(quantized(3) if name == "scale" else Wrapper({"only": torch.ones(2)}))
    with tierctl.Checkpointer(site.policy(host={"keep": {"last": 2}})) as ckpt:
        ckpt.save(1, {"model": layer})
        getattr(layer.weight, name).fill_(torch.nan)
        ckpt.save(2, {"model": layer})
        assert ckpt.restore({"model": layer}).step == 1
    assert getattr(layer.weight, name).isfinite().all()


@pytest.mark.slow
def test_8_bit_weights_and_optimizer_state_of_bitsandbytes_resume_exactly(shelf, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # With it, bitsandbytes would download a kernel.
    bnb = pytest.importorskip("bitsandbytes")

    def make(seed):
        torch.manual_seed(seed)
        base = bnb.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False).to("cpu")
        model = nn.Sequential(nn.Linear(64, 64), base)
        return {"model": model, "optim": bnb.optim.AdamW8bit(model[0].parameters())}

    stepped_twice(saved := make(0))
    assert saved["model"][1].weight.dtype == torch.int8
    assert saved["optim"].state[saved["model"][0].weight]["state1"].dtype == torch.uint8
    shelf.save(saved)
    assert_same(stepped_twice(shelf.restore(make(1))), stepped_twice(saved))
