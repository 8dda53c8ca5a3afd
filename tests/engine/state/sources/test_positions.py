"""An optimizer that was saved without names never gives one parameter the moments of another."""

import pytest
import torch
from torch import nn

import tierctl
from support.sources import save_torch, save_trainer_folder, start_from
from support.training import assert_same, frozen

IN_ORDER, REVERSED, EQUAL_SHAPES_SWAPPED = (0, 1, 2, 3), (3, 2, 1, 0), (0, 2, 1, 3)


def new_state(order=IN_ORDER, kinds=("weight", "bias"), rows=2):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, rows))
    optim = torch.optim.AdamW([{"params": [getattr(model[n], kind) for n in order]} for kind in kinds])
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.StepLR(optim, 1)}


def trained(order=IN_ORDER):
    state = new_state(order)
    state["model"](torch.randn(3, 4)).square().sum().backward()
    state["optim"].step()
    return state


@pytest.mark.parametrize("saved", [IN_ORDER, REVERSED], ids=["the Trainer's own", "one that it was given"])
@pytest.mark.parametrize("rows", [2, 3])
def test_a_trainers_moments_follow_the_order_that_their_shapes_prove(site, saved, rows):
    source = save_trainer_folder(old := trained(saved), site.folder / "checkpoint-500")
    start_from(site, source, new := new_state(REVERSED, rows=rows), resize=["model.3"])
    for ours, theirs in zip(new["model"].parameters(), old["model"].parameters(), strict=True):
        moments = new["optim"].state[ours]["exp_avg"], old["optim"].state[theirs]["exp_avg"]
        assert torch.equal(moments[0][: len(theirs)], moments[1])


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"resize": ["model"]}, {"only": "optim"}])
def test_an_order_in_doubt_is_a_mismatch_whatever_the_options(site, options):
    trainers = save_trainer_folder(old := trained(), site.folder / "checkpoint-500")
    plain = save_torch(frozen(old), site.folder / "last.pt")
    one_group = new_state()
    one_group["optim"] = torch.optim.AdamW(one_group["model"].parameters())
    for source, state, cause in (
        (trainers, new_state(EQUAL_SHAPES_SWAPPED), "not in the model's order here"),
        (trainers, new_state(kinds=("bias", "weight")), r"shape \[8, 4\] where model.0.bias is"),
        (trainers, one_group, r"groups of \[4, 4\] .*a Trainer has a group with weight decay"),
        (plain, new_state(REVERSED), r"shape \[8, 4\] where model.3.weight is"),
    ):
        before = frozen(state)
        with pytest.raises(tierctl.Mismatch, match=f"without the names of its parameters.*{cause}"):
            start_from(site, source, state, **options)
        assert_same(frozen(state), before)


def test_a_trainers_order_is_also_required_of_a_changed_model(site):
    source = save_trainer_folder(trained(), site.folder / "checkpoint-500")
    state = new_state(EQUAL_SHAPES_SWAPPED)
    state["model"].append(nn.Linear(2, 5))
    state["optim"].add_param_group({"params": state["model"][4].parameters()})
    with pytest.raises(tierctl.Mismatch, match="not in the model's order here"):
        start_from(site, source, state, strict=False)
    assert start_from(site, source, state, strict=False, skip=["optim", "sched"]).step == 500


def test_the_error_is_listed_with_the_others_and_its_suggestion_resolves_it(site):
    source = save_torch({"run": frozen(trained())}, site.folder / "last.pt")
    state = {"run": new_state(REVERSED, rows=3)}
    with pytest.raises(tierctl.Mismatch) as caught:
        start_from(site, source, state)
    assert {"run.optim", "run.model.3.weight"} <= caught.value.mismatched.keys()
    start_from(site, source, state, **caught.value.suggestion)
    assert not state["run"]["optim"].state
