"""What DeepSpeed manages is refused outside its engine. The fakes have its class names and its attributes."""

import sys
from types import ModuleType

import pytest
import torch
from torch import nn

import tierctl
from support.shelf import shelf_fixture

shelf = shelf_fixture()


class DeepSpeedEngine(nn.Module):
    __module__ = "deepspeed.runtime.engine"

    def __init__(self):
        super().__init__()
        self.module = nn.Linear(2, 2)


class DeepSpeedOptimizer:
    __module__ = "deepspeed.runtime.base_optimizer"

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Wrapper(torch.optim.Optimizer):
    def __init__(self):
        self.optimizer = DeepSpeedOptimizer()


def marked(attribute):
    layer = nn.Linear(2, 2)
    setattr(layer.weight, attribute, None)
    return layer


MANAGED = {
    "engine in a module": lambda: nn.Sequential(DeepSpeedEngine()),
    "optimizer": DeepSpeedOptimizer,
    "wrapped optimizer": Wrapper,
    "partitioned module": lambda: marked("ds_id"),
    "partitioned parameter": lambda: marked("ds_id").weight,
    "module with master weights": lambda: marked("_hp_mapping"),
}


@pytest.mark.parametrize("name", MANAGED)
def test_a_save_is_refused_with_the_way_that_works(shelf, name):
    with pytest.raises(
        tierctl.Unsupported, match=r"value\S* is a .*DeepSpeed.* put the engine into the state"
    ):
        shelf.save({"value": MANAGED[name]()})


def test_a_restore_into_a_module_with_an_engine_is_refused_too(shelf):
    with pytest.raises(tierctl.Mismatch, match=r"value\.0 is a DeepSpeed engine in a module"):
        shelf.round_trip(nn.Linear(2, 2), nn.Sequential(DeepSpeedEngine()))


def test_empty_weights_are_refused_only_beside_deepspeed(shelf, monkeypatch):
    partitioned = {"model": {"head.weight": torch.empty(0)}}
    shelf.save(partitioned)
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.zero.stage3", ModuleType("stage3"))
    with pytest.raises(tierctl.Unsupported, match=r"model\.head\.weight is empty"):
        shelf.save(partitioned)
    shelf.save({"model": marked("_hp_mapping").state_dict(), "table": torch.empty(0)})
