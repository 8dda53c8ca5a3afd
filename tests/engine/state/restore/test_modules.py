import copy

import pytest
import torch
from torch import nn

import tierctl
from support.shelf import shelf_fixture
from support.training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta state|reduce_range|quant_min)")

shelf = shelf_fixture()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
        self.head.weight = self.embed.weight

    def forward(self, batch):
        return self.head(self.embed(batch))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.seen = []

    def forward(self, batch):
        self.seen.append(batch.sum())
        return super().forward(batch) * sum(self.seen)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Doubling(nn.Linear):
    """Its state dict holds copies, so that filling those restores nothing."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"] * 2))
        self.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(bias=state["bias"] / 2))


class Graph(nn.Module):
    def __init__(self, convert):
        super().__init__()
        self.register_buffer("edges", convert(torch.randn(4, 4).relu()))

    def forward(self, batch):
        return batch @ self.edges.to_dense()


def observed():
    config = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.nn.qat.Linear(4, 4, qconfig=config)


MODELS = {
    "tied": Tied,
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
    "extra state": Counting,
    "hooks": Doubling,
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(4, 4)),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "averaged": lambda: torch.optim.swa_utils.AveragedModel(nn.Linear(4, 4)),
    "scripted": lambda: torch.jit.script(nn.Linear(4, 4)),
    "coo buffer": lambda: Graph(torch.Tensor.to_sparse),
    "csr buffer": lambda: Graph(torch.Tensor.to_sparse_csr),
    "observed": observed,
    "quantized": lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_restored_model_computes_the_same(shelf, name):
    if name == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    torch.manual_seed(0)
    saved, live, batch = MODELS[name](), MODELS[name](), torch.randn(5, 4)
    saved(torch.randn(5, 4))
    parameters = list(live.parameters())
    assert shelf.round_trip(saved, live) is live
    assert_same(live.eval()(batch), saved.eval()(batch))
    assert list(map(id, live.parameters())) == list(map(id, parameters))


def test_load_gives_a_state_dict_that_torch_accepts(shelf):
    model = nn.Sequential(Tied(), nn.BatchNorm1d(4), nn.utils.spectral_norm(nn.Linear(4, 4)))
    shelf.save({"model": model})
    loaded = shelf.load()["model"]
    assert_same(loaded, model.state_dict())
    assert loaded._metadata == model.state_dict()._metadata
    assert loaded["0.head.weight"].data_ptr() == loaded["0.embed.weight"].data_ptr()


def test_a_saved_state_dict_fills_its_model(shelf):
    saved = Tied()
    assert_same(shelf.round_trip(saved.state_dict(), Tied()).state_dict(), saved.state_dict())


def test_a_load_hook_sees_the_restored_weights(shelf):
    saved, live, seen = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)), []
    live[0].register_load_state_dict_post_hook(lambda layer, _: seen.append(layer.bias.tolist()))
    shelf.round_trip(nn.Sequential(saved), live)
    assert seen == [saved.bias.tolist()]


def test_a_model_may_leave_frozen_weights_out_of_its_state(shelf):
    class Adapter(nn.Linear):
        def state_dict(self):
            return {"bias": super().state_dict()["bias"]}

    saved, live = Adapter(2, 2), Adapter(2, 2)
    weight = live.weight.clone()
    shelf.round_trip(saved, live)
    assert torch.equal(live.bias, saved.bias) and torch.equal(live.weight, weight)


@pytest.fixture(scope="module")
def group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    yield
    torch.distributed.destroy_process_group()


def compiled_inside(model):
    model[1] = torch.compile(model[1], backend="eager")
    return model


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "compiled inside": compiled_inside,
    "ddp": nn.parallel.DistributedDataParallel,
    "both": lambda model: torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager"),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_may_come_or_go_between_save_and_restore(shelf, group, name):
    first, second, third = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(3))
    first(torch.randn(5, 4))
    wrapped = shelf.round_trip(first, WRAPPERS[name](second))
    assert_same(shelf.round_trip(wrapped, third).state_dict(), first.state_dict())


def test_a_layer_that_is_really_named_module_keeps_its_own_weights(shelf):
    def make():
        outer = nn.Linear(2, 2)
        outer.module = nn.Linear(2, 2)
        return outer

    saved = make()
    assert_same(shelf.round_trip(saved, make()).state_dict(), saved.state_dict())


def layers(*last):
    return nn.Sequential(nn.Linear(600, 600), *last)


MISMATCHES = {
    "shape": (lambda: layers(nn.Linear(2, 3)), r"model\.1\.weight has shape \[2, 2\] .* and \[3, 2\] here"),
    "dtype": (lambda: layers(nn.Linear(2, 2).half()), r"model\.1\.weight is torch\.float32 .*float16 here"),
    "missing": (lambda: layers(nn.Linear(2, 2), nn.PReLU()), r"has no model\.2\.weight"),
    "unexpected": (lambda: layers(nn.Linear(2, 2, bias=False)), r"has model\.1\.bias, which model lacks"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_is_an_error_before_anything_is_changed(shelf, name):
    make, message = MISMATCHES[name]
    shelf.save({"epoch": 3, "seen": [1], "ema": torch.ones(2), "model": layers(nn.Linear(2, 2))})
    state = {"epoch": 0, "seen": [], "ema": torch.zeros(2), "model": make()}
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(tierctl.Mismatch, match=message):
        shelf.restore(state)
    assert_same(state.pop("model").state_dict(), before)
    assert_same(state, {"epoch": 0, "seen": [], "ema": torch.zeros(2)})


def test_a_lazy_model_refuses_another_dtype(shelf):
    with pytest.raises(tierctl.Mismatch, match=r"value\.weight is torch\.float64"):
        shelf.round_trip(nn.Linear(2, 2).double(), nn.LazyLinear(2))


def test_a_model_on_the_meta_device_is_filled_once_it_has_memory(shelf):
    saved, live = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")
    with pytest.raises(tierctl.Mismatch, match="to_empty"):
        shelf.round_trip(saved, live)
    shelf.restore({"value": live.to_empty(device="cpu")})
    assert_same(live.state_dict(), saved.state_dict())


@pytest.mark.parametrize("saved", [3, torch.ones(2), [1]], ids=["number", "tensor", "list"])
@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: {"inner": model}], ids=["bare", "nested"]
)
def test_a_model_is_never_replaced_by_something_else(shelf, saved, wrap):
    with pytest.raises(tierctl.Mismatch, match=r"value is a \w+ here"):
        shelf.round_trip(saved, wrap(nn.Linear(2, 2)))
