"""Which tensors a real state gets in its base and its weights."""

import copy

import pytest
import torch
from safetensors import safe_open
from torch import nn

import tierctl
from support.components import bases, new_state, steps_of_weights, train, train_step
from support.training import assert_same
from tierctl.engine.storage.locate import open_run
from tierctl.tiers.format.record import BaseHints

INCREMENTAL = {"incremental": True}
AGEING = {"keep": {"last": 1}, "keep_weights": {"last": 9}}


def base_ids(site):
    return [
        each.base and each.base.id for each in open_run(site.policy_file).list_tiers().checkpoints.values()
    ]


def in_last_base(site):
    with safe_open(site.root("lustre") / "run" / base_ids(site)[-1] / "part-00000.safetensors", "pt") as file:
        return set(file.keys())


def save_steps(policy, state, steps, change, to_save=lambda state: state):
    with tierctl.Checkpointer(policy) as ckpt:
        for step in steps:
            change(state)
            ckpt.save(step, to_save(state))
    assert_same(dict(tierctl.load(policy, keys="model")["model"]), dict(state["model"].state_dict()))


@pytest.mark.parametrize("save", [{}, {"snapshot": "lazy"}, {"check_finite": False}], ids=str)
@pytest.mark.parametrize("is_plain", [False, True], ids=["module", "state dict"])
def test_frozen_and_tied_parameters_are_the_base_and_running_statistics_are_not(site, save, is_plain):
    model = (state := new_state())["model"]
    model["tied"], model["norm"] = nn.Linear(700, 1000, bias=False), nn.BatchNorm1d(4).requires_grad_(False)
    model["tied"].weight = model["base"].weight

    def change(state):
        model["norm"](torch.rand(3, 4))
        train_step(state)

    def to_save(state):
        return {key: each.state_dict() for key, each in state.items()} if is_plain else state

    save_steps(site.policy(INCREMENTAL | save, host={}, lustre={}), state, range(1, 5), change, to_save)
    assert len(bases(site, "lustre")) == 1
    assert in_last_base(site) == {f"model.{m}.{p}" for m in ("base", "norm") for p in ("weight", "bias")}


def test_an_ema_copy_leaves_the_base_and_stays_out_after_a_restart(site):
    def with_ema():
        state = new_state(head=1000)
        return state | {"ema": copy.deepcopy(state["model"]).requires_grad_(False)}

    def average(step, state):
        for mean, live in zip(state["ema"].parameters(), state["model"].parameters(), strict=True):
            mean.lerp_(live.detach(), 0.1)

    policy = site.policy(INCREMENTAL, lustre={})
    train(policy, range(1, 6), with_ema(), average)
    train(policy, [6], with_ema(), average)
    assert len(set(base_ids(site)[3:])) == 1
    assert {"model.base.weight", "ema.base.weight"} <= in_last_base(site)
    assert "ema.head.weight" not in in_last_base(site)


def test_a_constant_tensor_joins_the_base_and_stays_in_it_after_a_restart(site):
    policy = site.policy(INCREMENTAL, lustre={})
    for steps in (range(1, 6), [6]):
        train(policy, steps, new_state() | {"table": torch.arange(1e6)})
    assert len(set(base_ids(site)[4:])) == 1 and "table" in in_last_base(site)


@pytest.mark.parametrize("hints", [None, 3, {"added": "x", "removed": [1]}])
def test_malformed_hints_count_as_none(hints):
    assert BaseHints.parse(hints) == ([], [])


@pytest.mark.slow
def test_the_scales_of_a_quantized_weight_are_in_the_base(site):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    state = new_state()
    state["model"]["packed"] = bitsandbytes.nn.Linear4bit(256, 256, bias=False, quant_type="nf4").to("cpu")
    save_steps(site.policy(INCREMENTAL, lustre={}), state, [1, 2], train_step)
    assert len(bases(site, "lustre")) == 1
    assert {"model.packed.weight", "model.packed.weight.absmax"} <= in_last_base(site)


@pytest.mark.parametrize(("key", "whole"), [("teacher", [4]), ("techer", [2, 3, 4])])
def test_several_keys_are_weights_and_a_misspelt_one_keeps_checkpoints_whole(site, caplog, key, whole):
    policy = site.policy(lustre={"keep": {"last": 1}, "keep_weights": {"last": 3}})
    policy.write_text(f"{policy.read_text()}weights: [model, ema, {key}]\n")
    state = new_state() | {"ema": nn.Linear(2, 2), "teacher": nn.Linear(2, 2)}
    save_steps(policy, state, [1, 2, 3, 4], train_step)
    assert site.steps("lustre") == whole and steps_of_weights(site, "lustre") == [2, 3, 4]
    assert caplog.text.count("the state has no techer, so keep_weights keeps its") == (key == "techer")
    for name in ("ema", "teacher"):
        assert_same(dict(tierctl.load(policy, 2, ["model", name])[name]), dict(state[name].state_dict()))
