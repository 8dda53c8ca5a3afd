import inspect
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import tierctl
from support.shelf import shelf_fixture
from support.training import assert_same, frozen, new_state, train

pytestmark = pytest.mark.filterwarnings("ignore:.*(invariant checks|lr_scheduler.step)")

shelf = shelf_fixture()


def kinds(module, base):
    found = {name: kind for name, kind in vars(module).items() if inspect.isclass(kind) and name[0] != "_"}
    return {name: kind for name, kind in found.items() if issubclass(kind, base) and kind is not base}


def in_groups(parameters):
    first, *rest = parameters
    return optim.AdamW(
        [{"params": rest, "weight_decay": 0.0, "name": "rest"}, {"params": [first], "lr": 0.1}]
    )


OPTIMIZERS = kinds(optim, optim.Optimizer) | {
    "LBFGS": partial(optim.LBFGS, max_iter=3, history_size=4, line_search_fn="strong_wolfe"),
    "momentum": partial(optim.SGD, momentum=0.9, nesterov=True),
    "amsgrad": partial(optim.Adam, amsgrad=True),
    "foreach": partial(optim.AdamW, foreach=True),
    "fused": partial(optim.AdamW, fused=True),
    "fused Adagrad": partial(optim.Adagrad, fused=True),
    "tensor lr": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01)),
    "groups": in_groups,
}


