import random

import numpy as np
import pytest
import torch

import tierctl
from support.shelf import shelf_fixture
from support.training import assert_same

shelf = shelf_fixture()


class Holder:
    """Hands out its attributes, and keeps whatever it is given."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Loader:
    """Like a real one, it has no state before it starts, and draws a seed when it does."""

    def __init__(self):
        self.generator, self.order = torch.Generator().manual_seed(random.getrandbits(32)), None

    def __next__(self):
        if not self.order:
            self.order = torch.randperm(5, generator=self.generator).tolist()
        return self.order.pop()

    def state_dict(self):
        return {"generator": self.generator.get_state(), "order": tuple(self.order)}

    def load_state_dict(self, state):
        torch.rand(())
        self.generator.set_state(state["generator"])
        self.order = list(state["order"])


def draw():
    python, numpy = [random.random(), random.gauss(0, 1)], [np.random.rand(), np.random.randn()]
    return [*python, *numpy, torch.rand(()).item(), torch.randn(()).item()]


def test_the_global_generators_resume_where_they_were(shelf):
    draw()
    shelf.save({"rng": tierctl.RNG()})
    expected = draw(), draw()
    shelf.restore({"rng": tierctl.RNG()})
    assert (draw(), draw()) == expected


def test_a_loader_resumes_mid_epoch_without_disturbing_the_generators(shelf):
    loader, resumed = Loader(), Loader()
    next(loader)
    shelf.save({"rng": tierctl.RNG(), "loader": loader})
    expected = [next(loader) for _ in range(12)], draw()
    shelf.restore({"rng": tierctl.RNG(), "loader": resumed})
    assert ([next(resumed) for _ in range(12)], draw()) == expected


GENERATORS = {
    "python": (random.Random, lambda g: g.gauss(0, 1)),
    "numpy": (np.random.default_rng, lambda g: g.integers(99999, dtype=np.uint32)),
    "philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
    "legacy": (np.random.RandomState, lambda g: g.randn()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand((), generator=g).item()),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_of_ones_own_resumes(shelf, name):
    make, take = GENERATORS[name]
    saved, live, held = make(0), make(1), Holder(generator=make(2))
    take(saved)
    shelf.save({"own": saved, "held": Holder(generator=saved)})
    shelf.restore({"own": live, "held": held})
    generators = [live, held.generator, shelf.load()["own"]]
    assert [[take(g), take(g)] for g in generators] == [[take(saved), take(saved)]] * 3


def test_a_generator_refuses_the_state_of_another_kind(shelf):
    with pytest.raises(tierctl.Mismatch, match=r"value is a numpy\.random\.Generator\(Philox\) here"):
        shelf.round_trip(np.random.default_rng(0), np.random.Generator(np.random.Philox(0)))


def test_an_object_decides_for_itself_what_fits(shelf):
    saved = Holder(buffer=torch.arange(5), table={"a": torch.ones(2)}, scale=torch.ones(1).half())
    live = Holder(buffer=torch.zeros(0), table={"b": torch.ones(2)}, scale=torch.zeros(1))
    assert_same(vars(shelf.round_trip(saved, live)), vars(saved))


def test_an_object_keeps_the_tensor_that_an_optimizer_trains(shelf):
    log_alpha = torch.zeros(1, requires_grad=True)
    live = shelf.round_trip(Holder(log_alpha=torch.ones(1, requires_grad=True)), Holder(log_alpha=log_alpha))
    assert live.log_alpha is log_alpha and log_alpha.item() == 1


@pytest.mark.parametrize("size", [2, 300_000])
def test_an_average_that_starts_as_an_alias_of_the_weights_gets_its_own_values(shelf, size):
    shelf.save({"ema": Holder(shadow=torch.full((size,), 2.0)), "weights": torch.ones(size)})
    weights = torch.zeros(size)
    ema = shelf.restore({"ema": Holder(shadow=weights.detach()), "weights": weights})["ema"]
    assert (ema.shadow.unique().tolist(), weights.unique().tolist()) == ([2], [1])


class Replay(Holder):
    def load_state_dict(self, state):
        self.buffer.zero_()
        self.buffer += state["buffer"]


def test_a_large_tensor_of_an_object_is_filled_in_place(shelf):
    buffer = torch.zeros(300_000)
    assert shelf.round_trip(Holder(buffer=torch.ones(300_000)), Holder(buffer=buffer)).buffer is buffer
    assert buffer.all()


def test_an_object_that_clears_itself_before_loading_never_silently_loses_values(shelf):
    assert shelf.round_trip(Replay(buffer=torch.ones(9)), Replay(buffer=torch.zeros(9))).buffer.all()
    with pytest.raises(tierctl.Mismatch, match=r"value refused .* return clones"):
        shelf.round_trip(Replay(buffer=torch.ones(300_000)), Replay(buffer=torch.zeros(300_000)))


def test_objects_inside_objects_and_containers_are_filled(shelf):
    def make():
        return {"nets": [torch.nn.Linear(2, 2)], "trainer": Holder(model=torch.nn.Linear(2, 2))}

    saved, live = make(), make()
    models = [live["nets"][0], live["trainer"].model]
    shelf.round_trip(saved, live)
    assert [live["nets"][0], live["trainer"].model] == models
    assert_same([m.bias for m in models], [saved["nets"][0].bias, saved["trainer"].model.bias])


def test_an_object_that_refuses_its_state_is_named(shelf):
    with pytest.raises(tierctl.Mismatch, match="value refused its saved state: KeyError: 'generator'"):
        shelf.round_trip(Holder(position=3), Loader())


def test_an_object_that_the_checkpoint_lacks_is_an_error(shelf):
    shelf.save({"parts": {"first": Holder()}})
    for state, path in [({"loader": Loader()}, "loader"), ({"parts": {"second": Holder()}}, "parts.second")]:
        with pytest.raises(tierctl.Mismatch, match=rf"has no {path}; .* pass skip=\['{path}'\]"):
            shelf.restore(state)
