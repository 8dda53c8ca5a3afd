"""With strict=False, a state may have gained or lost layers, and optimizer state follows its parameter."""

import logging

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import tierctl
from support.changed_models import by_name, expected_after, fresh, layers, state_of, trained
from support.shelf import shelf_fixture
from support.training import assert_same, frozen
from tierctl.engine.state.flatten.state_adapters import StateAdapter

shelf = shelf_fixture()


def restored_by(shelf, state, **options):
    shelf.restore(state, **options)
    return shelf.checkpointer.restored


def test_new_layers_start_fresh_and_removed_ones_are_dropped_and_all_are_logged_once(shelf, caplog):
    shelf.save(saved := trained(fc=3, a=4, b=4))
    caplog.clear()
    before = by_name(state := fresh(b=4, head=3, a=4) | {"ema": nn.Linear(1, 1), "epoch": 7})
    restored = restored_by(shelf, state, strict=False)
    assert restored.missing == ["ema", "epoch", "model.head.bias", "model.head.weight"]
    assert (restored.unexpected, restored.resized) == (["model.fc.bias", "model.fc.weight"], [])
    assert_same(by_name(state), expected_after(by_name(saved), before))
    assert state["epoch"] == 7
    (line,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert all(path in line for path in restored.missing + restored.unexpected)
    trained(state)


def test_a_new_layer_does_not_inherit_the_moments_of_the_one_in_its_place(shelf):
    shelf.save(trained(a=4, fc=3))
    state = shelf.restore(fresh(a=4, head=3), strict=False)
    assert list(by_name(state)["head.weight"]) == ["value"]


def test_a_state_that_fits_reports_nothing(shelf, caplog):
    shelf.save((saved := trained(a=4)) | {"more": 1})
    caplog.clear()
    restored = restored_by(shelf, state := fresh(a=4), strict=False, resize="model.a")
    assert (restored.missing, restored.unexpected, restored.resized, caplog.text) == ([], [], [], "")
    assert_same(frozen(state), frozen(saved))


def test_a_parameter_that_is_newly_trained_or_frozen_is_reported_for_the_optimizer(shelf):
    def training(name, seed):
        return {"model": (model := layers(seed, a=4, b=4)), "optim": optim.Adam([model[name].weight])}

    shelf.save(trained(training("a", 0)))
    restored = restored_by(shelf, state := training("b", 1), strict=False)
    assert restored.missing == ["optim.state.model.b.weight"]
    assert restored.unexpected == ["optim.state.model.a.weight"]
    assert not state["optim"].state


def test_a_new_parameter_keeps_the_state_that_adagrad_gave_it(shelf):
    shelf.save(trained(state_of(layers(0, a=4), optim.Adagrad, initial_accumulator_value=0.5)))
    state = state_of(layers(1, new=2, a=4), optim.Adagrad, initial_accumulator_value=0.5)
    assert by_name(shelf.restore(state, strict=False))["new.bias"]["sum"].tolist() == [0.5, 0.5]


def grouped(seed, **rates):
    model = layers(seed, **dict.fromkeys(rates, 4))
    optimizer = optim.AdamW([{"params": model[name].parameters(), "lr": lr} for name, lr in rates.items()])
    inner = [optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step) for _ in range(2)]
    return {
        "sched": optim.lr_scheduler.SequentialLR(optimizer, inner, [9]),
        "model": model,
        "optim": optimizer,
    }


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({"a": 8, "new": 16, "b": 8}, [0.25, 4, 0.5]),
        ({"b": 8}, [0.5]),
        ({"b": 8, "new": 16}, [0.5, 4]),
        ({"a": 8, "new": 16}, [0.25, 0.5]),
    ],
    ids=["added", "removed", "both", "refilled"],
)
def test_groups_keep_their_saved_settings_and_the_scheduler_follows(shelf, rates, expected):
    (saved := trained(grouped(0, a=1.0, b=2.0)))["sched"].step()
    shelf.save(saved)
    before = by_name(state := grouped(1, **rates))
    assert_same(by_name(shelf.restore(state, strict=False)), expected_after(by_name(saved), before))
    trained(state)["sched"].step()
    assert [group["lr"] for group in state["optim"].param_groups] == expected


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.StepLR(o, 2),
        lambda o: lr_scheduler.OneCycleLR(o, [group["lr"] for group in o.param_groups], total_steps=20),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, 1e-8, total_iters=2), lr_scheduler.CosineAnnealingLR(o, 10)], [2]
        ),
    ],
    ids=["steps", "one cycle", "warm-up and cosine"],
)
def test_an_added_group_joins_the_schedule_at_the_saved_step(shelf, schedule):
    def after(steps, **rates):
        model = layers(0, **dict.fromkeys(rates, 4))
        optimizer = optim.AdamW([{"params": model[k].parameters(), "lr": lr} for k, lr in rates.items()])
        state = {"model": model, "optim": optimizer, "sched": schedule(optimizer)}
        for _ in range(steps):
            trained(state, steps=1)["sched"].step()
        return state

    shelf.save(after(4, a=0.1))
    state = shelf.restore(after(0, new=0.3, a=0.1), strict=False)
    for step in (4, 5):
        expected = [group["lr"] for group in after(step, new=0.3, a=0.1)["optim"].param_groups]
        assert [group["lr"] for group in state["optim"].param_groups] == pytest.approx(expected)
        trained(state, steps=1)["sched"].step()