def state_with(make, seed, *, sparse=False, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = [nn.Embedding(6, 4, sparse=sparse), *([] if sparse else [nn.Linear(4, 4, bias=False)])]
    model = nn.Sequential(*layers).to(dtype)
    return {"model": model, "optim": make(model.parameters()), "rng": tierctl.RNG()}


def advance(state, steps):
    def closure(batch):
        state["optim"].zero_grad()
        loss = (state["model"](batch) - 1).pow(4).mean()
        loss.backward()
        return loss

    for _ in range(steps):
        loss = state["optim"].step(partial(closure, torch.randint(6, (5,))))
        if scheduler := state.get("sched"):
            scheduler.step(*[loss.item()] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return frozen(state)


def assert_resumes(shelf, make, before=3, after=3):
    state = make(0)
    advance(state, before)
    shelf.save(state)
    expected = advance(state, after)
    assert_same(advance(shelf.restore(make(1)), after), expected)
    assert_same(advance(shelf.restore(state), after), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_resumes_exactly(shelf, name):
    assert_resumes(shelf, partial(state_with, OPTIMIZERS[name], sparse=name == "SparseAdam"))


def test_sparse_momentum_resumes_exactly(shelf):
    def make(seed):
        return state_with(OPTIMIZERS["momentum"], seed, sparse=True)

    state = make(0)
    advance(state, 3)
    shelf.save(state)
    expected = advance(state, 3)["model"]
    assert_same(advance(shelf.restore(make(1)), 3)["model"], expected)


def steps_and_decay(optimizer):
    return [lr_scheduler.ConstantLR(optimizer, 0.5, 4), lr_scheduler.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "LambdaLR": lambda kind, o: kind(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda kind, o: kind(o, lambda step: 0.9),
    "StepLR": lambda kind, o: kind(o, 2),
    "MultiStepLR": lambda kind, o: kind(o, [2, 4, 4]),
    "ExponentialLR": lambda kind, o: kind(o, 0.9),
    "SequentialLR": lambda kind, o: kind(o, steps_and_decay(o), [4]),
    "ChainedScheduler": lambda kind, o: kind(steps_and_decay(o)),
    "CosineAnnealingLR": lambda kind, o: kind(o, 5),
    "CosineAnnealingWarmRestarts": lambda kind, o: kind(o, 2, 2),
    "ReduceLROnPlateau": lambda kind, o: kind(o, patience=0),
    "CyclicLR": lambda kind, o: kind(o, 0.001, 0.1, 2, mode="triangular2"),
    "OneCycleLR": lambda kind, o: kind(o, 0.1, 10),
    "SWALR": lambda kind, o: kind(o, 0.05),
}
SCHEDULER_KINDS = kinds(lr_scheduler, lr_scheduler.LRScheduler) | {"SWALR": swa_utils.SWALR}


@pytest.mark.parametrize("name", SCHEDULER_KINDS)
def test_a_scheduler_resumes_exactly(shelf, name):
    def make(seed):
        state = state_with(in_groups, seed)
        create = SCHEDULERS.get(name, lambda kind, optimizer: kind(optimizer))
        return {"sched": create(SCHEDULER_KINDS[name], state["optim"]), **state}

    assert_resumes(shelf, make)


def test_a_scheduler_still_drives_a_tensor_learning_rate(shelf):
    def make(seed):
        state = state_with(OPTIMIZERS["tensor lr"], seed)
        return {**state, "sched": lr_scheduler.CosineAnnealingLR(state["optim"], 9)}

    assert_resumes(shelf, make)


def test_a_grad_scaler_keeps_its_scale_and_its_count(shelf):
    def update(scaler):
        weight = nn.Parameter(torch.ones(1))
        scaler.scale(weight.sum()).backward()
        scaler.step(optim.SGD([weight]))
        scaler.update()
        return scaler.get_scale()

    saved = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    assert [update(saved) for _ in range(3)] == [4, 8, 8]
    assert update(shelf.round_trip(saved, torch.amp.GradScaler("cpu"))) == 16


def test_a_save_before_the_first_step_neither_changes_nor_loses_anything(shelf):
    never_saved = new_state()
    expected = train(never_saved, 5), frozen(never_saved)
    state = new_state()
    shelf.save(state)
    assert not state["optim"].state
    assert_same((train(state, 5), frozen(state)), expected)
    for resumed in (new_state(seed=1), state):
        shelf.restore(resumed)
        assert_same((train(resumed, 5), frozen(resumed)), expected)


def test_a_frozen_layer_gets_its_moments_back(shelf):
    def unfreeze_and_train(state):
        state["model"][0].requires_grad_(True)
        return train(state, 3), frozen(state)

    state, resumed = new_state(), new_state(seed=1)
    train(state, 3)
    for each in (state, resumed):
        each["model"][0].requires_grad_(False)
    train(state, 2)
    shelf.save(state)
    expected = unfreeze_and_train(state)
    assert_same(unfreeze_and_train(shelf.restore(resumed)), expected)


def test_training_goes_on_after_a_restore_in_inference_mode(shelf):
    state, resumed = new_state(), new_state(seed=1)
    train(state)
    shelf.save(state)
    expected = train(state, 2)
    with torch.inference_mode():
        shelf.restore(resumed)
    assert train(resumed, 2) == expected


def test_saving_changes_nothing(shelf):
    state = new_state()
    train(state, 2)
    parameters = list(state["model"].parameters())

    def observe():
        return frozen(state), [(p._version, p.data_ptr(), p.grad.clone()) for p in parameters]

    before = observe()
    shelf.save(state)
    assert_same(observe(), before)


class WideMomentum(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["sum"] = state.get("sum", 0) * 0.9 + parameter.grad.float() / 3
            state["count"] = state.get("count", torch.tensor(2**40)) + 1
            parameter.data -= state["sum"] / 1000


def test_state_is_not_cast_to_the_dtype_of_its_parameter(shelf):
    assert_resumes(shelf, partial(state_with, WideMomentum, dtype=torch.bfloat16))


def test_a_wrapped_optimizer_is_not_cast_either(shelf):
    class Wrapper(optim.Optimizer):
        def __init__(self, parameters):
            self.optimizer = WideMomentum(parameters)
            for name in ("state_dict", "load_state_dict", "step", "zero_grad"):
                setattr(self, name, getattr(self.optimizer, name))

        param_groups = property(lambda self: self.optimizer.param_groups)

    assert_resumes(shelf, partial(state_with, Wrapper, dtype=torch.bfloat16))


def test_new_moments_take_the_memory_format_of_their_parameter(shelf):
    def make():
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return {"model": model, "optim": optim.AdamW(model.parameters(), fused=True)}

    def step(state):
        state["optim"].zero_grad()
        state["model"](torch.arange(27.0).view(1, 3, 3, 3)).square().sum().backward()
        state["optim"].step()
        return frozen(state)

    step(state := make())
    shelf.save(state)
    assert_same(step(shelf.restore(make())), step(state))


def test_an_optimizer_of_a_lazy_model_resumes(shelf):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(6, 4), nn.LazyLinear(2))
        return {"optim": optim.AdamW(model.parameters()), "model": model, "rng": tierctl.RNG()}

    assert_resumes(shelf, make)


def test_load_gives_a_state_dict_that_torch_accepts(shelf):
    state = state_with(in_groups, 0)
    expected = advance(state, 2)["optim"]
    shelf.save(state)
    assert_same(shelf.load()["optim"], expected)


MISMATCHES = {
    "count": (lambda ps: optim.AdamW(list(ps)[:1]), r"groups of \[2\] parameters .* and \[1\] here"),
    "shape": (
        lambda ps: optim.AdamW([nn.Parameter(torch.ones(4, 4)) for _ in range(2)]),
        "has other parameters than in the checkpoint",
    ),
    "kind": (optim.SGD, "is AdamW in the checkpoint and SGD here"),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_another_optimizer_is_refused_before_the_model_is_changed(shelf, name):
    make, message = MISMATCHES[name]
    advance(saved := state_with(optim.AdamW, 0), 1)
    shelf.save(saved)
    state = state_with(make, 1)
    before = frozen(state)
    with pytest.raises(tierctl.Mismatch, match=message):
        shelf.restore(state)
    assert_same(frozen(state), before)
    assert_same(frozen(shelf.restore(state, skip="optim"))["model"], saved["model"].state_dict())
