"""A save reuses the last one's layout only if nothing but values and addresses has changed."""

import gc
import sys
import weakref
from functools import wraps
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import tierctl
from support.ranks import results_of
from tierctl.engine.state.flatten.flat_state import FlatState

CHANGES = {
    "values": lambda t: t + 1,
    "shape": lambda t: t.reshape(3, 2),
    "rank": lambda t: t[None],
    "dtype": lambda t: t.view(torch.int32),
    "strides": lambda t: t.T.contiguous().T,
    "neg bit": torch._neg_view,
    "gradient": lambda t: t.clone().requires_grad_(),
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
    "sparse": lambda t: t.to_sparse(),
    "quantized": lambda t: torch.quantize_per_tensor(t, 0.1, 0, torch.qint8),
    "nested": lambda t: torch.nested.nested_tensor([t[0], t[1, :1]]),
    "number": lambda t: 5,
}


def new_state():
    return {
        "weights": {f"w{number}": torch.rand(2, 3) for number in range(20)},
        "alone": {"w": torch.rand(2, 3)},
        "moments": {number: {"mean": torch.rand(2, 3), "square": torch.rand(2, 3)} for number in range(20)},
    }


def stored_by(saver, state):
    try:
        snapshot = saver._snapshot_of(state, None)
    except tierctl.Unsupported as error:
        return str(error)
    blocks = [bytes(block.data) for block in snapshot.blocks(snapshot.new_buffers())]
    return repr(snapshot.metadata.description), blocks, snapshot.cache.parameters.is_trainable


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_changed_state_is_stored_as_by_a_job_that_has_saved_nothing(site):
    def replace(change, where, key):
        return lambda state: where(state).update({key: change(where(state)[key])})

    places = [
        (lambda s: s["weights"], "w7"),
        (lambda s: s["alone"], "w"),
        (lambda s: s["moments"][3], "mean"),
    ]
    edits = [replace(change, *place) for change in CHANGES.values() for place in places]
    edits += [
        lambda state: state["weights"].update(w3=state["weights"]["w4"]),
        lambda state: state["weights"].update(w3=state["weights"].pop("w3")),
        lambda state: state["weights"]["w3"].t_(),
        lambda state: state["alone"].update(other=torch.rand(2, 3)),
        lambda state: state["moments"][4].update(extra=state["moments"][5].pop("mean")),
        lambda state: state.update(moments={key or False: item for key, item in state["moments"].items()}),
    ]
    with tierctl.Checkpointer(site.policy(nvme={})) as ckpt:
        saver = ckpt._runtime.saver
        for edit in edits:
            stored_by(saver, state := new_state())
            edit(state)
            reusing = stored_by(saver, state)
            saver._cache = None
            assert reusing == stored_by(saver, state)


def test_an_unchanged_dict_is_not_walked_again():
    first = FlatState(new_state())
    second = FlatState(state := new_state(), first.dicts)

    assert len(second.dicts) == 2
    assert all(second.dicts[place] is known for place, known in first.dicts.items())
    assert (second.tree, second.paths) == (first.tree, first.paths)
    assert second.tensors[-1] is state["moments"][19]["square"]


class Renaming(nn.Linear):
    prefix = ""

    @wraps(nn.Module._save_to_state_dict)
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix + self.prefix, keep_vars)


def new_model():
    return nn.Sequential(nn.Linear(4, 4), nn.Conv2d(2, 3, 2), nn.BatchNorm1d(4), nn.Linear(4, 4))


def doubling(module, state, prefix, _):
    state[prefix + "weight"] = state[prefix + "weight"] * 2


