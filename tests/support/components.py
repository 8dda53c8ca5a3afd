"""A partly frozen model, and ways to look at the components of a run."""

import torch
from torch import nn

import tierctl
from tierctl.engine.storage.locate import open_run


def new_state(seed=0, base=(700, 1000), head=100):
    """A frozen layer of 2.8 MB, a trainable head and its optimizer."""
    torch.manual_seed(seed)
    model = nn.ModuleDict({"base": nn.Linear(*base), "head": nn.Linear(base[1], head)})
    model["base"].requires_grad_(False)
    return {"model": model, "optim": torch.optim.AdamW(model["head"].parameters())}


def train_step(state):
    model = state["model"]
    model["head"](model["base"](torch.rand(2, model["base"].in_features))).square().mean().backward()
    state["optim"].step()
    model.zero_grad()


def values_of(state):
    """A copy of the state's tensors, by path."""
    moments = {
        f"optim.{n}.{k}": t
        for n, each in state["optim"].state_dict()["state"].items()
        for k, t in each.items()
    }
    return {path: t.clone() for path, t in (state["model"].state_dict(prefix="model.") | moments).items()}


def assert_equal_values(state, expected):
    torch.testing.assert_close(values_of(state), expected, rtol=0, atol=0)


def train(policy, steps, state=None, before_save=lambda step, state: None, **options):
    """Resumes, and saves these steps. Returns the values that each save had."""
    state, saved = state or new_state(), {}
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(state)
        for step in steps:
            train_step(state)
            before_save(step, state)
            saved[step] = values_of(state)
            ckpt.save(step, state, **options)
            ckpt.wait()
    return saved


def restored_values(policy, checkpoint="latest"):
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(state := new_state(seed=99), checkpoint)
    return values_of(state)


def bases(site, tier):
    return sorted(site.root(tier).glob("*/base-*"))


def steps_of_weights(site, tier):
    """The steps of the sealed weights components, with or without their checkpoints."""
    return sorted(int(p.parent.name.split("-")[1]) for p in site.root(tier).glob("*/weights-*/manifest.json"))


def bytes_on(site, tier):
    """The size of the data files and the records."""
    return sum(path.stat().st_size for path in site.root(tier).rglob("part-*") if path.is_file())


def listing_of(site, tier):
    return open_run(site.policy_file).listing(tier)
