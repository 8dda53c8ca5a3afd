"""Adapters for a framework's objects. The fake framework has Accelerate's and Megatron's class names."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import tierctl
from support.ranks import node_policy, outcomes_of, results_of
from support.shelf import shelf_fixture
from tierctl import Shard
from tierctl.engine.state.flatten.state_adapters import StateAdapter

shelf = shelf_fixture()


class Accelerator:
    __module__ = "accelerate.accelerator"

    def __init__(self, order=1):
        self.model = nn.Linear(2, 2)
        self.optimizer = torch.optim.Adam(list(self.model.parameters())[::order])
        self.count = 0

    def step(self):
        self.model(torch.randn(2)).sum().backward()
        self.optimizer.step()
        self.count += 1
        return self


class AcceleratorStateAdapter(StateAdapter):
    weights = "models.0"

    def __init__(self, owner):
        self.owner = owner

    def state_dict(self):
        if self.owner.count < 0:
            raise tierctl.Unsupported("it counts backwards")
        return {"models": [self.owner.model], "optimizer": self.owner.optimizer, "count": self.owner.count}

    def template(self, saved, wanted):
        self.owner.seen = saved, wanted("optimizer")
        return self.state_dict()

    def load_state_dict(self, state):
        self.owner.count = state["count"]


class ShardedBase:
    __module__ = "megatron.core.dist_checkpointing.mapping"

    def __init__(self, key, data):
        self.key, self.data = key, data


class ShardedDict(StateAdapter):
    def __init__(self, value):
        self.leaves = value["layers"]

    def state_dict(self):
        return {leaf.key: Shard(leaf.data, leaf.data.shape) for leaf in self.leaves}

    def load_state_dict(self, state):
        return {"layers": [leaf.data for leaf in self.leaves]}


@pytest.fixture(autouse=True)
def integrations(monkeypatch):
    for name, kind in {"accelerate": AcceleratorStateAdapter, "megatron": ShardedDict}.items():
        monkeypatch.setitem(sys.modules, f"tierctl.engine.integrations.{name}", SimpleNamespace(adapter=kind))
    monkeypatch.setitem(sys.modules, "megatron", ModuleType("megatron"))


def test_nested_objects_are_restored_as_at_the_top_level(shelf):
    saved, live = Accelerator().step(), Accelerator(order=-1)
    assert shelf.round_trip(saved, live) is live and live.count == 1
    for old, new in zip(saved.model.parameters(), live.model.parameters(), strict=True):
        assert torch.equal(old, new)
        assert torch.equal(saved.optimizer.state[old]["exp_avg"], live.optimizer.state[new]["exp_avg"])


def test_an_adapter_creates_tensors_that_training_can_write_to_even_in_inference_mode(shelf):
    class Moments(StateAdapter):
        def state_dict(self):
            return {"mean": torch.ones(2)}

        def load_state_dict(self, state):
            self.tensors = [state["mean"], state["mean"].clone()]

    shelf.save({"value": Moments()})
    with torch.inference_mode():
        live = shelf.restore({"value": Moments()})["value"]
    assert [tensor.add_(1).tolist() for tensor in live.tensors] == [[2, 2], [2, 2]]


def test_the_template_sees_an_outline_and_the_selection(shelf):
    shelf.save({"value": Accelerator().step()})
    live = shelf.restore({"value": Accelerator()}, only="value.models")["value"]
    outline, wants_optimizer = live.seen
    moment = outline["optimizer"]["state"][0]["exp_avg"]
    assert moment.is_meta and moment.shape == (2, 2) and outline["count"] == 1
    assert not (wants_optimizer or live.count or live.optimizer.state)


def test_a_refusal_of_an_adapter_gets_its_path(shelf):
    backwards = Accelerator()
    backwards.count = -1
    with pytest.raises(tierctl.Unsupported, match=r"^value cannot be saved: it counts backwards"):
        shelf.save({"value": backwards})
    with pytest.raises(tierctl.Unsupported, match=r"^value cannot be restored: it counts backwards"):
        shelf.round_trip(Accelerator(), backwards)


def test_a_module_and_an_export_take_the_weights(site):
    saved, module = Accelerator().step(), nn.Linear(2, 2)
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        ckpt.save(1, {"accelerator": saved})
        ckpt.restore({"accelerator": module})
    assert torch.equal(module.weight, saved.model.weight)
    site.cli("export", "1", "--to", "out")
    exported = load_file(site.folder / "out" / "model.safetensors")
    assert exported.keys() == {"weight", "bias"} and torch.equal(exported["bias"], saved.model.bias)


def test_a_value_with_a_frameworks_leaves_is_translated_whole(shelf):
    saved = {"layers": [ShardedBase("a", torch.ones(2)), ShardedBase("b", torch.full((3,), 2.0))]}
    live = {"layers": [ShardedBase("b", torch.zeros(3)), ShardedBase("a", torch.zeros(2))]}
    assert [layer.tolist() for layer in shelf.round_trip(saved, live)["layers"]] == [[2, 2, 2], [1, 1]]


class Flattened(StateAdapter):
    """Trains one flat buffer, and keeps a rounded copy of it."""

    def __init__(self):
        self.master = nn.Parameter(torch.ones(4 << 20))
        self.rounded = self.master.detach().bfloat16()
        self.optimizer = torch.optim.SGD([self.master], lr=1)

    def state_dict(self):
        halves = {"master": self.master.detach().chunk(2), "rounded": self.rounded.chunk(2)}
        return {name: [Shard(half, half.shape) for half in pair] for name, pair in halves.items()}

    def load_state_dict(self, state):
        pass

    def optimizers(self):
        return [self.optimizer]

    def written_after_step(self):
        return [self.rounded]


@pytest.mark.parametrize("name", ["master", "rounded"])
def test_shards_within_the_memory_that_a_step_writes_are_copied_lazily(site, name):
    engine = Flattened()
    engine.master.grad = torch.ones_like(engine.master)
    with tierctl.Checkpointer(site.policy({"snapshot": "lazy"}, host={})) as ckpt:
        ckpt.save(1, {"engine": engine})
        engine.optimizer.step()
        engine.rounded.copy_(engine.master.detach())
        ckpt.wait()
        assert all(half.eq(1).all() for half in tierctl.load(ckpt.policy)["engine"][name])
        ckpt.save(2, {"engine": engine})
        getattr(engine, name).detach()[-1] = 5  # Only a lazy snapshot can be torn.
        with pytest.raises(tierctl.SaveFailed, match=rf"engine\.{name}\.\d was written to"):
            ckpt.close()


STAGES = """
    from tierctl.engine.state.flatten.state_adapters import ByKey, PerRank, StateAdapter

    class Stage(StateAdapter):
        def __init__(self, fill):
            self.layers = {f"layer{n}": torch.full((2,), fill * n) for n in range(6) if n % size == rank}
            self.notes = {name: fill * len(self.layers) and f"of {name}" for name in self.layers}
            self.seed = fill * (rank + 1)

        def state_dict(self):
            seed = PerRank(lambda: self.seed, lambda seed: setattr(self, "seed", seed))
            shards = {name: tierctl.Shard(layer, (2,)) for name, layer in self.layers.items()}
            return {"layers": shards, "notes": ByKey(self.notes), "seed": seed}

        def load_state_dict(self, state):
            assert state["layers"].keys() == self.layers.keys()
            self.notes = state["notes"]

    with tierctl.Checkpointer(policy) as ckpt:
        if size == 2:
            ckpt.save(1, {"stage": Stage(1)})
        ckpt.restore({"stage": (stage := Stage(0))})
        assert_same(stage.layers, Stage(1).layers)
        assert stage.notes == Stage(1).notes
        result = stage.seed
"""


@pytest.mark.slow
def test_each_rank_gets_its_own_keys_and_per_rank_values_only_at_the_same_layout(site):
    node_policy(site, lustre={})
    assert results_of(site, "aa", STAGES) == [1, 2]
    outcomes = outcomes_of(site, "aaa", STAGES)
    assert [outcome.result for outcome in outcomes] == [0, 0, 0], outcomes[0].traceback
    assert any("each with its own stage.seed" in warning for warning in outcomes[0].warnings)