def test_a_skipped_layer_of_another_shape_starts_fresh(shelf):
    shelf.save(saved := trained(a=4, head=3))
    before = by_name(state := fresh(a=4, head=5))
    shelf.restore(state, strict=False, skip="model.head")
    assert_same(by_name(state), before | {k: v for k, v in by_name(saved).items() if k.startswith("a.")})


def test_another_shape_is_not_excused(shelf):
    shelf.save(trained(a=4, head=3))
    with pytest.raises(tierctl.Mismatch, match=r"head\.bias has shape \[3\] .* pass resize=\['model.head"):
        shelf.restore(fresh(a=4, head=5), strict=False)


@pytest.mark.parametrize(
    ("state", "options"),
    [
        (lambda model: {"model": nn.ModuleDict({"inner": model})}, {}),
        (lambda model: {"model": nn.ModuleDict({"inner": model}).state_dict()}, {}),
        (lambda model: {"net": model, "epoch": 0}, {}),
        (lambda model: dict(model.state_dict(prefix="net.")), {}),
        (lambda _: {"model": layers(1, a=4, new=4)}, {"only": "model.new"}),
    ],
    ids=["prefix", "prefix in a dict", "top-level key", "bare state dict", "selected"],
)
def test_a_restore_that_would_load_no_weights_is_refused(shelf, state, options):
    shelf.save({"model": layers(0, a=4), "epoch": 1})
    with pytest.raises(tierctl.Mismatch, match=r"none of the weights of (model|net).* would be loaded"):
        shelf.restore(state(layers(1, a=4)), strict=False, **options)


def test_buffers_alone_are_not_weights(shelf):
    saved, live = layers(0, a=4), layers(1, b=4)
    for model in (saved, live):
        model.register_buffer("positions", torch.arange(3))
    shelf.save({"model": saved})
    with pytest.raises(tierctl.Mismatch, match="none of the weights"):
        shelf.restore({"model": live}, strict=False)


def test_what_a_modules_own_loading_code_leaves_out_is_reported_too(shelf):
    shelf.save(saved := trained(a=4, fc=3))
    before = by_name(state := fresh(a=4, head=3))
    state["model"].register_load_state_dict_pre_hook(lambda *_: None)
    restored = restored_by(shelf, state, strict=False)
    assert restored.missing == ["model.head.bias", "model.head.weight"]
    assert restored.unexpected == ["model.fc.bias", "model.fc.weight"]
    assert_same(by_name(state), expected_after(by_name(saved), before))


def test_a_dict_of_tensors_keeps_its_new_entries(shelf):
    shelf.save({"model": {"a": torch.ones(2)}})
    state = {"model": {"a": torch.zeros(2), "b": torch.zeros(2)}}
    assert restored_by(shelf, state, strict=False).missing == ["model.b"]
    assert_same(state["model"], {"a": torch.ones(2), "b": torch.zeros(2)})


def test_an_optimizer_saved_without_names_follows_its_parameters_only_where_that_is_certain(shelf):
    shelf.save(frozen(saved := trained(a=4, fc=3, b=5)))
    before = by_name(state := fresh(a=6, b=5, head=3))
    shelf.restore(state, strict=False, resize="model.a")
    assert_same(by_name(state), expected_after(by_name(saved), before))

    shelf.save(frozen(trained(a=4, fc=4)))
    for state, options in [
        (fresh(a=4, head=4), {"strict": False}),
        (fresh(a=4, fc=4), {"rename": {"model.a": "model.fc", "model.fc": "model.a"}}),
    ]:
        with pytest.raises(tierctl.Mismatch, match=r"without the names .* skip=\['optim'\]"):
            shelf.restore(state, **options)


def test_lbfgs_cannot_gain_a_parameter(shelf):
    shelf.save(state_of(layers(0, a=4), optim.LBFGS))
    with pytest.raises(tierctl.Mismatch, match="optim has other parameters"):
        shelf.restore(state_of(layers(1, a=4, b=4), optim.LBFGS), strict=False)


class Framework(StateAdapter):
    weights = "weights"

    def __init__(self, padded=False, **rows):
        self.model, self.padded = layers(len(rows), **rows), padded

    def state_dict(self):
        entries = self.model.state_dict().items()
        return {"weights": {name: tierctl.Shard(t, t.shape, padded=self.padded) for name, t in entries}}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ({"a": 4}, {"strict": False}),
        ({"a": 4, "b": 4, "c": 4}, {"strict": False}),
        ({"a": 4, "b": 5}, {"resize": "model.b"}),
        ({"a": 4, "b": 5, "padded": True}, {"resize": "model.b"}),
        ({"a": 4, "c": 4}, {"rename": {"model.b": "model.c"}}),
        (
            {"a": 4, "b": 4},
            {"rename": {"model.weights.a": "model.weights.b", "model.weights.b": "model.weights.a"}},
        ),
    ],
)
def test_an_adapter_refuses_changes_and_the_plain_model_takes_them(shelf, rows, options):
    shelf.save({"model": (saved := Framework(a=4, b=4))})
    with pytest.raises(tierctl.Mismatch, match=r"do not apply inside model, .* into the plain model"):
        shelf.restore({"model": Framework(**rows)}, **options)
    plain = shelf.restore({"model": layers(9, a=4, c=6)}, rename={"model.b": "model.c"}, resize="model.c")
    assert torch.equal(plain["model"]["c"].weight[:4], saved.model["b"].weight)