MODULE_CHANGES = {
    "hook": lambda m: m[0].register_state_dict_post_hook(doubling),
    "hook before": lambda m: m[0].register_state_dict_pre_hook(lambda own, *_: own.bias.data.zero_()),
    "method": lambda m: setattr(m[0], "_save_to_state_dict", lambda *_: None),
    "parametrization": lambda m: parametrizations.weight_norm(m[0]),
    "pruning": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "freezing": lambda m: m[0].requires_grad_(False),
    "tie": lambda m: setattr(m[3], "weight", m[0].weight),
    "tied memory": lambda m: setattr(m[3].weight, "data", m[0].weight.data),
    "dtype": lambda m: m.to(torch.bfloat16),
    "strides": lambda m: m.to(memory_format=torch.channels_last),
    "meta": lambda m: m[0].to("meta"),
    "buffer": lambda m: m[0].register_buffer("new", torch.ones(2)),
    "buffer with a gradient": lambda m: m[0].register_buffer("new", m[0].weight.T * 2),
    "sparse buffer": lambda m: setattr(m[2], "running_var", torch.eye(4).to_sparse_csr()),
    "unsaved buffer": lambda m: m[2].register_buffer("running_var", torch.ones(4), persistent=False),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "version": lambda m: setattr(m[2], "_version", 7),
    "shared module": lambda m: m.append(m[0]),
    "wrapper": lambda m: m.add_module("0", nn.DataParallel(m[0])),
    "lazy": lambda m: m.add_module("0", nn.LazyLinear(4)),
    "itself": lambda m: m.append(m),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_changed_module_is_stored_as_by_a_job_that_has_saved_nothing(site):
    cases = {name: (new_model(), change) for name, change in MODULE_CHANGES.items()}
    cases["disguised method"] = Renaming(4, 4), lambda m: setattr(m, "prefix", "new_")
    with tierctl.Checkpointer(site.policy(nvme={})) as ckpt:
        saver = ckpt._runtime.saver
        for name, (model, change) in cases.items():
            state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
            stored_by(saver, state)
            change(model)
            reusing = [stored_by(saver, state), stored_by(saver, state)]
            saver._cache = None
            assert reusing == [stored_by(saver, state)] * 2, name


def test_the_reused_layout_keeps_no_tensor_alive(site, monkeypatch):
    # With that package imported, a save also looks for its models.
    monkeypatch.setitem(
        sys.modules, "transformers", sys.modules.get("transformers", ModuleType("transformers"))
    )
    with tierctl.Checkpointer(site.policy(host={}, nvme={})) as ckpt:
        model = new_model()
        parametrizations.orthogonal(model[0])  # Its new class references the module.
        for step in (1, 2):
            ckpt.save(step, {"model": model, "layer": model[0]}).wait()
        references = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        gc.collect()

        assert not [each for each in references if each() is not None]


@pytest.mark.slow
def test_a_lazy_snapshot_that_is_repeated_ignores_data_that_was_assigned_since(site):
    site.policy(save={"snapshot": "lazy"}, host={}, nvme={})
    program = """
        import threading
        from tierctl.engine.state.snapshot.snapshot import Snapshot

        assigned, rearrange = threading.Event(), Snapshot.rearrange_late
        Snapshot.rearrange_late = lambda *arguments: (assigned.wait(), rearrange(*arguments))
        shared = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(4))
        own = torch.nn.Linear(2048, 2048)
        state = {"shared": shared, "own": own, "optim": torch.optim.SGD(own.parameters())}
        moment = state["optim"].state[own.weight]["momentum_buffer"] = torch.ones(2048, 2048)
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, state).wait()
            shared.module.weight.data += rank
            own.weight.data.add_(1)
            moment.add_(1)
            expected = own.weight.detach().clone()
            ckpt.save(2, state)
            own.weight.data = moment.data = torch.empty(0)
            assigned.set()
            ckpt.wait()
            own.weight.data, moment.data = torch.zeros_like(expected), torch.zeros_like(expected)
            ckpt.restore(state)
            moment = state["optim"].state[own.weight]["momentum_buffer"]
            result = moment.unique().tolist(), torch.equal(own.weight, expected)
    """
    assert results_of(site, "aa", program) == [([2], True)] * 2
